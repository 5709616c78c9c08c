"""Each rank trains on its own batches, and compares itself with one process that trains on those of all."""

import copy
import dataclasses
import os
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from distributed import ranks
from reference import adamw, kernels, minimum_bytes, sgd, train_plainly
from torch import nn

import nntorch
from nntorch import LayerNode, Network, RankError, machine

close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-9)


def small_buckets(function, *args, **kwargs):
    """Scale the thresholds down, so that a tiny model has several buckets, and is tiled and swapped."""
    scaled = {"tile_bytes": 1 << 12, "smallest_bytes": 1 << 10, "staged_bytes": 256, "call_seconds": 1e-8}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(machine, "CPU", dataclasses.replace(machine.CPU, **scaled)))
        stack.enter_context(mock.patch("nntorch.runtime.allowance.Allowance.__call__", lambda *_: 0))
        stack.enter_context(mock.patch("nntorch.runtime.allowance.target", lambda: None))
        for module in ("nntorch.runtime.session", "nntorch.updates.fused"):
            stack.enter_context(mock.patch(f"{module}.SWAP_FROM", 1 << 10))
        return function(*args, **kwargs)


def on(size, function, *args, **kwargs):
    return ranks.run(size, small_buckets, function, *args, **kwargs)


def mlp():
    hidden = [nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32), nn.Tanh()]
    return nn.Sequential(*hidden, nn.Linear(32, 4))


def built(make, seed):
    torch.manual_seed(seed)
    return make().double()


def batch(call, rank, count=4, shape=(6,)):
    generator = torch.Generator().manual_seed(100 * call + rank)
    x = torch.randn(count, *shape, dtype=torch.float64, generator=generator)
    return x, torch.randint(4, (count,), generator=generator)


def together(model, optimizer, loss_fn=F.cross_entropy, **options):
    return nntorch.TrainStep(model, optimizer, loss_fn, process_group=dist.group.WORLD, poison=True, **options)


def pair(make, optimizer=adamw):
    """This rank's model, which starts from weights of its own, and a copy of rank 0's; each with an optimizer."""
    model, plain = built(make, dist.get_rank()), built(make, 0)
    return model, optimizer(model.parameters()), plain, optimizer(plain.parameters())


def assert_same(model, optimizer, plain, plain_optimizer):
    close(model.state_dict(), plain.state_dict())
    close(optimizer.state_dict()["state"], plain_optimizer.state_dict()["state"])
    assert all(weight.grad is None for weight in model.parameters())


def whole(call):
    return [torch.cat(parts) for parts in zip(*(batch(call, r) for r in range(dist.get_world_size())), strict=True)]


def plain_update(plain, optimizer, batches, max_grad_norm=None, of=None):
    """The mean of the losses of `batches`."""
    for *inputs, target in batches:
        (F.cross_entropy(plain(*inputs), target) / (of or len(batches))).backward()
    if max_grad_norm is not None:
        nn.utils.clip_grad_norm_(plain.parameters(), max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()


def rmsprop(weights):
    return torch.optim.RMSprop(weights, eps=1e-4)


def _whole_batch(optimizer=adamw, budgets=(None,), swap=False, hooked=False, **options):
    rank = dist.get_rank()
    model, own, plain, plain_optimizer = pair(mlp, optimizer)
    for each in (model, plain) if hooked else ():
        each[2].weight.register_hook(lambda grad: 3 * grad)
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:
        extra = {"swap_dir": folder if swap else None, **options}
        if (budget := budgets[rank % len(budgets)]) == "least":
            budget = minimum_bytes(
                model, own, batch(0, 0), loss_fn=F.cross_entropy, process_group=dist.group.WORLD, **extra
            )
        elif "least" in budgets:
            together(model, own)
        step = together(model, own, budget=budget, **extra)
        losses = torch.stack([step(*batch(call, rank)) for call in range(4)])
    dist.all_reduce(losses)
    expected = train_plainly(plain, plain_optimizer, map(whole, range(4)), F.cross_entropy, **options)
    close(losses / dist.get_world_size(), torch.stack(expected))
    assert_same(model, own, plain, plain_optimizer)
    assert not isinstance(budget, int) or step.plan.peak_bytes <= budget
    return step.plan, [weight.detach().clone() for weight in model.parameters()]


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {}),
        (3, {"optimizer": sgd}),
        (2, {"max_grad_norm": 0.1}),
        (3, {"accumulate": 2, "max_grad_norm": 0.1}),
        (2, {"optimizer": rmsprop}),
        (2, {"hooked": True}),
        (3, {"budgets": (None, "min", "least")}),
        (2, {"budgets": ("least",), "swap": True, "max_grad_norm": 0.1}),
    ],
    ids=["adamw", "sgd", "clipped", "accumulated", "rmsprop", "hooked", "other budgets", "swapped"],
)
def test_ranks_train_as_one_process_does_on_the_whole_batch(size, options):
    (_, first), *others = on(size, _whole_batch, **options)
    for _, weights in others if "budgets" not in options else ():
        assert all(map(torch.equal, first, weights))


