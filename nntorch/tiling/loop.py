"""A region as the planner and the binder see it: one unit that reads and writes whole tensors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial

from torch import Tensor

from nntorch.ops.table import Axis, Kernel, Thunks, kernel
from nntorch.program import Call, Origin, Ref, Storage, map_refs, refs_in
from nntorch.tiling.fusing import fuse
from nntorch.tiling.price import Price
from planner import Graph, Op, make_plan


def in_place_pairs(call: Call) -> Iterator[tuple[Storage, Storage]]:
    """(written, read) storages that the call could keep in the same memory."""
    names = tuple(call.kernel.overwrites(call) if call.outs and call.outs[0] else ())
    # A tensor may be given twice, and be read throughout in its other place.
    needed = {ref.storage for name, value in call.args.items() if name not in names for ref in refs_in(value)}
    for name in names:
        out, ref = call.out, call.args.get(name)
        if not isinstance(ref, Ref) or ref.storage in needed or (ref.dtype, ref.layout) != (out.dtype, out.layout):
            continue
        if ref.whole and out.whole and all(other == ref for other in call.inputs if other.storage is ref.storage):
            yield out.storage, ref.storage


@kernel()
def _combine(total: Tensor, part: Tensor, function: Callable[..., object]) -> Thunks:
    yield partial(function, total, part, out=total)


@cache
def _accumulating(plain: Kernel) -> Kernel:
    assert plain.accumulate is not None
    return replace(plain, bind=plain.accumulate)


@dataclass(frozen=True)
class Body:
    """The order of a loop's calls, and where its tiles sit in its workspace."""

    order: tuple[int, ...]
    offsets: dict[Storage, int]
    nbytes: int


