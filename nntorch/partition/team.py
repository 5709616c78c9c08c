"""The ranks of one partitioned network, and their collectives as ops that autograd and a plan can both run.

The kernels count as random draws. A plan never drops, repeats or reorders those, so ranks whose plans differ in
everything else still meet in the same collectives.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from nntorch.distributed.group import abandon, agree, communicating, message_device
from nntorch.errors import GraphError, RankError, TraceError
from nntorch.layers.part import Part
from nntorch.ops.table import Thunks, kernel, op_name
from nntorch.program import Call

#: Ops take numbers and not objects, so they find their team here.
_TEAMS: "WeakValueDictionary[int, Team]" = WeakValueDictionary()
_KEYS = itertools.count()
#: So many values of each tensor of a batch are compared, to this share of the largest, which allows for rounding.
_SAMPLES, _TOLERANCE = 4096, 0.02
#: These follow from shapes and from whole values, so every rank raises them at the same point.
_ON_ALL_RANKS = (RankError, GraphError, TraceError, FloatingPointError)


class Team:
    def __init__(self, group: "dist.ProcessGroup") -> None:
        self.group, self.rank, self.count = group, group.rank(), group.size()
        self.key = next(_KEYS)
        _TEAMS[self.key] = self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("A partitioned Network cannot be pickled. Call nntorch.save_checkpoint on every rank.")

    def part(self, axis: int, total: int, blocks: int = 1) -> Part:
        return Part(axis, total, self.rank, self.count, blocks, self.sum)

    def sum(self, x: Tensor) -> Tensor:
        return _Linear.apply(x, self._reduce, self._reduce)

    def total(self, x: Tensor) -> Tensor:
        """A sum for the caller, from whom every rank gets its whole gradient."""
        return _Linear.apply(x, self._reduce, Tensor.detach)

    def enter(self, x: Tensor) -> Tensor:
        """A weight or an input that every rank has. Its backward sums the ranks' shares of the gradient."""
        return _Linear.apply(x, Tensor.detach, self._reduce) if x.requires_grad and torch.is_grad_enabled() else x

    def leave(self, y: Tensor) -> Tensor:
        """A whole output for the caller. Its backward takes this rank's share of the gradient."""
        return _Linear.apply(y, Tensor.clone, lambda grad: grad / self.count) if y.requires_grad else y

    def exchange(self, flat: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send `sent[j]` consecutive elements to each rank j, and get `received[j]` from it."""
        there = partial(_exchange, team=self.key, sent=sent, received=received)
        return _Linear.apply(flat, there, partial(_exchange, team=self.key, sent=received, received=sent))

    def _reduce(self, x: Tensor) -> Tensor:
        return _all_reduce(x, self.key)

    def whole_norms(self, norms: Sequence[Tensor], divided: Sequence[bool]) -> Tensor:
        """The norms of whole tensors, from those of their parts. All ranks get the very same numbers."""
        counted = [norm if cut or not self.rank else norm * 0 for norm, cut in zip(norms, divided, strict=True)]
        return self._reduce(torch.stack(counted).square()).sqrt()

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Rank 0's values."""
        device = message_device(self.group) if tensor.is_cpu else tensor.device
        values = tensor.detach().to(device).contiguous()
        with communicating(self.group, "taking rank 0's values"):
            dist.broadcast(values, group=self.group, group_src=0)
        return values.to(tensor.device)

    @torch.no_grad()
    def take_first_ranks(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if not tensor.is_meta:
                tensor.copy_(self.broadcast(tensor))

    def share_random_state(self, device: torch.device) -> None:
        torch.set_rng_state(self.broadcast(torch.get_rng_state()))
        if device.type == "cuda":
            torch.cuda.set_rng_state(self.broadcast(torch.cuda.get_rng_state(device)), device)

    def begin(self, batch: Sequence[Tensor], facts: Mapping[str, object], layout: int) -> None:
        """Check that all ranks make the same call, and have them draw the same numbers. `layout` is for reports."""
        shapes = {
            f"tensor {k}": f"{x.dtype} {tuple(x.shape)}{' with grad' * x.requires_grad}" for k, x in enumerate(batch)
        }
        _begin([x.detach() for x in batch], self.key, json.dumps({**facts, **shapes}), layout)

    def fail(self, error: BaseException) -> None:
        """After an error between two collectives, such as a bad label in this rank's part, let no rank wait for it."""
        if not isinstance(error, _ON_ALL_RANKS):
            abandon(self.group)
            error.add_note("The other ranks get a RankError, and the process group is of no more use.")


def begins_pass(call: Call) -> bool:
    return call.kernel.name == op_name(_BEGIN)


def teams_of(calls: Iterable[Call]) -> set[Team]:
    return {_TEAMS[call["team"]] for call in calls if begins_pass(call)}


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.back = back
        return there(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else ctx.back(grad), None, None


def _reduce_into(out: Tensor, x: Tensor, team: int) -> Tensor:
    group = _TEAMS[team].group
    out.copy_(x)
    with communicating(group, "summing over the partitions"):
        dist.all_reduce(out, group=group)
    return out


def _exchange_into(out: Tensor, x: Tensor, team: int, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    group, x = _TEAMS[team].group, x.contiguous()
    with communicating(group, "passing tensors between partitions"):
        # As bytes, since backends take only some types.
        coming, going = ([count * x.element_size() for count in side] for side in (received, sent))
        source = x.as_strided(x.shape, (1,)).view(torch.uint8)
        dist.all_to_all_single(out.view(torch.uint8), source, coming, going, group=group)
    return out


@torch.library.custom_op("nntorch::partition_sum", mutates_args=())
def _all_reduce(x: Tensor, team: int) -> Tensor:
    return _reduce_into(x.new_empty(x.shape), x, team)


@torch.library.custom_op("nntorch::partition_exchange", mutates_args=())
def _exchange(x: Tensor, team: int, sent: list[int], received: list[int]) -> Tensor:
    return _exchange_into(x.new_empty(sum(received)), x, team, sent, received)


@torch.library.custom_op("nntorch::partition_begin", mutates_args=())
def _begin(batch: list[Tensor], team: int, facts: str, layout: int) -> None:
    own = _TEAMS[team]
    agree(own.group, "the call of a partitioned network, which takes the whole batch on each", json.loads(facts))
    own.share_random_state(batch[0].device)
    for position, x in enumerate(batch):
        _require_same_values(own, position, x)


def _require_same_values(team: Team, position: int, x: Tensor) -> None:
    if not x.numel():
        return
    step = x.numel() // _SAMPLES | 1
    sample = x.take(torch.arange(0, x.numel(), step, device=x.device)).float()
    counts = [len(sample)] * team.count
    samples = _exchange(sample.repeat(team.count), team.key, counts, counts).view(team.count, -1)
    differs = (samples - samples[0]).abs().amax(1) > _TOLERANCE * samples[0].abs().max()
    if differs.any():
        raise RankError(
            f"Tensor {position} of the batch has other values on rank {int(differs.nonzero()[0])} than on rank 0. A "
            "partitioned network takes the same whole batch on every rank and cuts it itself, so use no "
            "DistributedSampler, and shuffle with the same seed."
        )


_all_reduce.register_fake(lambda x, team: x.new_empty(x.shape))
_exchange.register_fake(lambda x, team, sent, received: x.new_empty(sum(received)))
_begin.register_fake(lambda batch, team, facts, layout: None)
_BEGIN = torch.ops.nntorch.partition_begin.default
_COLLECTIVE: dict[str, Any] = {"random": lambda call: True}


@kernel(torch.ops.nntorch.partition_sum.default, overwrites=lambda call: ["x"], **_COLLECTIVE)
def _sum_kernel(out: Tensor, x: Tensor, team: int) -> Thunks:
    yield partial(_reduce_into, out, x, team)


@kernel(
    torch.ops.nntorch.partition_exchange.default,
    scratch=lambda call: 0 if call["x"].contiguous else call["x"].numel * call["x"].dtype.itemsize,
    **_COLLECTIVE,
)
def _exchange_kernel(out: Tensor, x: Tensor, team: int, sent: list[int], received: list[int]) -> Thunks:
    yield partial(_exchange_into, out, x, team, sent, received)
