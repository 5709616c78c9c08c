"""The model as its author sees it: the nodes of the forward pass, and what flows between them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from planner.graph import Graph
from planner.records import GRAD, Tensor

_NAMED_OUTPUT = re.compile(r":output\d+$")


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


@dataclass
class _Run:
    name: str
    kernels: list[str] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)
    readers: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))


def outline(graph: Graph) -> tuple[Node, ...]:
    """The nodes in order of declaration. Edges only go forward, so any range of them can be drawn as one box."""
    runs: list[_Run] = []
    #: Tensor name to the run that made it, and the tensor that left that run.
    origin: dict[str, tuple[int, str]] = {}
    #: The run that last changed each buffer in place, which is where later readers get their values from.
    changed: dict[str, tuple[int, str]] = {}
    latest: dict[str, int] = {}

    def enter(node: str, sources: Iterable[tuple[int, str] | None]) -> int:
        found = [source for source in sources if source]
        if not runs or runs[-1].name != node:
            runs.append(_Run(node))
        latest[node] = here = len(runs) - 1
        for run, name in found:
            if run != here:
                runs[run].readers[name].append(here)
        return here

    def trace(name: str, reader: str) -> tuple[int, str] | None:
        tensor = graph.tensors[name]
        if name not in origin:
            if tensor.base is not None:
                follow_view(tensor, reader)
            elif tensor.role == "input":
                origin[name] = enter(tensor.node or name, ()), name
        return max(filter(None, (origin.get(name), changed.get(graph.root(name)))), key=lambda s: s[0], default=None)

    def follow_view(view: Tensor, reader: str) -> None:
        assert view.base is not None
        if source := trace(view.base, view.node or reader):
            if view.node in ("", reader):
                origin[view.name] = source
            elif view.node == runs[source[0]].name:
                origin[view.name] = source[0], view.name
            else:
                # Views run no op, so a node made of nothing else first shows when its output is read.
                known = latest.get(view.node, -1)
                fed = known in runs[source[0]].readers.get(source[1], ())
                origin[view.name] = known if fed else enter(view.node, [source]), view.name

    for op in graph.ops.values():
        if op.phase != "forward" or any(name.endswith(GRAD) for name in (*op.reads, *op.writes)):
            continue
        node = op.node or op.name
        run = enter(node, [trace(name, node) for name in (*op.reads, *op.mutates)])
        runs[run].kernels += [op.kernel] if op.kernel else []
        runs[run].weights += (root for root in map(graph.root, op.reads) if graph.tensors[root].role == "weight")
        origin.update({name: (run, name) for name in op.writes})
        for name in (*op.writes, *op.mutates):
            if graph.tensors[graph.root(name)].role == "activation":
                changed[graph.root(name)] = run, name

    results = {*graph.outputs, *([graph.loss] if graph.loss else [])}
    used = results | {name for op in graph.ops.values() for name in (*op.reads, *op.mutates)}
    used |= {tensor.base for tensor in graph.tensors.values() if tensor.base}
    dangled = {name for name in graph.tensors if _NAMED_OUTPUT.search(name) and name not in used}
    for name in graph.tensors:
        if (name in dangled or name in results) and (source := trace(name, "")):
            runs[source[0]].readers.setdefault(name, [])
    return tuple(
        Node(
            run.name,
            _distinct(run.kernels),
            _distinct(run.weights),
            tuple(
                Output(name, graph.tensors[name].shape, tuple(dict.fromkeys(readers)), name in dangled)
                for name, readers in run.readers.items()
            ),
        )
        for run in runs
    )


def _distinct(names: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))
