"""The graph of nodes that a report draws, from a program as it was traced.

A program has no view ops, so nodes that only make views (flatten, split) are found by the names of their outputs.
"""

from collections import defaultdict
from typing import NamedTuple

from nntorch.program import Call, Program, Ref, Storage
from nntorch.runtime.describe import _node as node_of
from nntorch.trace.scopes import ROOT
from planner.outline import Flow, Node, Outliner, is_output


class _Named(NamedTuple):
    """What a module returned. `order` counts up as modules return."""

    order: int
    name: str
    node: str
    ref: Ref


def outline(program: Program) -> tuple[Node, ...]:
    walk = _Walk(program)
    for call in walk.calls:
        walk.visit(call)
    walk.finish(program)
    return walk.outliner.nodes()


class _Walk:
    def __init__(self, program: Program) -> None:
        self.outliner = Outliner()
        self.calls = [call for call in program.calls if call.origin.phase == "forward"]
        self._names = {ref.storage: name for name, ref in reversed(list(program.names.items())) if not is_output(name)}
        self._outputs: defaultdict[Storage, list[_Named]] = defaultdict(list)
        self._last_return: dict[str, int] = {}
        for order, (name, ref) in enumerate(program.names.items()):
            if is_output(name):
                self._outputs[ref.storage].append(_Named(order, name, node_of(name), ref))
                self._last_return[node_of(name)] = order
        computing = {call.origin.node for call in self.calls}
        # A container returns what its children made, so it is not a node of its own.
        containers = {node.rpartition(".")[0] for node in self._last_return}
        self._viewing = self._last_return.keys() - computing - containers - {ROOT}
        self._written: dict[Storage, Flow] = {}
        self._views: dict[_Named, Flow] = {}
        self._view_runs: dict[str, int] = {}
        self._read: defaultdict[Storage, set[Ref]] = defaultdict(set)

    def visit(self, call: Call) -> None:
        node = call.origin.node
        before = self._last_return.get(node, float("inf"))
        sources = [flow for ref in call.inputs if (flow := self._source(ref, before))]
        weights = [self._names[s] for ref in call.inputs if (s := ref.storage).role == "weight" and s in self._names]
        run = self.outliner.add(node, sources, call.kernel.name.removeprefix("aten.").partition(".")[0], weights)
        for ref in call.inputs:
            self._read[ref.storage].add(ref)
        for ref in (*call.results, *call.mutated):
            if ref.storage.role != "buffer":
                named = next((out for out in self._outputs[ref.storage] if out.node == node), None)
                self._written[ref.storage] = Flow(run, *((named.name, named.ref.shape) if named else (node, ref.shape)))

    def finish(self, program: Program) -> None:
        """Mark what goes to the caller, and what goes nowhere."""
        for ref in program.outputs:
            self._read[ref.storage].add(ref)
            if ref.storage in self._written:
                self.outliner.end(self._written[ref.storage], dangled=False)
        for storage, outputs in list(self._outputs.items()):
            # A container passes the same tensor on under its own name; the first name is its maker's.
            for out in {out.ref: out for out in reversed(outputs)}.values():
                unread = not any(_within(ref, out.ref) or _within(out.ref, ref) for ref in self._read[storage])
                if unread and (flow := self._view(out) if out.node in self._viewing else self._written.get(storage)):
                    self.outliner.end(Flow(flow.run, out.name, out.ref.shape), dangled=True)

    def _source(self, ref: Ref, before: float) -> Flow | None:
        """Where a tensor comes from: the latest view that holds it, or else the last call that wrote its storage."""
        storage = ref.storage
        if storage.role == "input" and storage not in self._written:
            name = self._names.get(storage, "input")
            self._written[storage] = Flow(self.outliner.add(name), name, ref.shape)
        if storage not in self._written:
            return None
        views = [
            o for o in self._outputs[storage] if o.node in self._viewing and o.order < before and _within(ref, o.ref)
        ]
        flow = self._view(views[-1]) if views else None
        return flow if flow and flow.run >= self._written[storage].run else self._written[storage]

    def _view(self, out: _Named) -> Flow | None:
        if out not in self._views and (source := self._source(out.ref, out.order)):
            # The outputs of one call share a run, though they are first read at different times.
            call = out.name.rpartition(":")[0]
            if call not in self._view_runs:
                self._view_runs[call] = self.outliner.add(out.node, [source])
            self._views[out] = Flow(self._view_runs[call], out.name, out.ref.shape)
        return self._views.get(out)


def _within(inner: Ref, outer: Ref) -> bool:
    def last(ref: Ref) -> int:
        return ref.offset + sum((size - 1) * stride for size, stride in zip(ref.shape, ref.strides, strict=True))

    return outer.offset <= inner.offset and last(inner) <= last(outer)
