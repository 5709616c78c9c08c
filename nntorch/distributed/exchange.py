"""The collectives of one update. Every rank makes the same ones, whether a plan or plain PyTorch ran its backward.

1. A vote, once nothing can fail on the batch any more: whether a rank has failed, whether all train the same things
   in the same way, and which weights have a gradient anywhere.
2. An all-reduce of each bucket that has one, in the order of the layout.
"""

import enum
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nntorch.distributed.buckets import Layout
from nntorch.distributed.group import abandon, agree, communicating, gather_texts, message_device
from nntorch.errors import RankError
from nntorch.runtime.views import own_start, window

_AVERAGING = "averaging gradients"
_LONGEST_CAUSE = 1000


class Debt(enum.Enum):
    """What the other ranks would wait for in vain if this one raised now."""

    NOTHING = enum.auto()
    VOTE = enum.auto()
    UPDATE = enum.auto()


@dataclass(frozen=True)
class Terms:
    """What the ranks must agree on. They compare a digest, and only if that differs, the entries."""

    digest: int
    entries: Callable[[], Mapping[str, object]]

    def plus(self, entries: Mapping[str, object]) -> "Terms":
        return Terms(zlib.crc32(repr(entries).encode(), self.digest), lambda: {**self.entries(), **entries})


@dataclass
class Round:
    """One rank's gradients for one update, by the position of the weight."""

    layout: Layout
    terms: Terms
    #: Those that are tensors of their own. Each gets the mean in place.
    grads: dict[int, Tensor]
    #: Those that the plan itself puts into the buckets and takes from there.
    planned: Collection[int]
    #: The weights that have a gradient on any rank.
    reached: Collection[int] = ()
    in_flight: dict[int, Any] = field(default_factory=dict)


class Exchange:
    """Without a `round`, as in a call that only accumulates, `vote`, `start` and `wait` do nothing."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self.group, self.share, self._device = group, 1 / group.size(), message_device(group)
        self.round: Round | None = None
        self.debt = Debt.NOTHING
        self.abandoned = False

    def ballot(self, terms: Terms, *, incomplete: bool = False, failure: str = "") -> bool:
        """Raise RankError on all ranks if one has failed or has other terms. Returns whether any is `incomplete`."""
        self.debt = Debt.NOTHING
        own = [terms.digest, -terms.digest, bool(failure), incomplete]
        highest, lowest, failed, any_incomplete = self._highest(own)
        if failed:
            causes = gather_texts(self.group, failure, "reporting a failure")
            said = " ".join(f"Rank {rank} raised {cause}" for rank, cause in enumerate(causes) if cause)
            raise RankError(f"No rank makes this update, because one failed. {said}")
        if highest != -lowest:
            agree(self.group, "what they train", terms.entries())
        return bool(any_incomplete)

    def vote(self) -> None:
        if (current := self.round) is None:
            return
        everything = range(len(current.layout.weights))
        own = {*current.grads, *current.planned}
        current.reached = everything
        if self.ballot(current.terms, incomplete=len(own) < len(everything)):
            marks = self._highest([position in own for position in everything])
            current.reached = {position for position in everything if marks[position]}
        self.debt = Debt.UPDATE

    def start(self, index: int, room: Tensor) -> None:
        """`room` is dense, as large as the bucket, and holds this rank's share of the planned gradients."""
        if (current := self.round) is None:
            return
        bucket, begin = current.layout.buckets[index], own_start(room)
        if not any(position in current.reached for position in bucket.parts):
            return
        for position, part in bucket.parts.items():
            if position in current.grads:
                torch.mul(current.grads[position], self.share, out=window(room, part, begin))
            elif position not in current.planned:
                window(room, part, begin).zero_()
        with communicating(self.group, _AVERAGING):
            flat = window(room, bucket.flat, begin)
            current.in_flight[index] = dist.all_reduce(flat, group=self.group, async_op=True)

    def wait(self, index: int, room: Tensor) -> None:
        """On a GPU, it is the current stream that waits. A weight that only other ranks reached gets a `.grad`."""
        if (current := self.round) is None or index not in current.in_flight:
            return
        with communicating(self.group, _AVERAGING):
            current.in_flight.pop(index).wait()
        for position, part in current.layout.buckets[index].parts.items():
            if position in current.reached and position not in current.planned:
                if position not in current.grads:
                    weight = current.layout.weights[position]
                    with torch.inference_mode(False):
                        weight.grad = current.grads[position] = torch.empty_like(weight)
                current.grads[position].copy_(window(room, part, own_start(room)))

    def run_unplanned(self) -> None:
        """The whole round, for gradients that are all there already."""
        assert self.round is not None
        self.vote()
        for index, bucket in enumerate(self.round.layout.buckets):
            room = None if bucket.sole is None else self.round.grads.get(bucket.sole)
            if room is None or room.stride() != next(iter(bucket.parts.values())).strides:
                room = torch.empty(bucket.flat.shape, dtype=bucket.flat.dtype, device=bucket.flat.device)
            with torch.no_grad():
                self.start(index, room)
                self.wait(index, room)

    def fail(self, error: BaseException) -> None:
        """Let no rank go on waiting for this one."""
        if self.debt is Debt.VOTE:
            with suppress(RankError):
                self.ballot(Terms(0, dict), failure=f"{type(error).__name__}: {error}"[:_LONGEST_CAUSE])
        elif self.debt is Debt.UPDATE:
            self.abandoned = True
            abandon(self.group)
        elif isinstance(error, RankError):
            error.__notes__ = []  # The runner would blame the update, which has not begun.

    def _highest(self, numbers: list[int]) -> list[int]:
        message = torch.tensor(numbers, dtype=torch.int64, device=self._device)
        with communicating(self.group, "agreeing on an update"):
            dist.all_reduce(message, dist.ReduceOp.MAX, self.group)
            return message.tolist()
