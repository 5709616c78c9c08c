"""What may go wrong around a step: bad batches, Ctrl-C, threads, forks, and memory that fails or is never freed."""

import copy
import gc
import mmap
import multiprocessing
import pkgutil
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from reference import adamw, sgd, train_plainly
from torch import nn

import nntorch
from nntorch.updates.rules import RULES
from planner.pool import Pool


def regression(rows=16):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 8)).double()
    return model, copy.deepcopy(model), list(torch.randn(2, rows, 8, dtype=torch.float64))


def assert_trained(model, plain, optimizer, batches):
    train_plainly(plain, optimizer(plain.parameters()), batches, F.mse_loss)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-10, atol=1e-10)


def dampened(parameters):
    """Its first update differs from the later ones, so state that was made but never used would show."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, dampening=0.5)


class Tagger(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Embedding(50, 32), nn.Flatten(), nn.Linear(128, 64), nn.Tanh(), nn.Linear(64, 40))


@pytest.mark.usefixtures("fine_tiles")
@pytest.mark.parametrize(
    ("options", "swap"), [({}, False), ({}, True), ({"accumulate": 2}, False), ({"max_grad_norm": 0.1}, False)]
)
def test_bad_batches_between_good_ones_raise_and_leave_no_trace(options, swap, tmp_path):
    model, plain = Tagger().double(), Tagger().double()
    x, y = torch.randint(50, (96, 4)), torch.randint(40, (96,))
    last = torch.tensor([95])  # So that every earlier tile has run by then.
    bad = [(x, y.index_fill(0, last, label)) for label in (40, -1)]
    bad += [(x.index_fill(0, last, token), y) for token in (50, -1)]
    bad += [(x[:, :3], y), (x, y[:-1]), (x.double(), y), (x,)]
    placed = {"budget": "min", "swap_dir": tmp_path if swap else None}
    step = nntorch.TrainStep(model, adamw(model.parameters()), F.cross_entropy, **placed, **options)
    for batch in bad:
        with pytest.raises((IndexError, RuntimeError, ValueError, TypeError)):
            step(*batch)
        step(x, y)
    train_plainly(plain, adamw(plain.parameters()), [(x, y)] * len(bad), F.cross_entropy, **options)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-10, atol=1e-10)


@pytest.mark.usefixtures("fine_tiles")
@pytest.mark.parametrize(
    "during",
    [
        "nntorch.runtime.swap.Region.release",
        "nntorch.trace.recorder.Recorder.emit",
        "planner.search.check",
        "nntorch.updates.fused._moment",
        "nntorch.runtime.binder.Binder.tensor",
    ],
)
def test_ctrl_c_before_the_first_step_runs_leaves_no_trace(during, tmp_path, monkeypatch):
    model, plain, batch = regression()
    step = nntorch.TrainStep(model, dampened(model.parameters()), F.mse_loss, swap_dir=tmp_path)
    original = pkgutil.resolve_name(during)

    def interrupted(*args, **kwargs):
        original(*args, **kwargs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(during, interrupted)
        with pytest.raises(KeyboardInterrupt):
            step(*batch)
    step(*batch), step(*batch)
    assert_trained(model, plain, dampened, [batch] * 2)


@pytest.mark.parametrize("way", ["in the plan", "observed", "from .grad", "the optimizer's own"])
def test_a_second_ctrl_c_among_the_updates_says_that_weights_are_half_updated(way, monkeypatch):
    def impatient(*args, **kwargs):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    model, _, batch = regression()
    optimizer = sgd(model.parameters())
    step = nntorch.TrainStep(model, optimizer, F.mse_loss)
    monkeypatch.setattr(type(RULES[torch.optim.SGD]), "update", impatient)
    if way == "observed":
        step.observer = lambda op: torch.no_grad()
    elif way == "from .grad":
        model[0].weight.register_hook(torch.clone)
    elif way == "the optimizer's own":
        optimizer.register_step_post_hook(impatient)
    with pytest.raises(KeyboardInterrupt, match=r"Some weights.*restore a checkpoint"):
        step(*batch)


def test_calls_from_several_threads_run_one_after_the_other():
    model, plain, batch = regression()
    step = nntorch.TrainStep(model, adamw(model.parameters()), F.mse_loss, poison=True)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: step(*batch), range(40)))
    assert_trained(model, plain, adamw, [batch] * 40)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.usefixtures("fine_tiles")
def test_forked_workers_of_a_data_loader_do_no_harm(tmp_path):
    model, plain, data = regression(64)
    step = nntorch.TrainStep(model, sgd(model.parameters()), F.mse_loss, swap_dir=tmp_path)
    dataset = torch.utils.data.TensorDataset(*data)
    loader = torch.utils.data.DataLoader(dataset, 16, num_workers=1, multiprocessing_context="fork")
    for batch in (batch for _ in range(2) for batch in loader):
        step(*batch)
    assert_trained(model, plain, sgd, list(zip(*(tensor.split(16) for tensor in data), strict=True)) * 2)


def test_a_failed_allocation_is_explained_and_leaves_no_trace_in_the_next_step(monkeypatch):
    def no_memory(*args, **options):
        raise OSError(12, "Cannot allocate memory")

    model, plain, batch = regression(4096)
    step, small = nntorch.TrainStep(model, dampened(model.parameters()), F.mse_loss), [part[:4] for part in batch]
    with monkeypatch.context() as patch:
        patch.setattr(mmap, "mmap", no_memory)
        with pytest.raises(nntorch.BudgetError, match=r"Could not allocate an arena.*smaller batch"):
            step(*batch)
    step(*small)
    step(*batch)
    assert_trained(model, plain, dampened, [small, batch])


def test_state_that_is_cleared_starts_afresh():
    model, _, batch = regression()
    optimizer = dampened(model.parameters())
    step = nntorch.TrainStep(model, optimizer, F.mse_loss)
    step(*batch)
    optimizer.state.clear()
    plain = copy.deepcopy(model)
    step(*batch), step(*batch)
    assert_trained(model, plain, dampened, [batch] * 2)


def test_dropping_a_step_frees_its_pool_without_a_collection():
    model, _, batch = regression()
    before = weakref.WeakSet(each for each in gc.get_objects() if type(each) is Pool)
    step = nntorch.TrainStep(model, sgd(model.parameters()), F.mse_loss)
    step(*batch)
    (pool,) = (weakref.ref(each) for each in gc.get_objects() if type(each) is Pool and each not in before)
    gc.disable()
    try:
        del step
        assert pool() is None
    finally:
        gc.enable()
