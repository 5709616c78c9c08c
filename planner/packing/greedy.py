"""Two ways to turn an order of preference into offsets, each in one pass."""

import heapq

import numpy as np
from numpy.typing import NDArray

from planner.packing.problem import Ints, Problem


def first_fit(problem: Problem, order: Ints) -> Ints:
    """Give each buffer in turn the lowest offset at which it fits, gaps included."""
    size, start, stop = problem.size[order], problem.start[order], problem.stop[order]
    low, high = np.zeros_like(size), size.copy()
    for i, (nbytes, first, last) in enumerate(zip(size.tolist(), start.tolist(), stop.tolist(), strict=True)):
        others = ((start[:i] < last) & (stop[:i] > first)).nonzero()[0]
        if not len(others):
            continue
        # Sorted apart, the k-th end and the (k+1)-th beginning still enclose every gap.
        lows, highs = low[others], high[others]
        lows.sort()
        highs.sort()
        if lows[0] < nbytes:
            gaps = (lows[1:] - highs[:-1] >= nbytes).nonzero()[0]
            low[i] = offset = highs[gaps[0] if len(gaps) else -1]
            high[i] = offset + nbytes
    offsets = np.empty_like(low)
    offsets[order] = low
    return offsets


def skyline(problem: Problem, order: Ints) -> Ints:
    """Fill from the bottom up: the lowest ledge takes the first buffer in `order` that lies within it."""
    count, sections = len(order), len(problem.load)
    # Scanning these two is most of the time on large problems, and 32 bits halve it.
    rank, stops = np.empty(count, np.int32), problem.stop.astype(np.int32)
    rank[order] = np.arange(count)
    first_from = np.searchsorted(problem.start, np.arange(sections + 1)).tolist()
    size, start, stop = problem.size.tolist(), problem.start.tolist(), problem.stop.tolist()
    offsets = np.zeros_like(order)
    ledges = _Ledges(sections)
    while count:
        level, left, right = ledges.pop_lowest()
        lo, hi = first_from[left], first_from[right]
        best = _first_within(rank[lo:hi], stops[lo:hi], right, len(order))
        if best == len(order):
            ledges.add(ledges.lower_neighbour(left, right), left, right)
            continue
        chosen = order[best]
        offsets[chosen], rank[chosen] = level, len(order)
        count -= 1
        ledges.add(level, left, start[chosen])
        ledges.add(level, stop[chosen], right)
        ledges.add(level + size[chosen], start[chosen], stop[chosen])
    return offsets


def _first_within(rank: NDArray[np.int32], stops: NDArray[np.int32], right: int, none: int) -> int:
    if not len(rank):
        return none
    # Usually the first of all fits, and finding it takes a fraction of the time of filtering.
    first = rank.argmin()
    return int(rank[first] if stops[first] <= right else np.maximum(rank, (stops > right) * np.int32(none)).min())


class _Ledges:
    """The top outline of what is placed, as runs of sections [left, right) at one level."""

    def __init__(self, sections: int) -> None:
        self.heap: list[tuple[int, int, int]] = []
        self.by_left: dict[int, tuple[int, int, int]] = {}
        self.by_right: dict[int, tuple[int, int, int]] = {}
        self.add(0, 0, sections)

    def add(self, level: int, left: int, right: int) -> None:
        if left == right:
            return
        if (before := self.by_right.get(left)) and before[0] == level:
            left = self._remove(before)[1]
        if (after := self.by_left.get(right)) and after[0] == level:
            right = self._remove(after)[2]
        self.by_left[left] = self.by_right[right] = ledge = (level, left, right)
        heapq.heappush(self.heap, ledge)

    def pop_lowest(self) -> tuple[int, int, int]:
        while True:
            ledge = heapq.heappop(self.heap)
            if self.by_left.get(ledge[1]) is ledge:
                return self._remove(ledge)

    def lower_neighbour(self, left: int, right: int) -> int:
        return min(ledge[0] for ledge in (self.by_right.get(left), self.by_left.get(right)) if ledge)

    def _remove(self, ledge: tuple[int, int, int]) -> tuple[int, int, int]:
        del self.by_left[ledge[1]], self.by_right[ledge[2]]
        return ledge
