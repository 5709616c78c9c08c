"""SINGA's connectors, and the realizer that inserts them by its table.

A slice or a split packs what each rank needs from this one, the bridge is one all-to-all, and a concate joins what
came. Only the bridge communicates, so autograd and the planner treat the rest like any other node.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from nntorch.layers import Layer
from nntorch.layers.part import Division, Part
from nntorch.layers.preprocess import Input
from nntorch.layers.properties import INTERNAL
from nntorch.network.shapes import Signature, slot_read
from nntorch.network.spec import Connection, NodeSpec
from nntorch.partition.team import Team


def cut_axis(axis: int | None, batch: int, count: int) -> int | None:
    """A batch with fewer samples than there are ranks stays whole. Its nodes hold whole weights anyway."""
    return None if axis == 0 and batch < count else axis


@dataclass(frozen=True)
class Route:
    """How a tensor of the whole `shape` gets from being cut at `source` to being cut at `target`."""

    shape: tuple[int, ...]
    source: int | None
    target: int | None
    count: int

    @classmethod
    def of(cls, batch: int, sample: Sequence[int], source: int | None, target: int | None, count: int) -> "Route":
        return cls((batch, *sample), cut_axis(source, batch, count), cut_axis(target, batch, count), count)

    def part(self, axis: int | None, rank: int) -> Part:
        return Part() if axis is None else Part(axis, self.shape[axis], rank, self.count)

    def piece(self, sender: int, receiver: int) -> tuple[int, ...]:
        return self.part(self.target, receiver).shape_of(self.part(self.source, sender).shape_of(self.shape))

    def pack(self, x: Tensor, team: Team) -> Tensor:
        if self.source is None:
            if self.target is not None and x.shape != self.shape:
                raise ValueError(f"A tensor of the shape {tuple(x.shape)} cannot be cut as one of {self.shape}.")
            return self.part(self.target, team.rank).of(x)
        if self.target == 0:
            return x.flatten()
        pieces = [x] * self.count if self.target is None else x.tensor_split(self.count, self.target)
        return torch.cat([piece.flatten() for piece in pieces])

    def send(self, flat: Tensor, team: Team) -> Tensor:
        if self.source is None:
            return flat
        sent = [math.prod(self.piece(team.rank, other)) for other in range(self.count)]
        return team.exchange(flat, sent, [math.prod(self.piece(other, team.rank)) for other in range(self.count)])

    def join(self, flat: Tensor, team: Team) -> Tensor:
        if self.source is None:
            return flat
        shapes = [self.piece(other, team.rank) for other in range(self.count)]
        if self.source == 0:
            return flat.view(-1, *shapes[0][1:])
        pieces = flat.split([math.prod(shape) for shape in shapes])
        return torch.cat([piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)], self.source)


@dataclass(frozen=True, kw_only=True)
class Connector(Layer):
    source: int | None = field(metadata=INTERNAL)
    target: int | None = field(metadata=INTERNAL)

    casts_inputs = False


class Slice(Connector):
    type_name = "slice"
    forward = staticmethod(Route.pack)


class Split(Connector):
    type_name = "split"
    forward = staticmethod(Route.pack)


class Bridge(Connector):
    type_name = "bridge"
    forward = staticmethod(Route.send)


class Concate(Connector):
    type_name = "concate"
    forward = staticmethod(Route.join)


class FanOut(Layer):
    """What the readers of an output with several read. Autograd sums their gradients."""

    type_name = "split"
    casts_inputs = False

    def forward(self, x: Tensor) -> Tensor:
        return x


@dataclass(frozen=True, eq=False)
class Layout:
    """The nodes that each of `count` ranks runs, connectors included. Signatures have the whole shapes."""

    count: int
    nodes: dict[str, NodeSpec] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)
    signatures: dict[str, Signature] = field(default_factory=dict)
    divisions: dict[str, Division] = field(default_factory=dict)

    def __deepcopy__(self, memo: object) -> "Layout":
        return self


class _Realizer:
    def __init__(self, nodes: Mapping[str, NodeSpec], count: int) -> None:
        self.layout = Layout(count)
        self.readers = Counter(self._plain(source, nodes) for node in nodes.values() for source in node.input_layers)
        self.made: dict[tuple[Connection, int | None], Connection] = {}

    @staticmethod
    def _plain(source: Connection, nodes: Mapping[str, NodeSpec]) -> Connection:
        return Connection(source.node, slot_read(source, nodes[source.node]))

    def add(self, node: NodeSpec, signature: Signature, division: Division) -> None:
        sources = zip(node.input_layers, division.inputs, strict=False)
        reads = [self._connect(self._fan_out(self._plain(at, self.layout.nodes)), axis) for at, axis in sources]
        self._append(replace(node, input_layers=tuple(reads)), signature, division)

    def _append(self, node: NodeSpec, signature: Signature, division: Division) -> None:
        self.layout.nodes[node.id], self.layout.signatures[node.id] = node, signature
        self.layout.divisions[node.id] = division
        self.layout.order.append(node.id)

    def _insert(self, name: str, layer: Layer, source: Connection, axis: int | None) -> Connection:
        producer, x = self.layout.nodes[source.node], self.layout.signatures[source.node].outputs[source.slot]
        node = NodeSpec(layer=layer, name=name, origin=producer.id, line=producer.line, input_layers=(source,))
        self._append(node, Signature((x,), {}, (x,)), Division(axis, (self.layout.divisions[source.node].axis,)))
        return Connection(name)

    def _fan_out(self, source: Connection) -> Connection:
        layer, name = self.layout.nodes[source.node].layer, f"split({source})"
        if self.readers[source] == 1 or isinstance(layer, Input) or layer.states:
            return source
        if name not in self.layout.nodes:
            self._insert(name, FanOut(), source, self.layout.divisions[source.node].axis)
        return Connection(name)

    def _connect(self, source: Connection, target: int | None) -> Connection:
        axis = self.layout.divisions[source.node].axis
        if axis == target:
            return source
        if (source, target) not in self.made:
            first = Split if target is None else Slice
            name = f"{first.type_name}({source})"
            # Readers may need one output cut on different axes.
            name = f"{first.type_name}({source},{target})" if name in self.layout.nodes else name
            last = self._insert(name, first(source=axis, target=target), source, target if axis is None else axis)
            if axis is not None:
                last = self._insert(f"bridge({name})", Bridge(source=axis, target=target), last, target)
                last = self._insert(f"concate({name})", Concate(source=axis, target=target), last, target)
            self.made[source, target] = last
        return self.made[source, target]


def connect(
    nodes: Mapping[str, NodeSpec],
    order: Sequence[str],
    signatures: Mapping[str, Signature],
    divisions: Mapping[str, Division],
    count: int,
) -> Layout:
    """Each connector runs just before its first reader, so the nodes keep one process's order, and so its draws."""
    realizer = _Realizer(nodes, count)
    for name in order:
        realizer.add(nodes[name], signatures[name], divisions[name])
    layout = realizer.layout
    # The order of declaration fixes that of the inputs, the outputs and the weights.
    return replace(layout, nodes={name: layout.nodes[name] for name in (*nodes, *layout.order)})
