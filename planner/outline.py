"""The model as its author sees it: the nodes of the forward pass, and what flows between them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from planner.graph import Graph
from planner.records import GRAD


@dataclass(frozen=True, slots=True)
class Output:
    name: str
    shape: tuple[int, ...]
    #: The nodes that read it, by their index in the outline.
    readers: tuple[int, ...] = ()
    #: Nothing reads it, so it has no gradient.
    dangled: bool = False


@dataclass(frozen=True, slots=True)
class Node:
    """One call of a node. A module that runs twice, or runs ops around its children, appears once for each run."""

    name: str
    kernels: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    outputs: tuple[Output, ...] = ()
    #: The rank that runs it, in a model that is partitioned.
    partition: int | None = None


class Flow(NamedTuple):
    """A tensor as it leaves the run of a node."""

    run: int
    name: str
    shape: tuple[int, ...]


@dataclass
class _Run:
    name: str
    kernels: list[str] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)
    readers: dict[Flow, list[int]] = field(default_factory=dict)


class Outliner:
    """Collects nodes from ops in forward order. Edges only go forward, so any range can be drawn as one box."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []
        self._dangled: set[Flow] = set()

    def add(self, node: str, sources: Iterable[Flow] = (), kernel: str = "", weights: Iterable[str] = ()) -> int:
        """Note one op, and return the number of the run that it belongs to."""
        if not self._runs or self._runs[-1].name != node:
            self._runs.append(_Run(node))
        run = len(self._runs) - 1
        self._runs[run].kernels += [kernel] if kernel else []
        self._runs[run].weights += weights
        for source in sources:
            if source.run != run:
                self._runs[source.run].readers.setdefault(source, []).append(run)
        return run

    def end(self, flow: Flow, *, dangled: bool) -> None:
        """Note an output that goes to the caller, or nowhere."""
        self._runs[flow.run].readers.setdefault(flow, [])
        if dangled:
            self._dangled.add(flow)

    def nodes(self) -> tuple[Node, ...]:
        return tuple(
            Node(
                run.name,
                tuple(dict.fromkeys(run.kernels)),
                tuple(dict.fromkeys(run.weights)),
                tuple(
                    Output(flow.name, flow.shape, tuple(dict.fromkeys(readers)), flow in self._dangled)
                    for flow, readers in run.readers.items()
                ),
            )
            for run in self._runs
        )


def outline(graph: Graph) -> tuple[Node, ...]:
    """The nodes of a graph's forward ops. A tensor named `node:outputN` that nothing uses is dangled."""
    outliner = Outliner()
    #: By the tensor that owns the memory, since a view sees whatever was last written to its base.
    latest: dict[str, Flow] = {}
    for op in graph.ops.values():
        if op.phase != "forward" or any(name.endswith(GRAD) for name in (*op.reads, *op.writes)):
            continue
        read = [graph.tensors[graph.root(name)] for name in (*op.reads, *op.mutates)]
        for tensor in read:
            if tensor.role == "input" and tensor.name not in latest:
                latest[tensor.name] = Flow(outliner.add(tensor.node or tensor.name), tensor.name, tensor.shape)
        sources = [latest[tensor.name] for tensor in read if tensor.name in latest]
        run = outliner.add(op.node or op.name, sources, op.kernel, (t.name for t in read if t.role == "weight"))
        latest.update({graph.root(n): Flow(run, n, graph.tensors[n].shape) for n in (*op.writes, *op.mutates)})

    results = {*graph.outputs, graph.loss}
    used = {name for op in graph.ops.values() for name in (*op.reads, *op.mutates)}
    used.update(tensor.base for tensor in graph.tensors.values() if tensor.base)
    for name, tensor in graph.tensors.items():
        ends = name in results or (is_output(name) and name not in used)
        if ends and (flow := latest.get(graph.root(name))):
            outliner.end(Flow(flow.run, name, tensor.shape), dangled=name not in results)
    return outliner.nodes()


def is_output(name: str) -> bool:
    return bool(re.search(r":output\d+$", name))
