"""A packing problem: buffers as the caller gives them, and as the arrays that the strategies work on."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

#: Keeps every sum of sizes inside int64.
MAX_TOTAL_BYTES = 2**60


@dataclass(frozen=True, slots=True)
class Buffer:
    """`nbytes` of memory that are needed during steps [start, stop)."""

    name: str
    nbytes: int
    start: int
    stop: int


@dataclass(frozen=True)
class Problem:
    """Buffers in order of start, with aligned sizes, and with time cut down to the sections that matter.

    A section is a moment at which the set of live buffers is locally largest. Two buffers overlap in time exactly
    when they share a section.
    """

    names: Sequence[str]
    size: Ints
    start: Ints
    stop: Ints

    @classmethod
    def of(cls, buffers: Sequence[Buffer], alignment: int) -> "Problem":
        """Buffers without bytes or without steps are left out, since they collide with nothing."""
        _check(buffers, alignment)
        real = sorted((b for b in buffers if b.nbytes and b.start < b.stop), key=lambda b: b.start)
        size = _ints(-(-b.nbytes // alignment) * alignment for b in real)
        start, stop = _ints(b.start for b in real), _ints(b.stop for b in real)
        # The last start before each stop.
        sections = np.unique(start[np.searchsorted(start, stop) - 1])
        return cls([b.name for b in real], size, np.searchsorted(sections, start), np.searchsorted(sections, stop))

    @cached_property
    def load(self) -> Ints:
        """Bytes alive in each section."""
        change = np.zeros(self.stop.max(initial=0) + 1, np.int64)
        np.add.at(change, self.start, self.size)
        np.subtract.at(change, self.stop, self.size)
        return change.cumsum()[:-1]

    @property
    def bound(self) -> int:
        return int(self.load.max(initial=0))

    def height(self, offsets: Ints) -> int:
        return int((offsets + self.size).max(initial=0))


def _ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int64)


def _check(buffers: Sequence[Buffer], alignment: int) -> None:
    if alignment < 1:
        raise ValueError(f"The alignment is {alignment}, but it must be at least 1.")
    for name, count in Counter(b.name for b in buffers).items():
        if count > 1:
            raise ValueError(f"{count} buffers are named {name!r}; each needs a name of its own.")
    for b in buffers:
        if b.nbytes < 0 or b.stop < b.start:
            raise ValueError(f"{b} needs a size of at least 0, and a stop that is not before its start.")
        if max(-b.start, b.stop) >= 2**63:
            raise ValueError(f"{b} has a step that does not fit in 64 bits, which is the limit.")
    if sum(b.nbytes + alignment for b in buffers) > MAX_TOTAL_BYTES:
        raise ValueError("The buffers add up to more than 2**60 bytes, which is the limit.")
