"""Estimate the time of a set of calls, and choose the cut and the number of tiles that make it least."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from nntorch.machine import Machine
from nntorch.ops.table import Axis
from nntorch.program import Storage, Uses
from nntorch.tiling.cuts import Cut, operands
from nntorch.tiling.streams import Level

#: Slices whose contiguous pieces are shorter than this waste most of each cache line and vector loop.
_SHORT_RUN = 256
#: Larger tiles must be this much faster to be worth their memory.
_TIE = 1.03
#: Seconds that a byte over the level's largest tile counts for, when cuts are compared.
_OVERSIZE = 1e-8


@dataclass(frozen=True, slots=True)
class Price:
    seconds: float
    #: The seconds, plus a charge for tiles that are larger than the level allows.
    score: float
    cut: Cut | None = None
    #: Units per tile.
    chunk: int = 1

    @property
    def tiles(self) -> int:
        return 1 if self.cut is None else -(-self.cut.units // self.chunk)


class Pricer:
    def __init__(self, uses: Uses, machine: Machine, swapped: Collection[Storage]) -> None:
        self.uses, self.machine, self.swapped = uses, machine, swapped
        self._operands: dict[tuple[int, int], list[tuple[Storage, int, int]]] = {}

    @cached_property
    def scratch(self) -> list[int]:
        return [call.kernel.scratch(call) for call in self.uses.calls]

    @cached_property
    def _arithmetic(self) -> list[float]:
        return [call.kernel.flops(call) / self.machine.flops for call in self.uses.calls]

    def best(self, members: Iterable[int], cuts: list[Cut], local: Collection[Storage], level: Level) -> Price:
        """`local` storages are used nowhere else, so only a tile of each need exist."""
        if not cuts:
            (index,) = members
            call = self.uses.calls[index]
            moved = sum(ref.nbytes for ref in call.inputs + call.results) / self.machine.bandwidth
            seconds = (
                self._arithmetic[index] + moved + self._allocating(self.scratch[index]) + self.machine.call_seconds
            )
            return Price(seconds, seconds)
        return min((self._of_cut(cut, local, level) for cut in cuts), key=lambda price: price.score)

    def _allocating(self, nbytes: float) -> float:
        """Small blocks are recycled by the allocator, and large ones are faulted in anew."""
        large = nbytes > 6 * self.machine.tile_bytes
        return nbytes / min(self.machine.fresh_bandwidth if large else math.inf, self.machine.cache_bandwidth)

    def _sliced(self, index: int, axis: Axis) -> list[tuple[Storage, int, int]]:
        """Each operand's storage and bytes, and the length of the runs that slicing cuts up (0 if it is whole)."""
        if (index, id(axis)) not in self._operands:
            self._operands[index, id(axis)] = [
                (ref.storage, ref.nbytes, 0 if dim is None else ref.shape[dim] * ref.strides[dim] * ref.dtype.itemsize)
                for ref, dim in operands(self.uses.calls[index], axis)
            ]
        return self._operands[index, id(axis)]

    def _of_cut(self, cut: Cut, local: Collection[Storage], level: Level) -> Price:
        machine = self.machine
        seen: set[Storage] = set()
        streams: list[tuple[int, int]] = []
        arithmetic, again, whole, largest = 0.0, 0, 0, 0
        for index, axis in cut.axes.items():
            arithmetic += self._arithmetic[index]
            for storage, nbytes, run in self._sliced(index, axis):
                if not run:
                    whole += nbytes * self.uses.calls[index].kernel.passes_per_tile
                    continue
                if storage in local or storage in seen:
                    again += nbytes
                else:
                    streams.append((nbytes, run))
                if storage in local or storage in seen or storage in self.swapped or self.scratch[index]:
                    largest = max(largest, nbytes)
                seen.add(storage)

        def at(chunk: int) -> Price:
            tiles, share = -(-cut.units // chunk), chunk / cut.units
            cached = largest * share <= 2 * machine.tile_bytes
            streamed = sum(n * (min(max(_SHORT_RUN / (run * share), 1), 8) if tiles > 1 else 1) for n, run in streams)
            seconds = arithmetic + (streamed + tiles * whole) / machine.bandwidth
            seconds += again / (machine.cache_bandwidth if cached else machine.bandwidth)
            seconds += tiles * (len(cut.axes) * machine.call_seconds)
            seconds += tiles * sum(self._allocating(self.scratch[i] * share) for i in cut.axes if self.scratch[i])
            return Price(seconds, seconds + max(largest * share - level.largest_tile, 0) * _OVERSIZE, cut, chunk)

        chunks = [max(1, min(cut.units, cut.units * level.tile // max(largest, 1)))]
        while chunks[-1] < cut.units and largest * 2 * chunks[-1] / cut.units <= level.largest_tile:
            chunks.append(min(2 * chunks[-1], cut.units))
        # Elements that are adjacent in memory are worked on a vector at a time.
        innermost = any(0 < run <= 4 * cut.units for i, axis in cut.axes.items() for *_, run in self._sliced(i, axis))
        prices = [at(_evened(chunk, cut.units, 8 if innermost else 64)) for chunk in chunks]
        least = min(price.score for price in prices)
        return next(price for price in prices if price.score <= _TIE * least)


def _evened(chunk: int, units: int, long: int) -> int:
    """The same number of tiles, as equal as can be, and a multiple of the vector width where they are `long`."""
    even = -(-units // -(-units // chunk))
    return min(-(-even // 16) * 16, units) if even > long else even
