"""Run chains of calls on slices, so that their large intermediates never exist whole.

One mechanism serves every case. Each op states its axes. Streamed calls are repeated, a tile at a time, by those
that read them, and readers that can share a loop do. The size from which tensors are streamed is the level; the
planner chooses among the levels by memory and time.
"""

import math
from collections.abc import Collection, Iterator

from nntorch.machine import Machine
from nntorch.program import Call, Program, Storage, Uses
from nntorch.tiling.cuts import cuts_of
from nntorch.tiling.loop import Unit
from nntorch.tiling.price import Pricer
from nntorch.tiling.regions import Merger
from nntorch.tiling.streams import Level, cones
from planner import Op
from planner.graph import dependencies

#: Each level streams tensors that are smaller, by at least this factor, than the level before it.
_LEVEL_STEP = 1.3
#: A tensor is not worth streaming if it is less than this share of the largest, and of all that the step writes.
_NEGLIGIBLE = 1 / 128, 1 / 2048


def is_gate(call: Call, outputs: Collection[Storage]) -> bool:
    """Whether updates wait for it. Whatever can fail on a bad batch leads to a gate."""
    return call.kernel.effect or any(ref.storage in outputs for ref in call.results + call.mutated)


class Tiler:
    def __init__(self, program: Program, machine: Machine, swapped: Collection[Storage]) -> None:
        self._uses = uses = Uses(program)
        self._cuts = [cuts_of(call, index) for index, call in enumerate(program.calls)]
        self._pricer = Pricer(uses, machine, swapped)
        #: From the coarsest.
        self.levels = list(_levels(uses, machine, bool(swapped)))
        #: Rarely worth its time, but a larger batch may have had a level as fine.
        self.finest = _streaming(machine.smallest_bytes, machine)

    def units(self, level: Level) -> list[Unit]:
        calls, found = self._uses.calls, cones(self._uses, self._cuts, level)
        gates = tuple(sink for sink in found if is_gate(calls[sink], self._uses.outputs))
        order = dependencies(_op(sink, [calls[m] for m in sorted(cone.members)], gates) for sink, cone in found.items())
        units = []
        for region in Merger(found, order, self._pricer, level).regions():
            members, cut = sorted(region.members), region.price.cut
            axes = [cut.axes[member] for member in members] if cut else []
            units.append(Unit([calls[member] for member in members], axes, region.local, region.price))
        return units


def _op(sink: int, calls: list[Call], gates: tuple[int, ...]) -> Op:
    """A cone as an op, named by position and over storages: enough to derive dependencies from."""
    last = calls[-1]
    streamed = {ref.storage for call in calls[:-1] for ref in call.results}
    reads = tuple(ref.storage for call in calls for ref in call.inputs if ref.storage not in streamed)
    writes, mutates = (tuple(ref.storage for ref in refs) for refs in (last.results, last.mutated))
    after = gates if last.origin.phase == "apply_gradient" else ()
    return Op(sink, reads, writes, mutates, after=after, random=last.kernel.random(last))  # type: ignore[arg-type]


def _levels(uses: Uses, machine: Machine, swapping: bool) -> Iterator[Level]:
    yield Level(math.inf, machine.smallest_bytes, machine.tile_bytes, 8 * machine.tile_bytes if swapping else math.inf)
    sizes = sorted((storage.nbytes for storage in uses.writer if uses.private(storage)), reverse=True)
    floor = max(2 * machine.smallest_bytes, min(max(sizes, default=0) * _NEGLIGIBLE[0], sum(sizes) * _NEGLIGIBLE[1]))
    distinct = [size for size in dict.fromkeys(sizes) if size >= floor]
    top = max(distinct, default=0)
    for size, below in zip(distinct, [*distinct[1:], 0], strict=False):
        if below * _LEVEL_STEP <= top:
            yield _streaming(size, machine)
            top = below


def _streaming(size: int, machine: Machine) -> Level:
    tile = max(min(size // 4, machine.tile_bytes), machine.smallest_bytes // 2)
    return Level(size, machine.smallest_bytes, tile, max(tile, size / 4))
