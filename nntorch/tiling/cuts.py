"""Ways to slice a set of calls alike.

Slicing a dimension of `size` and `stride` splits every run of `size * stride` elements of the storage in the same
proportions. That length is the span. Two refs with equal spans give each tile the same bytes, however they reshape
the storage, so a tile that one call writes is exactly what the next one reads.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from nntorch.ops.table import FULL_PRECISION, Axis
from nntorch.program import Call, Ref, Storage, refs_in


def span(ref: Ref, dim: int | None) -> int | None:
    """In bytes. None if the slices of `dim` do not fall into separate parts of each run."""
    if dim is None or not ref.strides[dim]:
        return None
    run = ref.shape[dim] * ref.strides[dim]
    others = [(size, stride) for at, (size, stride) in enumerate(zip(ref.shape, ref.strides, strict=True)) if at != dim]
    reach = ref.offset % run + sum((size - 1) * stride for size, stride in others if stride % run)
    run *= ref.dtype.itemsize
    return run if reach < ref.strides[dim] and ref.storage.nbytes % run == 0 else None


def operands(call: Call, axis: Axis) -> Iterator[tuple[Ref, int | None]]:
    """Every tensor of the call, with the dimension at which it is sliced."""
    for name, value in call.args.items():
        yield from ((ref, axis.args.get(name)) for ref in refs_in(value))
    yield from ((ref, dim) for ref, dim in zip(call.outs, axis.outs, strict=False) if ref is not None)


@dataclass(frozen=True, slots=True)
class Cut:
    #: By the position of the call in the program.
    axes: dict[int, Axis]
    #: None for a storage that is used whole, in several ways, or as the total of partial results.
    spans: dict[Storage, int | None]
    written: frozenset[Storage]
    #: Every sliced dimension is a multiple of this, so tiles are ranges of these units.
    units: int

    def join(self, other: "Cut") -> "Cut | None":
        """One loop over the calls of both, if each tile then reads only what the same tile has written."""
        units = math.gcd(self.units, other.units)
        if units < 2 or any(self.axes.get(index, axis) is not axis for index, axis in other.axes.items()):
            return None
        spans = self.spans | other.spans
        for storage in self.spans.keys() & other.spans.keys():
            if spans[storage] is None or self.spans[storage] != spans[storage]:
                if storage in self.written or storage in other.written:
                    return None
                spans[storage] = None
        return Cut(self.axes | other.axes, spans, self.written | other.written, units)


def cuts_of(call: Call, index: int) -> list[Cut]:
    if call.kernel.random(call) or not all(ref.numel and not ref.storage.opaque for ref in call.inputs + call.results):
        return []
    written = frozenset(ref.storage for ref in call.results + call.mutated)
    cuts = []
    for axis in call.kernel.axes(call):
        spans: dict[Storage, int | None] = {}
        units = 0
        for ref, dim in operands(call, axis):
            own = span(ref, dim)
            spans[ref.storage] = own if spans.get(ref.storage, own) == own else None
            units = units if dim is None else math.gcd(units, ref.shape[dim])
        partial = [ref for ref, dim in zip(call.outs, axis.outs, strict=False) if ref is not None and dim is None]
        sliced = written.difference(ref.storage for ref in partial)
        # Partial results in a narrow type would be rounded once per tile.
        if units > 1 and all(spans[s] for s in sliced) and all(ref.dtype in FULL_PRECISION for ref in partial):
            cuts.append(Cut({index: axis}, spans, written, units))
    return cuts
