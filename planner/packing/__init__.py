"""Give buffers offsets in one arena, so that no two that are alive together overlap."""

import time
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from planner.packing.greedy import first_fit, skyline
from planner.packing.problem import Buffer, Ints, Problem
from planner.packing.search import improve

__all__ = ["Buffer", "height", "lower_bound", "pack"]

#: Without a time limit, further passes stop this close to the lower bound, and the search at `_GOOD`.
_EXCELLENT, _GOOD = 1.001, 1.01
#: Without a time limit, the search makes at most this many decisions. A small problem gets fewer because its bound
#: may be out of reach, and a large one because each costs more.
_DECISIONS, _DECISIONS_PER_BUFFER, _DECISIONS_TIMES_BUFFERS = 50_000, 100, 150_000_000
#: First-fit takes quadratic time, so larger problems go without it.
_FIRST_FIT_BUFFERS = 20_000


def lower_bound(buffers: Iterable[Buffer], *, alignment: int = 64) -> int:
    """The most bytes alive at once, each buffer rounded up to the alignment. No packing is lower."""
    return Problem.of(list(buffers), alignment).bound


def pack(buffers: Iterable[Buffer], *, alignment: int = 64, time_limit: float | None = None) -> dict[str, int]:
    """Offsets by name, each a multiple of `alignment`.

    Without `time_limit` the result is always the same: a few one-pass heuristics, and a bounded search only if they
    end more than 1% above the lower bound. With it, the search goes on for up to that many seconds, or until it
    reaches the bound. The first pass always finishes, however short the limit.

    >>> pack([Buffer("early", 64, start=0, stop=2), Buffer("late", 64, start=2, stop=5)])
    {'early': 0, 'late': 0}
    """
    if time_limit is not None and not time_limit >= 0:
        raise ValueError(f"The time limit is {time_limit}, but it must be a number of seconds, 0 or more.")
    began = time.monotonic()
    buffers = list(buffers)
    problem = Problem.of(buffers, alignment)
    offsets = _pack_quickly(problem) if time_limit is None else _pack_until(problem, began + time_limit)
    return {buffer.name: 0 for buffer in buffers} | dict(zip(problem.names, offsets.tolist(), strict=True))


def height(buffers: Iterable[Buffer], offsets: Mapping[str, int]) -> int:
    """The size of the arena that a packing needs."""
    return max((offsets[b.name] + b.nbytes for b in buffers if b.start < b.stop), default=0)


def _pack_quickly(problem: Problem) -> Ints:
    for best in _passes(problem):
        if problem.height(best) <= problem.bound * _EXCELLENT:
            return best
    decisions = min(_DECISIONS, _DECISIONS_PER_BUFFER * len(best), _DECISIONS_TIMES_BUFFERS // len(best))
    if decisions < len(best):  # Too few to place every buffer once.
        return best
    for _, found in zip(range(decisions), improve(problem, best, int(problem.bound * _GOOD)), strict=False):
        best = found
    return best


def _pack_until(problem: Problem, deadline: float) -> Ints:
    for best in _passes(problem):
        if problem.height(best) == problem.bound or time.monotonic() > deadline:
            return best
    for found in improve(problem, best, problem.bound):
        best = found
        if time.monotonic() > deadline:
            break
    return best


def _passes(problem: Problem) -> Iterator[Ints]:
    """The best offsets so far after each one-pass heuristic, likeliest winner first."""
    size, length = problem.size, problem.stop - problem.start
    largest, longest = np.lexsort((-length, -size)), np.lexsort((-size, -length))
    by_area = np.argsort(-size.astype(float) * length, kind="stable")
    best = skyline(problem, largest)
    yield best
    for place, order in ((skyline, by_area), (skyline, longest), (first_fit, largest), (first_fit, longest)):
        if place is not first_fit or len(size) <= _FIRST_FIT_BUFFERS:
            best = min(best, place(problem, order), key=problem.height)
            yield best
