"""Batches of many shapes."""

import copy
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from compile.scripts import Module, assert_same, data, randn, small_net, train
from compile.test_values import compare, loss_of, plain_step
from torch import nn

import nntorch
from benchmarks.measure import ROOT
from nntorch.runtime import admission, headroom, session
from nntorch.runtime.runner import Runner
from planner.pool import Pool

pytestmark = pytest.mark.usefixtures("either_device")


def over_positions(self, x):
    return loss_of(self, x.flatten(0, 1))


@pytest.fixture
def two_at_once(monkeypatch):
    monkeypatch.setattr(admission, "_AT_ONCE", 2)


@pytest.fixture(params=["TrainStep", "compile"])
def interface(request):
    return request.param


def trainer(interface, budget=None, forward=over_positions):
    """The model, and a function that trains it on one length and says whether that ran from a plan."""
    model = Module(forward)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if interface == "TrainStep":
        owner = step = nntorch.TrainStep(model, optimizer, budget=budget)
    else:
        owner = nntorch.compile(model, budget=budget)
        step = plain_step(owner, optimizer)

    def is_planned(length):
        step(randn(3, length, 6))
        return owner.plan is not None

    return model, is_planned


@pytest.mark.usefixtures("two_at_once")
def test_lengths_that_change_at_every_step(interface):
    lengths = [2, 3, 4, 5, 2, 6, 3, *[4] * 17, 2]
    compare(interface, over_positions, lambda model, step: [step(randn(3, n, 6)) for n in lengths])


@pytest.mark.usefixtures("two_at_once")
@pytest.mark.parametrize("budget", [None, "1GiB"])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad])
def test_planned_and_plain_steps_share_optimizer_state_accumulation_and_clipping(kind, budget):
    def script(model, planned):
        optimizer = kind(model.parameters(), lr=0.01)
        step = nntorch.TrainStep(model, optimizer, max_grad_norm=0.1, accumulate=2, budget=budget)
        for number, length in enumerate([2, 7, 4, 2, 2, 5, 6, 7], 1):
            x = randn(3, length, 6).double()
            if planned:
                step(x)
                continue
            (model(x) / 2).backward()
            if number % 2 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()

    planned = iter([True, False])
    assert_same(lambda model: script(model, next(planned)), lambda: Module(over_positions).double(), wrap=lambda m: m)


def test_a_short_last_batch_gets_a_plan():
    def script(model):
        return [train(model, 1, lambda model, n=n: model(data(n)).square().mean()) for n in (8, 8, 3, 8)]

    assert_same(script)
    model = nntorch.compile(small_net())
    for count in (8, 5, 3):
        model(data(count))
        assert model.plan.tensors["input0"].shape == (count, 6)


def test_plans_get_rarer_as_shapes_go_on_changing():
    rule, shapes = admission.Admission(), [((8, length),) for length in range(16, 257)]
    assert sum(map(rule.admits, shapes)) == 3
    for _ in range(63):
        planned = sum(map(rule.admits, shapes))
    assert planned == 7


@pytest.mark.usefixtures("two_at_once")
def test_a_shape_that_lost_its_plan_has_to_earn_another(interface, monkeypatch):
    monkeypatch.setattr(session, "_MAX_PLANS", 1)
    monkeypatch.setattr(session, "_ALWAYS_KEPT", 0)
    _, is_planned = trainer(interface)
    assert list(map(is_planned, [4, 5, 4, 5])) == [True, True, False, True]


