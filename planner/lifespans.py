"""When each tensor is alive in a sequence of steps, and which ones take over each other's memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from planner.prune import Work
from planner.records import PERSISTENT, Op


@dataclass(slots=True)
class Life:
    """One stay of a tensor in the arena, over steps [start, stop)."""

    name: str
    start: int
    stop: int


def lifespans(steps: Sequence[Op], work: Work) -> list[list[Life]]:
    """Chains of lives. Each life in a chain overwrites the one before it in place, so a chain needs one block."""
    sizes = work.sizes
    current = {name: Life(name, 0, max(len(steps), 1)) for name in sizes if work.tensors[name].role in PERSISTENT}
    lives = list(current.values())
    offers: list[tuple[Life, Life]] = []
    for index, op in enumerate(steps):
        for name in (*op.reads, *op.mutates):
            if name in sizes:
                current[name].stop = max(current[name].stop, index + 1)
        for name in op.writes:
            if name in sizes:
                current[name] = Life(name, index, index + 1)
                lives.append(current[name])
        offers += [
            (current[new], current[old])
            for new, old in op.in_place
            if new in sizes and old in sizes and old not in work.kept
        ]
    for name in work.outputs & sizes.keys():
        current[name].stop = max(len(steps), 1)

    chains = {id(life): [life] for life in lives}
    for new, old in offers:
        if old.stop == new.start + 1 and id(old) in chains and chains[id(new)][0] is new:
            # A chain is filed under its last life, so that no life is overwritten twice.
            chains[id(new)] = chains.pop(id(old))
            chains[id(new)].append(new)
    return list(chains.values())


def most_alive(steps: Sequence[Op], work: Work) -> int:
    """The most bytes alive at once, which no packing can go below."""
    change = [0] * (len(steps) + 2)
    for chain in lifespans(steps, work):
        change[chain[0].start] += work.sizes[chain[0].name]
        change[chain[-1].stop] -= work.sizes[chain[0].name]
    return max(accumulate(change))
