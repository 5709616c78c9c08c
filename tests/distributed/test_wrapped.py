"""A compiled model inside DistributedDataParallel trains as the plain model does there."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from distributed import ranks
from reference import adamw
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import nntorch


class TwoHeads(nn.Module):
    def __init__(self, normed):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(6, 8), *[nn.BatchNorm1d(8), nn.Dropout(0.2)][: 2 * normed], nn.Tanh())
        self.heads = nn.ModuleList(nn.Linear(8, 3) for _ in range(3))

    def forward(self, x, heads):
        hidden = self.trunk(x)
        return [self.heads[head](hidden) for head in heads]


def _batch(call, rank):
    generator = torch.Generator().manual_seed(10 * call + rank)
    return torch.randn(4, 6, dtype=torch.float64, generator=generator), torch.randint(3, (4,), generator=generator)


def _loss(model, x, y, heads=(0, 1, 2), scored=None):
    return sum(F.cross_entropy(logits, y) for logits in model(x, heads)[:scored])


def _train(wrap, script, normed=True):
    torch.manual_seed(dist.get_rank())
    model = TwoHeads(normed).double()
    optimizer, wrapped = adamw(model.parameters()), wrap(model)
    for update in range(3):
        script(wrapped, [_batch(2 * update + half, dist.get_rank()) for half in (0, 1)])
        optimizer.step()
        optimizer.zero_grad(set_to_none=update == 0)
    return wrapped, model.state_dict()


def synced(model, batches):
    for batch in batches:
        _loss(model, *batch).backward()


def accumulated(model, batches):
    for batch, context in zip(batches, (model.no_sync, nullcontext), strict=True):
        with context():
            _loss(model, *batch).backward()


def routed(model, batches):
    """The ranks call different heads, one of them only without syncing, and none calls the third."""
    with model.no_sync():
        _loss(model, *batches[0], heads=(dist.get_rank(),)).backward()
    _loss(model, *batches[1], heads=(0,)).backward()


def partly_scored(model, batches):
    _loss(model, *batches[0], scored=1 + dist.get_rank()).backward()


def two_forwards(model, batches):
    sum(_loss(model, *batch) for batch in batches).backward()


def _compare(script, normed=True, budget=None, **options):
    def compiled(model):
        return DistributedDataParallel(nntorch.compile(model, budget=budget), **options)

    _, expected = _train(lambda model: DistributedDataParallel(model, **options), script, normed)
    wrapped, found = _train(compiled, script, normed)
    assert wrapped.module.plan is not None
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("script", "options"),
    [
        (synced, {"static_graph": True}),
        (accumulated, {"budget": "min"}),
        (accumulated, {"gradient_as_bucket_view": True}),
        (routed, {"find_unused_parameters": True}),
        (partly_scored, {"find_unused_parameters": True}),
        (two_forwards, {"normed": False}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or next(iter(value)),
)
def test_the_numbers_are_those_of_the_plain_model(script, options):
    ranks.run(2, _compare, script, **options)


def _whole_batch():
    def alone(model):
        torch.manual_seed(0)
        model.load_state_dict(TwoHeads(normed=False).state_dict())
        return model

    calls = iter(range(6))

    def everything(model, batches):
        for call in (next(calls), next(calls)):
            _loss(model, *map(torch.cat, zip(*(_batch(call, rank) for rank in range(3)), strict=True))).backward()

    _, expected = _train(alone, everything, normed=False)
    _, found = _train(lambda model: DistributedDataParallel(nntorch.compile(model)), accumulated, normed=False)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


def test_three_ranks_train_as_one_process_does_on_the_whole_batch():
    ranks.run(3, _whole_batch)