def _plan(make, **options):
    model = built(make, 0)
    return together(model, adamw(model.parameters()), **options).plan_for(*batch(0, 0))


class Backwards(nn.Module):
    """Its layers are declared in the reverse of the order in which they run."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(32, 4), *(nn.Linear(32, 32) for _ in range(8)), nn.Linear(6, 32)])

    def forward(self, x):
        for layer in reversed(self.layers):
            x = layer(x).tanh()
        return x


@pytest.mark.parametrize("accumulate", [1, 2])
def test_buckets_travel_during_the_backward_and_few_are_alive_at_once(accumulate):
    plan = on(2, _plan, Backwards, accumulate=accumulate)[0]
    starts, waits = ([i for i, s in enumerate(plan.steps) if s.kernel == f"all_reduce_{k}"] for k in ("start", "wait"))
    backward = [i for i, step in enumerate(plan.steps) if "matmul" in step.kernel]
    overlapped = [any(start < i < wait for i in backward) for start, wait in zip(starts, waits, strict=True)]
    assert len(starts) == 9 and all(overlapped[:7])
    assert plan.arena_bytes < 5 * 32 * 32 * 8
    assert ("update" in kernels(plan)) == (accumulate == 1)


def _plans_with_and_without_data():
    plans = []
    for device in ("cpu", "meta"):
        model = mlp().double().to(device)
        plans.append(together(model, adamw(model.parameters())).plan_for(*(x.to(device) for x in batch(0, 0))))
    return [(plan.parts, [step.kernel for step in plan.steps]) for plan in plans]


def test_a_model_on_the_meta_device_gets_the_real_ones_plan():
    real, meta = on(2, _plans_with_and_without_data)[0]
    assert meta == real


def _counted_collectives():
    model, own, *_ = pair(mlp)
    step, counts = together(model, own, accumulate=3), []
    for call in range(6):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as counted:
            step(*batch(call, dist.get_rank()))
        counts.append(counted.call_count)
    return counts


def test_only_the_call_that_updates_communicates():
    assert [count > 0 for count in on(2, _counted_collectives)[0][1:]] == [False, True, False, False, True]


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        return self.body(x).mean(1)


def _uneven(accumulate):
    def own_batch(call, rank):
        return batch(call, rank, count=4 - rank, shape=(1 + call * rank, 6))

    rank, size = dist.get_rank(), dist.get_world_size()
    model, own, plain, plain_optimizer = pair(Pooled)
    step, planned = together(model, own, accumulate=accumulate), []
    for first in range(0, 12, accumulate):
        calls = range(first, first + accumulate)
        for call in calls:
            step(*own_batch(call, rank))
            planned.append(step.plan is not None)
        plain_update(plain, plain_optimizer, [own_batch(call, r) for call in calls for r in range(size)])
    assert_same(model, own, plain, plain_optimizer)
    return planned


@pytest.mark.parametrize("accumulate", [1, 2])
def test_ranks_may_have_other_shapes_and_run_as_plain_pytorch(accumulate):
    steady, varying = on(2, _uneven, accumulate)
    assert all(steady) and any(varying) and not all(varying)


class Routed(nn.Module):
    """The first value of the batch picks the order of two layers and a head. No batch picks the last head."""

    def __init__(self):
        super().__init__()
        self.stem, self.a, self.b = nn.Linear(6, 32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.heads = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 4)) for _ in range(3))

    def forward(self, x):
        if x[0, 0] > 0:
            return self.heads[0](self.a(self.b(self.stem(x)).tanh()))
        return self.heads[1](self.b(self.a(self.stem(x)).tanh()))


def _routed(accumulate=1, **options):
    def own_batch(call, rank):
        x, y = batch(call, rank)
        x[0, 0] = [(1, -1), (1, 1), (-1, 1), (1, -1), (-1, -1), (-1, -1)][call][rank]
        return x, y

    model, own, plain, plain_optimizer = pair(Routed)
    step = together(model, own, accumulate=accumulate, **options)
    for first in range(0, 6, accumulate):
        calls = range(first, first + accumulate)
        for call in calls:
            step(*own_batch(call, dist.get_rank()))
        plain_update(plain, plain_optimizer, [own_batch(call, r) for call in calls for r in range(2)], **options)
    assert_same(model, own, plain, plain_optimizer)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.1}, {"accumulate": 2}], ids=str)
def test_a_weight_is_updated_everywhere_if_any_rank_reaches_it_and_nowhere_otherwise(options):
    on(2, _routed, **options)


def convnet():
    layers = [nn.Conv2d(3, 24, 3), nn.BatchNorm2d(24), nn.ReLU(), nn.Conv2d(24, 4, 3), nn.Dropout(0.2), nn.Flatten()]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def _against_ddp():
    rank = dist.get_rank()
    model, own, plain, plain_optimizer = pair(convnet, sgd)
    model[1].running_mean += rank
    batches = [batch(call, rank, count=4 + rank, shape=(3, 5, 5)) for call in range(3)]
    step, wrapped = together(model, own), nn.parallel.DistributedDataParallel(plain)
    torch.manual_seed(rank)
    losses = [step(*each) for each in batches]
    torch.manual_seed(rank)
    close(losses, train_plainly(wrapped, plain_optimizer, batches, F.cross_entropy))
    with torch.no_grad():  # It is at the next forward that this shares rank 0's buffers.
        wrapped.eval()(batches[0][0])
    assert_same(model, own, plain, plain_optimizer)


def test_batch_norm_dropout_and_uneven_batches_mean_what_they_do_in_distributed_data_parallel():
    on(2, _against_ddp)


def _closure():
    lbfgs = partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")
    model, own, plain, plain_optimizer = pair(mlp, lbfgs)

    def closure():
        plain_optimizer.zero_grad()
        loss = F.cross_entropy(plain(whole(0)[0]), whole(0)[1])
        loss.backward()
        return loss

    together(model, own)(*batch(0, dist.get_rank()))
    plain_optimizer.step(closure)
    close(model.state_dict(), plain.state_dict())


def test_a_line_search_sees_the_mean_loss():
    on(2, _closure)


def _overflow():
    rank = dist.get_rank()
    model, own, plain, plain_optimizer = pair(mlp)
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    step = together(model, own, scaler=scaler)
    for call in range(3):
        x, y = batch(call, rank)
        step(x * float("inf") if (call, rank) == (1, 1) else x, y)
    train_plainly(plain, plain_optimizer, [whole(0), whole(2)], F.cross_entropy)
    assert_same(model, own, plain, plain_optimizer)
    return scaler.get_scale()


def test_an_overflow_on_one_rank_skips_the_update_on_all():
    assert on(2, _overflow) == [4.0, 4.0]


def _thawing():
    model, own, plain, plain_optimizer = pair(mlp, lambda weights: adamw(list(weights)[:-2]))
    step = together(model, own)
    for call in range(4):
        if call == 2:  # A new head, drawn differently on each rank.
            for each, optimizer, seed in ((model, own, 7 + dist.get_rank()), (plain, plain_optimizer, 7)):
                each[-1] = built(partial(nn.Linear, 32, 4), seed)
                optimizer.add_param_group({"params": each[-1].parameters()})
        model[0].requires_grad_(call % 2 == 1), plain[0].requires_grad_(call % 2 == 1)
        step(*batch(call, dist.get_rank()))
        plain_update(plain, plain_optimizer, [whole(call)])
    assert_same(model, own, plain, plain_optimizer)


def test_weights_may_be_frozen_thawed_and_added():
    on(2, _thawing)


def _raised(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return error


def _bad_batch(bad_call, accumulate, spoil):
    rank, size = dist.get_rank(), dist.get_world_size()
    model, own, plain, plain_optimizer = pair(mlp)
    step, errors = together(model, own, accumulate=accumulate), []
    for call in range(4):
        x, y = batch(call, rank)
        if (call, rank) == (bad_call, 1):
            x, y = (x, y + 99) if spoil == "label" else (x[:, :5], y)
        errors.append(_raised(step, x, y))
    for first in range(0, 4, accumulate):
        if bad_call != first + accumulate - 1:
            good = [(call, r) for call in range(first, first + accumulate) for r in range(size)]
            batches = [batch(*each) for each in good if each != (bad_call, 1)]
            plain_update(plain, plain_optimizer, batches, of=size * accumulate)
    assert_same(model, own, plain, plain_optimizer)
    assert not any(errors[:bad_call] + errors[bad_call + 1 :])
    return errors[bad_call] and (
        type(errors[bad_call]),
        str(errors[bad_call]),
        getattr(errors[bad_call], "__notes__", []),
    )


@pytest.mark.parametrize(
    ("size", "call", "accumulate", "spoil"), [(3, 1, 1, "label"), (2, 0, 1, "shape"), (2, 1, 2, "label")]
)
def test_a_bad_batch_on_one_rank_cancels_the_update_on_all_and_training_goes_on(size, call, accumulate, spoil):
    first, (kind, message, _), *others = on(size, _bad_batch, call, accumulate, spoil)
    assert kind is not RankError
    for other_kind, other_message, notes in (first, *others):
        assert other_kind is RankError and f"Rank 1 raised {kind.__name__}: {message[:50]}" in other_message
        assert not notes


def test_a_bad_batch_that_only_accumulates_adds_nothing_and_keeps_the_ranks_in_step():
    first, second = on(2, _bad_batch, 2, 2, "label")
    assert first is None and second is not None


def _differing(how):
    odd = dist.get_rank() == 1
    model = built(mlp, 0)
    if how == "shape" and odd:
        model[-1] = nn.Linear(32, 5).double()
    own = adamw(model.parameters())
    if how == "checkpoint" and odd:
        plain_update(model, own, [batch(0, 0)])

    def train():
        step = together(model, own, budget=1 if how == "budget" and odd else None)
        step(*batch(0, 0))
        model[0].bias.requires_grad_(not (how == "frozen" and odd))
        own.param_groups[0]["lr"] *= 2 if how == "rate" and odd else 1
        before = copy.deepcopy(model.state_dict())
        try:
            step(*batch(1, 0))
        finally:
            close(model.state_dict(), before)

    return repr(_raised(train))


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("shape", "6.weight is cpu float64 (4, 32) on rank 0 and cpu float64 (5, 32) on rank 1"),
        ("checkpoint", "state for 0.weight is absent on rank 0 and exp_avg, exp_avg_sq, step 1 on rank 1"),
        ("frozen", "trained weight 0.bias is cpu float64 (32,) on rank 0 and absent on rank 1"),
        ("rate", "lr of parameter group 0 is 0.001 on rank 0 and 0.002 on rank 1"),
        ("budget", "The budget is 1 bytes"),
    ],
)
def test_ranks_that_differ_are_all_told_how(how, expected):
    messages = on(2, _differing, how)
    assert messages[0].startswith("RankError") and all(expected in message.replace("\\'", "'") for message in messages)


def _lost(how):
    model, own, *_ = pair(mlp)
    step = together(model, own)
    step(*batch(0, 0))

    def observe(op):
        if op.kernel == "all_reduce_wait":
            os._exit(1) if how == "dies" else 1 / 0
        return ExitStack()

    step.observer = observe if dist.get_rank() == 1 else None
    error = _raised(step, *batch(1, 0))
    assert isinstance(_raised(step, *batch(2, 0)), RankError)
    raise error


@pytest.mark.parametrize(("how", "kind"), [("dies", ranks.Died), ("raises", ZeroDivisionError)])
def test_a_rank_that_is_lost_halfway_is_an_error_on_the_others(how, kind):
    first, lost, last = ranks.outcomes(3, small_buckets, _lost, how)
    assert isinstance(lost, kind)
    assert all(isinstance(error, RankError) and "lost the others" in str(error) for error in (first, last))


def network(**options):
    layers = [LayerNode("fully_connected", unit=unit, weight_decay=0.1, **options) for unit in (32, 32, 4)]
    return Network([LayerNode("input", input_shape=(6,)), *layers])


def _network():
    model, own, plain, plain_optimizer = pair(network)
    step = together(model, own)
    for call in range(2):
        step(*batch(call, dist.get_rank()))
    train_plainly(plain, plain_optimizer, map(whole, range(2)), F.cross_entropy)
    assert_same(model, own, plain, plain_optimizer)


def test_a_network_with_decay_trains_as_on_the_whole_batch():
    on(2, _network)


def _refusals():
    models = network(clip_grad_by_norm=1.0), nn.SyncBatchNorm(3), nn.parallel.DistributedDataParallel(mlp())
    errors = [_raised(together, model, adamw(model.parameters())) for model in models]
    errors.append(_raised(nntorch.TrainStep, models[-1], adamw(models[-1].parameters())))
    errors.append(_raised(nntorch.compile, models[-1]))
    return [*map(str, errors), str(_raised(nntorch.TrainStep, mlp(), adamw(mlp().parameters()), process_group=True))]


def test_what_would_silently_be_local_is_refused():
    expected = ["pass max_grad_norm", "SyncBatchNorm", "model.module", "model.module", "Compile first", "group.WORLD"]
    assert all(words in message for words, message in zip(expected, on(2, _refusals)[0], strict=True))


def with_statistics_and_a_spare():
    model = nn.Sequential(nn.BatchNorm1d(6), mlp())
    model[0].spare = nn.Parameter(torch.ones(3))
    return model


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.1}, {"accumulate": 2}], ids=str)
def test_a_group_of_one_changes_nothing(device, fine_tiles, tmp_path, options):
    backend = "nccl" if device == "cuda" else "gloo"
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=ranks.LOOPBACK, NCCL_SOCKET_IFNAME=ranks.LOOPBACK):
        dist.init_process_group(backend, store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
        try:
            model, own, plain, plain_optimizer = pair(lambda: with_statistics_and_a_spare().to(device))
            batches = [[tensor.to(device) for tensor in batch(call, 0)] for call in range(6)]
            step = together(model, own, **options)
            losses = [step(*each) for each in batches]
            close(losses, train_plainly(plain, plain_optimizer, batches, F.cross_entropy, **options))
            assert_same(model, own, plain, plain_optimizer)
            assert "all_reduce_start" in kernels(step.plan)
        finally:
            dist.destroy_process_group()
