"""Reduce a declared graph to the work that something needs, stated over the tensors that own memory."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import networkx as nx

from planner.errors import GraphError
from planner.graph import Graph, dependencies
from planner.records import GRAD, PERSISTENT, Op, Tensor, itemsize

ALIGNMENT = 64


@dataclass(frozen=True)
class Work:
    """Ops in an order that runs. They name no views, and each tensor has at most one creator."""

    ops: tuple[Op, ...]
    tensors: dict[str, Tensor]
    outputs: frozenset[str]
    elided: tuple[str, ...] = ()

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Aligned bytes of each tensor that needs a place in the arena."""
        made = {name for op in self.ops for name in op.writes}
        return {
            name: -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
            for name, tensor in self.tensors.items()
            if tensor.base is None and not tensor.external and (name in made or tensor.role in PERSISTENT)
        }

    @cached_property
    def kept(self) -> frozenset[str]:
        """Tensors whose values matter after the last step."""
        return self.outputs | {name for name, t in self.tensors.items() if t.external or t.role in PERSISTENT}


def prune(graph: Graph) -> Work:
    """Drop unneeded gradients, then every op whose results nothing uses."""
    _check_names(graph)
    elided = _unneeded_gradients(graph)
    ops = _over_roots(graph, _without(graph.ops.values(), set(elided)))
    wanted = [*graph.outputs, *([graph.loss] if graph.loss else [])]
    used = {name for op in ops for name in op.reads}
    for name, tensor in graph.tensors.items():
        # A weight's gradient that no op consumes is what the caller came for.
        if tensor.requires_grad and name + GRAD in graph.tensors and name + GRAD not in elided:
            wanted += [name + GRAD] if graph.root(name + GRAD) not in used else []
    everything = Work(tuple(ops), graph.tensors, frozenset(map(graph.root, wanted)))
    ops = _needed(_runnable(ops), everything.kept)

    named = {name for op in ops for name in (*op.reads, *op.writes, *op.mutates, *op.tiled)} | everything.kept
    tensors = {name: t for name, t in graph.tensors.items() if graph.root(name) in named and name not in elided}
    work = Work(tuple(ops), tensors, everything.outputs, elided)
    for name in named.difference(work.sizes, *(op.tiled for op in ops)):
        if not graph.tensors[graph.root(name)].external and graph.tensors[name].base is None:
            raise GraphError(f"Tensor {name!r} is needed, but no op writes it. Add one, or give it role='input'.")
    return work


def _check_names(graph: Graph) -> None:
    for op in graph.ops.values():
        unknown = [name for name in (*op.reads, *op.writes, *op.mutates, *op.in_flight) if name not in graph.tensors]
        unknown += [name for name in op.after if name not in graph.ops]
        if unknown:
            raise GraphError(f"Op {op.name!r} names {unknown[0]!r}, which is not declared.")
    for name, view in graph.tensors.items():
        if view.base is not None and 0 not in view.shape:
            graph.root(name)
            last = math.prod(view.shape) - 1
            if view.strides is not None:
                last = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
            stop, room = view.base_offset + (last + 1) * itemsize(view.dtype), graph.tensors[view.base].nbytes
            if stop > room:
                raise GraphError(f"View {name!r} reaches byte {stop} of {view.base!r}, which has only {room}.")


def _unneeded_gradients(graph: Graph) -> tuple[str, ...]:
    if graph.loss is None:
        return ()
    graph.root(graph.loss)
    flow: nx.DiGraph = nx.DiGraph()
    trainable = object()
    flow.add_nodes_from([trainable, graph.loss])
    flow.add_edges_from((trainable, name) for name, tensor in graph.tensors.items() if tensor.requires_grad)
    flow.add_edges_from((tensor.base, name) for name, tensor in graph.tensors.items() if tensor.base)
    for op in graph.ops.values():
        if not any(name.endswith(GRAD) for name in (*op.reads, *op.writes, *op.mutates)):
            flow.add_edges_from((name, op) for name in (*op.reads, *op.mutates))
            for name in (*op.writes, *op.mutates):
                flow.add_edges_from([(op, name), (op, graph.root(name))])
    needed = nx.descendants(flow, trainable) & (nx.ancestors(flow, graph.loss) | {graph.loss})
    return tuple(name for name in graph.tensors if name.endswith(GRAD) and name.removesuffix(GRAD) not in needed)


def _without(ops: Iterable[Op], elided: set[str]) -> Iterable[Op]:
    for op in ops:
        incoming = [name for name in op.reads if name.endswith(GRAD)]
        if incoming and elided.issuperset(incoming):
            continue
        if not elided.isdisjoint((*op.reads, *op.writes, *op.mutates)):
            left = {key: [n for n in getattr(op, key) if n not in elided] for key in ("reads", "writes", "mutates")}
            op = replace(op, reads=(*left["reads"],), writes=(*left["writes"],), mutates=(*left["mutates"],))
        yield op


def _over_roots(graph: Graph, ops: Iterable[Op]) -> list[Op]:
    root = {name: graph.root(name) for name in graph.tensors}
    exists = {name for name, tensor in graph.tensors.items() if tensor.role in PERSISTENT}
    result = []
    for op in ops:
        written = dict.fromkeys(root[name] for name in op.writes)
        writes = tuple(name for name in written if name not in exists)
        mutates = tuple(dict.fromkeys([*(root[name] for name in op.mutates), *(n for n in written if n in exists)]))
        reads = tuple(dict.fromkeys(root[name] for name in op.reads))
        exists.update(writes)
        # Only a tensor that fills its base can hand the base's memory over.
        in_place = tuple(
            (root[new], root[old])
            for new, old in op.in_place
            if root[new] in writes
            and root[old] in reads
            and len({graph.tensors[name].nbytes for name in (new, old, root[new], root[old])}) == 1
        )
        if (reads, writes, mutates, in_place) != (op.reads, op.writes, op.mutates, op.in_place):
            op = replace(op, reads=reads, writes=writes, mutates=mutates, in_place=in_place)
        result.append(replace(op, in_flight=tuple(root[name] for name in op.in_flight)) if op.in_flight else op)
    return result


def _runnable(ops: list[Op]) -> list[Op]:
    """The declared order, changed only where an op uses what a later one creates."""
    order = dependencies(ops)
    by_name = {op.name: op for op in ops}
    rank = {op.name: (op.segment, index) for index, op in enumerate(ops)}
    for first, second in order.edges:
        if rank[first][0] > rank[second][0]:
            raise GraphError(f"Op {second!r} needs {first!r}, which is in a later segment.")
    try:
        return [by_name[name] for name in nx.lexicographical_topological_sort(order, key=rank.__getitem__)]
    except nx.NetworkXUnfeasible:
        cycle = [first for first, _ in nx.find_cycle(order)]
        raise GraphError(f"Ops form a cycle: {' -> '.join([*cycle, cycle[0]])}.") from None


def _needed(ops: list[Op], kept: frozenset[str]) -> list[Op]:
    live = set(kept)
    needed = []
    for op in reversed(ops):
        if op.effect or op.random or not live.isdisjoint((*op.writes, *op.mutates)):
            live.update(op.reads, op.mutates)
            needed.append(op)
    return needed[::-1]
