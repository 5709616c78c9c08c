"""The graph of nodes that a report draws, from a program as it was traced.

A program has no view ops, so nodes that only make views (flatten, split) are found by the names of their outputs.
"""

import math
from collections import defaultdict, deque
from itertools import filterfalse
from typing import NamedTuple

from nntorch.partition.graph import with_all_partitions
from nntorch.partition.team import begins_pass
from nntorch.program import Call, Program, Ref, Storage
from nntorch.runtime.describe import node_of
from nntorch.trace.scopes import ROOT
from planner.outline import Flow, Node, Outliner, is_output

#: The first and last element of its storage that a tensor touches.
Extent = tuple[int, int]


class _Named(NamedTuple):
    """What a module returned. `order` counts up as modules return."""

    order: int
    name: str
    node: str
    ref: Ref


def outline(program: Program) -> tuple[Node, ...]:
    calls = [call for call in program.calls if call.origin.phase == "forward"]
    walk = _Walk(program, {call.origin.node for call in calls})
    inputs = len(walk.outliner.nodes())
    for call in filterfalse(begins_pass, calls):
        walk.visit(call)
    walk.finish(program.outputs)
    return with_all_partitions(walk.outliner.nodes(), inputs, calls, ROOT)


class _Walk:
    def __init__(self, program: Program, computing: set[str]) -> None:
        self.outliner = Outliner()
        self._names = {ref.storage: name for name, ref in reversed(list(program.names.items())) if not is_output(name)}
        self._outputs = [
            _Named(order, name, node_of(name), ref)
            for order, (name, ref) in enumerate(program.names.items())
            if is_output(name)
        ]
        self._last_return = {out.node: out.order for out in self._outputs}
        self._made = {(out.node, out.ref.storage): out for out in reversed(self._outputs)}
        # A container returns what its children made, so it is not a node of its own.
        containers = {node[:at] for node in self._last_return for at, letter in enumerate(node) if letter == "."}
        viewing = self._last_return.keys() - computing - containers - {ROOT}
        #: Views that are not in the outline yet, and those that are, since the storage was last written.
        self._pending: defaultdict[Storage, deque[_Named]] = defaultdict(deque)
        self._views: defaultdict[Storage, dict[Extent, Flow]] = defaultdict(dict)
        for out in self._outputs:
            if out.node in viewing:
                self._pending[out.ref.storage].append(out)
        self._view_runs: dict[str, int] = {}
        self._written: dict[Storage, Flow] = {}
        self._read: defaultdict[Storage, set[Extent]] = defaultdict(set)
        for name, ref in program.names.items():
            if ref.storage.role == "input" and ref.storage not in self._written:
                self._written[ref.storage] = Flow(self.outliner.add(name), name, ref.shape)

    def visit(self, call: Call) -> None:
        node, kernel = call.origin.node, call.kernel.name.removeprefix("aten.").partition(".")[0]
        written = [ref for ref in (*call.results, *call.mutated) if ref.storage.role != "buffer"]
        for ref in call.inputs:
            self._add_views(ref.storage, before=self._last_return.get(node, math.inf))
            self._read[ref.storage].add(_extent(ref))
        sources = [flow for ref in call.inputs if (flow := self._source(ref))]
        weights = [self._names[s] for ref in call.inputs if (s := ref.storage).role == "weight" and s in self._names]
        # Counting batches and reserving memory say nothing about what a node does.
        telling = written and not kernel.startswith("empty")
        run = self.outliner.add(node, sources, kernel if telling else "", weights)
        for ref in written:
            named = self._made.get((node, ref.storage))
            self._written[ref.storage] = Flow(run, *((named.name, named.ref.shape) if named else (node, ref.shape)))
            self._views.pop(ref.storage, None)

    def finish(self, results: tuple[Ref, ...]) -> None:
        """Mark what goes to the caller, and what goes nowhere."""
        for storage in list(self._pending):
            self._add_views(storage, before=math.inf)
        for ref in results:
            self._read[ref.storage].add(_extent(ref))
            if flow := self._source(ref):
                self.outliner.end(flow, dangled=False)
        # A container passes a tensor on under its own name; the first name is its maker's.
        for out in {out.ref: out for out in reversed(self._outputs)}.values():
            extent, read = _extent(out.ref), self._read[out.ref.storage]
            used = extent in read or any(_within(other, extent) or _within(extent, other) for other in read)
            if not used and (flow := self._source(out.ref)):
                self.outliner.end(Flow(flow.run, out.name, out.ref.shape), dangled=True)

    def _source(self, ref: Ref) -> Flow | None:
        """The latest view that holds this tensor, or else the last call that wrote its storage."""
        views, extent = self._views[ref.storage], _extent(ref)
        holders = (flow for other, flow in reversed(views.items()) if _within(extent, other))
        return views.get(extent) or next(holders, self._written.get(ref.storage))

    def _add_views(self, storage: Storage, before: float) -> None:
        pending = self._pending[storage]
        while pending and pending[0].order < before:
            out = pending.popleft()
            if source := self._source(out.ref):
                call = out.name.rpartition(":")[0]
                if call not in self._view_runs:
                    self._view_runs[call] = self.outliner.add(out.node, [source])
                self._views[storage][_extent(out.ref)] = Flow(self._view_runs[call], out.name, out.ref.shape)


def _extent(ref: Ref) -> Extent:
    return ref.offset, ref.offset + sum((n - 1) * stride for n, stride in zip(ref.shape, ref.strides, strict=True))


def _within(inner: Extent, outer: Extent) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]
