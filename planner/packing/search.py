"""A backtracking search, for problems on which one pass ends above the lower bound.

Buffers are stacked from the bottom up under a fixed capacity. Each decision takes a buffer that could rest at the
lowest open level, and either puts it there or rules that it rests on a buffer that is not placed yet. Attempts are
short and many, and each starts with the sections in which the earlier ones failed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from planner.packing.problem import Ints, Problem

Floats = NDArray[np.float64]
#: Sections [left, right).
Span = tuple[int, int]

_CLOSED = 2**62
_DECISIONS_PER_BUFFER = 3
#: Where attempts set the capacity, between the goal (0) and the best height so far (1).
_AIMS = (0.0, 0.5, 0.0, 0.8)
#: How much size counts beside lifespan when choosing among buffers.
_SIZE_POWERS = (0.0, 0.3, 1.0, 3.0)
#: The most cells of the section-by-buffer table that one check builds.
_MAX_CELLS = 2**16


def improve(problem: Problem, offsets: Ints, goal: int) -> Iterator[Ints]:
    """Yield the best offsets so far after every decision, until their height is at most `goal`.

    The caller stops it by the clock or by a count; the sequence itself is always the same.
    """
    random = np.random.default_rng(0)
    trouble = np.ones(len(problem.load))
    length, size = np.log(problem.stop - problem.start), np.log(problem.size)
    for aim in cycle(_AIMS):
        height = problem.height(offsets)
        if height <= goal:
            return
        power = random.choice(_SIZE_POWERS)
        noise = random.normal(size=len(size)) * 0.3 * (1 + power) * random.random()
        attempt = _Attempt(problem, goal + int((height - goal) * aim), length + power * size + noise, trouble)
        for _ in range(_DECISIONS_PER_BUFFER * len(size)):
            going = attempt.decide()
            if attempt.solved:
                offsets = attempt.floor
            yield offsets
            if attempt.solved or not going:
                break
        trouble = 1 + (trouble - 1) * 0.7


@dataclass(slots=True)
class _Decision:
    buffer: int
    #: The buffers whose floor it changed, and what they had before.
    changed: Ints
    floor: Ints
    level: Ints
    #: None if the buffer was placed. Otherwise it was put off, because placing it failed in these sections.
    failed: Span | None


class _Attempt:
    def __init__(self, problem: Problem, capacity: int, preference: Floats, trouble: Floats) -> None:
        self.size, self.start, self.stop = problem.size, problem.start, problem.stop
        self.capacity, self.preference, self.trouble = capacity, preference, trouble
        #: The lowest offset that each buffer can still get, which is its offset once it is placed.
        self.floor = np.zeros_like(self.size)
        #: The floor of the buffers that can be placed now; _CLOSED for those placed or put off.
        self.level = np.zeros_like(self.size)
        self.unplaced = np.ones(len(self.size), bool)
        self.remaining = problem.load.copy()
        self.decisions: list[_Decision] = []
        self.conflict: Span | None = None
        self.solved = False

    def decide(self) -> bool:
        """Make one decision. False if there is none left to try."""
        if self.conflict:
            return self._backtrack(*self.conflict)
        level = int(self.level.min())
        if level == _CLOSED:
            self.conflict = self._span(int(self.unplaced.argmax()))
        elif level + self.size[buffer := self._choose(level)] > self.capacity:
            self.conflict = self._span(buffer)
        else:
            self._place(buffer, level)
        return True

    def _choose(self, level: int) -> int:
        """Serve the section with the least room to spare, the fewest candidates and the most failures."""
        ready = (self.level == level).nonzero()[0]
        if len(ready) > 1:
            start, stop = self.start[ready], self.stop[ready]
            left, right = start[0], stop.max()
            candidates = (np.bincount(start - left, minlength=right - left + 1) - np.bincount(stop - left)).cumsum()[
                :-1
            ]
            room = self.capacity * 1.02 - level - self.remaining[left:right]
            urgency = (candidates > 0) * self.trouble[left:right] / (np.maximum(room, 1) * np.maximum(candidates, 1))
            section = left + urgency.argmax()
            ready = ready[(start <= section) & (stop > section)]
        return int(ready[self.preference[ready].argmax()])

    def _place(self, buffer: int, level: int) -> None:
        left, right = self._span(buffer)
        top = level + self.size[buffer]
        self.unplaced[buffer], self.level[buffer] = False, _CLOSED
        self.remaining[left:right] -= self.size[buffer]
        lifted = (self._unplaced_in(left, right) & (self.floor <= top)).nonzero()[0]
        self.decisions.append(_Decision(buffer, lifted, self.floor[lifted], self.level[lifted], None))
        if not len(lifted):
            self.solved = not self.unplaced.any()
            return
        self.floor[lifted] = self.level[lifted] = top
        self.conflict = self._overflow(self.start[lifted[0]], self.stop[lifted].max())
        if self.conflict:
            self.trouble[self.conflict[0]] += 1

    def _backtrack(self, left: int, right: int) -> bool:
        """Undo decisions back to the latest placement that touched the failed sections, and put that buffer off."""
        while self.decisions:
            undone = self.decisions.pop()
            buffer, changed = undone.buffer, undone.changed
            self.floor[changed], self.level[changed] = undone.floor, undone.level
            first, last = self._span(buffer)
            touches = first < right and last > left
            if undone.failed:
                if touches:
                    left, right = min(left, undone.failed[0]), max(right, undone.failed[1])
                continue
            self.unplaced[buffer], self.level[buffer] = True, self.floor[buffer]
            self.remaining[first:last] += self.size[buffer]
            if touches or ((self.start[changed] < right) & (self.stop[changed] > left)).any():
                left, right = min(left, first), max(right, last)
                if self._put_off(buffer, (left, right)):
                    return True
        return False

    def _put_off(self, buffer: int, failed: Span) -> bool:
        left, right = self._span(buffer)
        others = self._unplaced_in(left, right).nonzero()[0]
        supports = others[others != buffer]
        if not len(supports):
            return False
        # An identical buffer would fail in the same way.
        same = (self.start[others] == left) & (self.stop[others] == right) & (self.size[others] == self.size[buffer])
        twins = others[same]
        self.decisions.append(_Decision(buffer, twins, self.floor[twins], self.level[twins], failed))
        self.floor[twins] = (self.floor[supports] + self.size[supports]).min()
        self.level[twins] = _CLOSED
        self.conflict = self._overflow(left, right)
        return True

    def _overflow(self, left: int, right: int) -> Span | None:
        """A section in which the unplaced buffers cannot be stacked above their floors and under the capacity."""
        buffers = self._unplaced_in(left, right).nonzero()[0]
        buffers = buffers[(-self.floor[buffers]).argsort(kind="stable")]
        floor, size, start, stop = self.floor[buffers], self.size[buffers], self.start[buffers], self.stop[buffers]
        suspects = left + (self.remaining[left:right] + floor[0] > self.capacity).nonzero()[0]
        if not len(suspects):
            return None
        # On a large problem only the fullest are checked. A failure elsewhere is then found later, in `decide`.
        if len(suspects) > (most := max(1, _MAX_CELLS // len(buffers))):
            suspects = suspects[(-self.remaining[suspects]).argsort(kind="stable")[:most]]
        alive = (start <= suspects[:, None]) & (stop > suspects[:, None])
        tops = ((alive * size).cumsum(axis=1) + floor).max(axis=1)
        worst = tops.argmax()
        return (int(suspects[worst]), int(suspects[worst]) + 1) if tops[worst] > self.capacity else None

    def _span(self, buffer: int) -> Span:
        return int(self.start[buffer]), int(self.stop[buffer])

    def _unplaced_in(self, left: int, right: int) -> NDArray[np.bool_]:
        return (self.start < right) & (self.stop > left) & self.unplaced
