"""Give buffers offsets in one arena, so that no two that are alive together overlap."""

from collections.abc import Iterable

import numpy as np

from planner.packing.greedy import first_fit, skyline
from planner.packing.problem import Buffer, Problem

__all__ = ["Buffer", "lower_bound", "pack"]


def lower_bound(buffers: Iterable[Buffer], *, alignment: int = 64) -> int:
    """The most bytes alive at once, each buffer rounded up to the alignment. No packing is lower."""
    return Problem.of(list(buffers), alignment).bound


def pack(buffers: Iterable[Buffer], *, alignment: int = 64, time_limit: float | None = None) -> dict[str, int]:
    """Offsets by name, each a multiple of `alignment`."""
    buffers = list(buffers)
    problem = Problem.of(buffers, alignment)
    length = problem.stop - problem.start
    longest, largest = np.lexsort((-problem.size, -length)), np.lexsort((-length, -problem.size))
    best = skyline(problem, longest)
    for place, order in ((first_fit, largest), (skyline, largest), (first_fit, longest)):
        if problem.height(best) <= problem.bound * 1.001:
            break
        best = min(best, place(problem, order), key=problem.height)
    return {b.name: 0 for b in buffers} | dict(zip(problem.names, best.tolist(), strict=True))