class Unit:
    """One call on whole tensors, or a loop of calls over tiles."""

    def __init__(self, calls: Sequence[Call], axes: Sequence[Axis], local: frozenset[Storage], price: Price) -> None:
        self.price = price
        self.spans = price.cut.spans if price.cut else {}
        self.is_loop = len(calls) > 1 or price.tiles > 1
        self.kernels = "+".join(dict.fromkeys(call.kernel.name.removeprefix("aten.") for call in calls))
        self.label = "loop" if len(calls) > 1 else self.kernels
        #: The storages that never exist whole, those that fusing leaves in registers included.
        self.tiled = local if self.is_loop else frozenset()
        self.calls, self.axes = calls, axes = fuse(calls, axes, local)
        self._parts: dict[Ref, Ref] = {}
        written = dict.fromkeys(ref.storage for call in calls for ref in call.results)
        self.local = self.tiled.intersection(written)
        self.writes = [storage for storage in written if storage not in self.local]
        self.reads = [s for s in dict.fromkeys(r.storage for c in calls for r in c.inputs) if s not in written]
        self.mutates = [s for s in dict.fromkeys(r.storage for c in calls for r in c.mutated) if s not in written]

    @property
    def origin(self) -> Origin:
        """That of its last heavy call, which is the one that it exists for, in the segment of its last call."""
        main = next((call for call in reversed(self.calls) if call.kernel.heavy), self.calls[-1])
        forward_again = main.origin.phase == "forward" and self.calls[-1].origin.phase != "forward"
        return (self.calls[-1] if forward_again else main).origin._replace(segment=self.calls[-1].origin.segment)

    @cached_property
    def scratch(self) -> int:
        allocating = (position for position, call in enumerate(self.calls) if call.kernel.scratch(call))
        sliced = (self._slice(position, 0) if self.is_loop else self.calls[0] for position in allocating)
        return max((call.kernel.scratch(call) for call in sliced), default=0)

    def resident(self, storage: Storage) -> int:
        """The bytes of a storage that one tile touches, counted in whole pages."""
        return self._share(storage.nbytes) if self.spans.get(storage) == storage.nbytes else storage.nbytes

    def in_place(self) -> Iterator[tuple[Storage, Storage]]:
        if not self.is_loop:
            yield from in_place_pairs(self.calls[0])
            return
        calls = [self.calls[position] for position in self.body.order]
        last_read = {ref.storage: step for step, call in enumerate(calls) for ref in call.inputs}
        for step, call in enumerate(calls):
            for new in (ref.storage for ref in call.results if ref.storage in self.writes and self.spans[ref.storage]):
                for old in self.reads:
                    spent = last_read[old] < step or (last_read[old] == step and (new, old) in in_place_pairs(call))
                    if spent and (old.nbytes, self.spans[old]) == (new.nbytes, self.spans[new]):
                        yield new, old

    @cached_property
    def body(self) -> Body:
        numbers: dict[Storage, str] = {}

        def names(refs: Sequence[Ref]) -> tuple[str, ...]:
            return tuple(numbers.setdefault(ref.storage, str(len(numbers))) for ref in refs)

        ops, sizes = [], {s: self._share(s.nbytes) if self.spans[s] else s.nbytes for s in self.local}
        for position, call in enumerate(self.calls):
            parts = [self._part(ref) for ref in self._totals(position) if not call.kernel.accumulate]
            sizes |= {part.storage: part.storage.nbytes for part in parts}
            reads, writes = names(call.inputs), names([*call.results, *parts])
            pairs = tuple((numbers[a], numbers[b]) for a, b in in_place_pairs(call) if self.spans[a] == self.spans[b])
            ops.append(Op(str(position), reads, writes, names(call.mutated), pairs, effect=True))
        order, offsets, nbytes = _plan_body(tuple(ops), tuple(sizes.get(storage) for storage in numbers))
        return Body(
            order, {storage: offsets[number] for storage, number in numbers.items() if storage in sizes}, nbytes
        )

    def tile(self, index: int) -> Iterator[Call]:
        """The calls of one tile. Their refs to the storages in `body.offsets` are to tile-sized ones."""
        for position in self.body.order:
            call, totals = self._slice(position, index), self._totals(position)
            if not (index and totals):
                yield call
            elif call.kernel.accumulate:
                yield replace(call, kernel=_accumulating(call.kernel))
            else:
                yield replace(call, outs=tuple(self._part(ref) if ref in totals else ref for ref in call.outs))
                for total in totals:
                    args = {"part": self._part(total), "function": self.axes[position].combine}
                    yield Call(_combine, args, (total,), call.origin)

    def _share(self, nbytes: int) -> int:
        return nbytes // self.price.cut.units * self.price.chunk if self.price.cut else nbytes

    def _totals(self, position: int) -> list[Ref]:
        pairs = zip(self.calls[position].outs, self.axes[position].outs, strict=False)
        return [ref for ref, dim in pairs if ref is not None and dim is None and self.price.tiles > 1]

    def _part(self, total: Ref) -> Ref:
        return self._parts.setdefault(total, total.like())

    def _slice(self, position: int, index: int) -> Call:
        assert self.price.cut is not None
        call, axis, units = self.calls[position], self.axes[position], self.price.cut.units
        first = index * self.price.chunk
        count = min(self.price.chunk, units - first)
        told: dict[str | None, int] = {}

        def cut(ref: Ref, dim: int | None) -> Ref:
            if dim is None:
                return ref
            each = ref.shape[dim] // units
            told.update({axis.first: first * each, axis.length: count * each})
            if ref.storage not in self.local:
                return ref.narrow(dim, first * each, count * each)
            # Close the gaps that the other tiles would fill.
            run = ref.shape[dim] * ref.strides[dim]
            short = run // units * count
            strides = tuple(stride if stride % run else stride // run * short for stride in ref.strides)
            return ref.narrow(dim, 0, count * each)._replace(
                strides=strides, offset=ref.offset // run * short + ref.offset % run
            )

        args = {name: map_refs(value, partial(cut, dim=axis.args.get(name))) for name, value in call.args.items()}
        outs = tuple(ref and cut(ref, dim) for ref, dim in zip(call.outs, axis.outs, strict=True))
        args |= {name: value for name, value in told.items() if name} | dict.fromkeys(axis.once if index else ())
        return Call(call.kernel, args, outs, call.origin)


@lru_cache(maxsize=256)
def _plan_body(ops: tuple[Op, ...], sizes: tuple[int | None, ...]) -> tuple[tuple[int, ...], dict[str, int], int]:
    """A body is a small graph, planned and checked like any other. Repeated layers give the same one."""
    graph = Graph()
    for number, size in enumerate(sizes):
        graph.request(str(number), (size or 0,), "uint8", external=size is None)
    for op in ops:
        graph.add(op)
    plan = make_plan(graph)
    offsets = {name: tensor.placements[0].offset for name, tensor in plan.tensors.items() if tensor.placements}
    return tuple(int(step.name) for step in plan.steps), offsets, plan.arena_bytes