@pytest.mark.usefixtures("two_at_once")
def test_a_rare_shape_is_planned_if_free_memory_is_short(interface, monkeypatch):
    monkeypatch.setattr(headroom, "free_bytes", lambda device: 1 << 20)
    _, is_planned = trainer(interface)
    assert list(map(is_planned, [4, 5, 6, 3000, 7])) == [True, True, False, True, False]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/jobs/mine", ["jobs/memory.max", "jobs/memory.current", "inactive_file"]),
        ("4:memory:/x", ["memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"]),
    ],
)
def test_free_memory_is_what_the_container_has_left(membership, files, tmp_path, monkeypatch):
    limit, usage = (tmp_path / name for name in files[:2])
    limit.parent.mkdir()
    limit.write_text("5000\n")
    usage.write_text("3000\n")
    usage.with_name("memory.stat").write_text(f"anon 2500\n{files[2]} 500\n")
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{membership}\n")
    monkeypatch.setattr(headroom, "_ROOT", tmp_path)
    monkeypatch.setattr(headroom, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(headroom, "_limits", headroom._limits.__wrapped__)
    assert headroom.free_bytes(torch.device("cpu")) == 2500


@pytest.mark.usefixtures("two_at_once")
def test_under_a_budget_only_a_shape_below_a_traced_one_that_fits_runs_plainly(interface):
    model, is_planned = trainer(interface, "300MiB")
    assert list(map(is_planned, [4, 8, 6, 9, 7])) == [True, True, False, True, False]
    # Plain PyTorch could take more than the budget for the first of these, which therefore vouches for nothing.
    assert list(map(is_planned, [150_000, 20, 19])) == [True, True, False]
    model.trunk[3].p = 0.5
    assert list(map(is_planned, [5, 3])) == [True, False]


@pytest.mark.usefixtures("two_at_once")
@pytest.mark.parametrize(
    ("budget", "forward"),
    [("min", over_positions), ("1GiB", lambda self, x: over_positions(self, x if x.isfinite().all() else x * 0))],
)
def test_every_shape_is_planned_at_min_and_where_values_decide_what_runs(budget, forward):
    assert all(map(trainer("compile", budget, forward)[1], [8, 7, 6, 5]))


@pytest.mark.usefixtures("two_at_once")
def test_a_plain_forward_counts_against_the_budget_until_its_backward():
    model = nntorch.compile(Module(over_positions), budget="1GiB")
    leases = model._nntorch_engine.session.pools.leases
    losses = [model(randn(3, length, 6)).backward() for length in (8, 7)]
    model(randn(3, 6, 6))
    assert model.plan is None and not leases
    losses.append(model(randn(3, 6, 6)))
    losses[-1].backward(retain_graph=True)
    assert model.plan is None and len(leases) == 1
    losses[-1].backward()
    assert not leases
    first = model(randn(3, 5, 6))
    second = model(randn(3, 4, 6))
    assert model.plan is not None
    (first + second).backward()


def test_the_budget_holds_over_planned_and_plain_steps(device):
    if device == "cpu" and sys.platform != "linux":
        pytest.skip("reads /proc")
    budget = "200MiB" if device == "cpu" else "400MiB"
    command = [sys.executable, "-m", "benchmarks.shapes", "peak", "--model", "attention", "--steps", "30"]
    child = subprocess.run([*command, "--budget", budget, "--device", device], cwd=ROOT, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr
    assert " 0 of them plain" not in child.stdout


def test_growing_shapes_are_all_planned_under_a_budget_and_old_plans_go(monkeypatch):
    def count(kind):
        gc.collect()
        return sum(type(each) is kind for each in gc.get_objects())

    monkeypatch.setattr(session, "_MAX_PLANS", 3)
    model, kept = nntorch.compile(Module(over_positions), budget="1GiB"), []
    for length in range(2, 10):
        kept += train(model, 1, partial(lambda length, model: model(randn(3, length, 6)), length))
        assert model.plan.tensors["input0"].shape == (3, length, 6)
    assert (count(Pool), count(Runner)) == (1, 1)
    assert count(nntorch.compiled.engine.Forward) <= 3
    nntorch.compiled.release(model)
    assert count(Pool) == 0


@pytest.mark.parametrize("changer", ["a plan", "a rare shape", "the original"])
def test_statistics_that_change_before_the_backward_of_a_forward_in_eval_mode_are_noticed(changer):
    original = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh())
    model = nntorch.compile(original)
    for count in range(5, 11) if changer == "a rare shape" else ():
        model(randn(count, 6))
    waiting = model.eval()(randn(4, 6))
    (original if changer == "the original" else model).train()(randn(4, 6))
    assert (model.plan is None) == (changer == "a rare shape")
    with pytest.raises(RuntimeError, match="running_"):
        waiting.sum().backward()


def test_buffers_can_still_be_swapped():
    original = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))
    model, x = nntorch.compile(original).eval(), randn(4, 6)
    with torch.no_grad():
        model(x)
        torch.utils.swap_tensors(original[1].running_mean, randn(6))
        torch.testing.assert_close(model(x), original.eval()(x))


def test_models_in_separate_threads_trace_once_for_each_shape_and_train_as_plain_ones(caplog):
    def losses(step):
        return [step(batch).detach() for batch in batches]

    def plain(model):
        return plain_step(model, torch.optim.SGD(model.parameters(), lr=0.01))

    batches = [randn(3, length, 6) for length in (4, 5, 6) for _ in range(10)]
    models = [Module(over_positions).eval() for _ in range(3)]  # Dropout would share one generator.
    copies = copy.deepcopy(models)
    steps = [nntorch.TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.01)) for model in models]
    with caplog.at_level("INFO", "nntorch"), ThreadPoolExecutor(3) as threads:
        found = list(threads.map(losses, steps))
    assert "Planning again" not in caplog.text
    torch.testing.assert_close(found, [losses(plain(each)) for each in copies])
