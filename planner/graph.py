"""A graph of ops over named tensors, as the caller declares it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import networkx as nx

from planner.errors import GraphError
from planner.records import GRAD, Op, Tensor, itemsize

_UNSTATED = Tensor("", ())


@dataclass
class Graph:
    """Tensors and ops, which may be declared in any order relative to each other.

    >>> graph = Graph(outputs=["y"])
    >>> x = graph.request("x", (4, 8), role="input")
    >>> graph.add(Op("relu", reads=(x,), writes=(graph.request("y", (4, 8)),)))
    """

    #: Tensors that the caller reads after the last step.
    outputs: list[str] = field(default_factory=list)
    #: With a loss, `name:grad` is kept only if `name` lies between it and a tensor that requires a gradient.
    loss: str | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    ops: dict[str, Op] = field(default_factory=dict)

    def request(self, name: str, shape: Sequence[int], dtype: str = "float32", **fields: Any) -> str:
        """Ask for a tensor; `fields` are those of `Tensor`. All requests for one name give one tensor."""
        itemsize(dtype)
        if any(size < 0 for size in shape):
            raise GraphError(f"Tensor {name!r} has shape {tuple(shape)}, but sizes cannot be negative.")
        if name.endswith(GRAD):
            fields.setdefault("role", "gradient")
        known = self.tensors.get(name)
        if known is None:
            self.tensors[name] = Tensor(name, tuple(shape), dtype, **fields)
            return name
        if (known.shape, known.dtype) != (tuple(shape), dtype):
            raise GraphError(
                f"Tensor {name!r} is requested as {known.dtype} {known.shape} and as {dtype} {tuple(shape)}. "
                "Requests for one name must agree; rename one of them."
            )
        stated = {key: value for key, value in fields.items() if value != getattr(_UNSTATED, key)}
        for key, value in stated.items():
            if key != "node" and getattr(known, key) not in (value, getattr(_UNSTATED, key)):
                raise GraphError(f"Tensor {name!r} is requested with {key}={getattr(known, key)!r} and {value!r}.")
        stated["node"] = known.node or fields.get("node", "")
        self.tensors[name] = replace(known, **stated)
        return name

    def view(self, name: str, base: str, shape: Sequence[int], dtype: str = "float32", **fields: Any) -> str:
        """Give a name to part of `base`. Using the view keeps the base alive."""
        return self.request(name, shape, dtype, base=base, **fields)

    def add(self, op: Op) -> None:
        """Append an op. If several write one tensor, the first creates it and the others mutate it."""
        if op.name in self.ops:
            raise GraphError(f"Two ops are named {op.name!r}; op names must be unique.")
        self.ops[op.name] = op

    def root(self, name: str) -> str:
        """The tensor that owns the memory of `name`."""
        chain = [name]
        while True:
            if chain[-1] not in self.tensors:
                raise GraphError(f"Tensor {chain[-1]!r} is used but never requested.")
            base = self.tensors[chain[-1]].base
            if base is None:
                return chain[-1]
            if base in chain:
                raise GraphError(f"Views form a cycle: {' -> '.join([*chain, base])}.")
            chain.append(base)


def dependencies(ops: Iterable[Op]) -> nx.DiGraph:
    """Which ops, by name, must precede which for every read to see the version that it sees in the order given."""
    ops = list(ops)
    graph: nx.DiGraph = nx.DiGraph()
    graph.add_nodes_from(op.name for op in ops)
    writer = {name: op.name for op in ops for name in op.writes}
    readers: defaultdict[str, list[str]] = defaultdict(list)
    last_draw: list[str] = []
    for op in ops:
        before = [writer[name] for name in (*op.reads, *op.mutates) if name in writer]
        before += (name for name in op.after if name in graph)
        for name in op.reads:
            readers[name].append(op.name)
        for name in op.mutates:
            before += readers.pop(name, ())
            writer[name] = op.name
        if op.random:
            before += last_draw
            last_draw = [op.name]
        graph.add_edges_from((name, op.name) for name in before if name != op.name)
    return graph
