"""One rank's side of a partitioned network: while it is built, and while it is called."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from nntorch.distributed.group import agree
from nntorch.errors import GraphError
from nntorch.layers.base import takes_part
from nntorch.layers.external import Wrapped
from nntorch.layers.part import Part
from nntorch.layers.properties import changed
from nntorch.network.node import LayerNode
from nntorch.network.spec import NetworkSpec, NodeSpec
from nntorch.partition.connectors import Connector, Layout, Route, cut_axis
from nntorch.partition.dividing import layer_part, weight_part
from nntorch.partition.graph import LAYOUTS
from nntorch.partition.team import Team

Nodes = Mapping[str, LayerNode]


def agree_on_declarations(team: Team, declared: Sequence[NodeSpec], network: NetworkSpec) -> None:
    """This comes first, so that a rank whose nodes cannot be built does not leave the others waiting."""
    facts: dict[str, object] = {f"the option {key}": value for key, value in changed(network).items()}
    for position, node in enumerate(declared):
        name = f"node {position} ({node.id!r})"
        facts[name] = repr(node.layer.module) if isinstance(node.layer, Wrapped) else node.layer.type_name
        facts |= {f"{key} of {name}": value for key, value in node.properties().items()}
    agree(team.group, "the network", facts)


def _wanted(node: LayerNode, name: str, team: Team) -> Part | None:
    axis = node.division.weights.get(name) if node.division else None
    return None if axis is None else weight_part(node.declared[name], axis, team.rank, team.count)


def cut_weights(nodes: Nodes, team: Team, lenders: Nodes) -> None:
    """A weight is held in parts if all its users want the same ones. Otherwise it is whole, and each takes its own."""
    users: dict[tuple[LayerNode, str], dict[Part | None, LayerNode]] = {}
    for node in nodes.values():
        for name in node.weight_names():
            users.setdefault(node.owner(name), {}).setdefault(_wanted(node, name, team), node)
    for (holder, name), wanted in users.items():
        if (lender := lenders.get(holder.spec.id)) and lender.part_of(name) is None:
            wanted.setdefault(None, lender)
        (part, first), *others = wanted.items()
        if not others:
            holder.parts |= {name: part} if part else {}
        elif weight := holder.declared.get(name):
            storage = holder.precision.storage(weight, holder.spec)
            if weight.kind == "state" or (storage and not storage.is_floating_point):
                raise GraphError(
                    f"Nodes {first.spec} and {others[0][1].spec} share {name}, but divide it differently, which "
                    "statistics and integer weights do not allow. Give both the same partition_dim."
                )


@dataclass(frozen=True)
class Partition:
    team: Team
    layout: Layout
    #: Tells this network from another one on the same ranks.
    digest: str

    @classmethod
    def agreed(cls, team: Team, layout: Layout, nodes: Nodes, fresh: Iterable[LayerNode]) -> "Partition":
        """Compare what was built, and give the modules that `fresh` nodes wrap the values that rank 0's have."""
        facts: dict[str, object] = {}
        for name, node in nodes.items():
            facts[f"the division of {name!r}"] = node.division
            for key in node.weight_names():
                tensor, part = node.stored(key), node.part_of(key) or Part()
                shape = part.whole_shape(tensor.shape)
                facts[f"{name}:{key}"] = f"{tensor.dtype} {shape} on {tensor.device.type}"
        agree(team.group, "the network", facts)
        for node in fresh:
            team.take_first_ranks(node.layer.tensors().values() if isinstance(node.layer, Wrapped) else ())
        LAYOUTS[id(layout)] = layout
        return cls(team, layout, hashlib.sha256(repr(facts).encode()).hexdigest()[:8])


class Pass:
    """One call of a partitioned network. It takes the whole batch and gives whole results, the same on every rank."""

    def __init__(self, partition: Partition, nodes: Nodes, batch: Sequence[Tensor], asked: str) -> None:
        if not batch:
            raise GraphError("A partitioned network needs an input, which tells it the size of the batch.")
        if DistributedDataParallel._get_active_ddp_module() is not None:
            raise GraphError(
                "A partitioned network is inside a DistributedDataParallel, which copies rank 0's parts over those of "
                "the others. Build the network again and call it directly; partition_dim=0 divides the batch."
            )
        self.team, self.size = partition.team, len(batch[0])
        self._entered: dict[int, Tensor] = {}
        modes = [node.training for node in nodes.values()]
        trained = [node.stored(name).requires_grad for node in nodes.values() for name in node.weight_names()]
        device = batch[0].device.type
        facts = {
            "the network's checksum": partition.digest,
            "the result": asked,
            "training": _which(modes),
            "requires_grad": _which(trained) if torch.is_grad_enabled() else "off",
            "autocast": device != "meta"
            and torch.is_autocast_enabled(device)
            and str(torch.get_autocast_dtype(device)),
            "the weights' type": next((str(w.dtype) for node in nodes.values() for w in node.parameters()), None),
        }
        self.team.begin(batch, facts, id(partition.layout))

    def _route(self, sample: Sequence[int], source: int | None, target: int | None) -> Route:
        return Route.of(self.size, sample, source, target, self.team.count)

    def _axis(self, node: LayerNode) -> int | None:
        return cut_axis(node.division.axis if node.division else None, self.size, self.team.count)

    def inputs(self, node: LayerNode, given: Sequence[Tensor]) -> list[Tensor]:
        """This rank's parts of what the caller gave for a node."""
        assert node.division is not None
        pairs = zip(given, node.division.inputs, strict=True)
        return [self._route(x.shape[1:], None, axis).pack(self.team.enter(x), self.team) for x, axis in pairs]

    def label(self, node: LayerNode, label: Tensor) -> Tensor:
        if self._axis(node) is not None and label.shape[:1] != (self.size,):
            raise GraphError(f"Node {node.spec} got a label shaped {tuple(label.shape)} for a batch of {self.size}.")
        return self._part(node).of(self.team.enter(label))

    def _part(self, node: LayerNode) -> Part:
        axis = self._axis(node)
        return Part() if axis is None else self.team.part(axis, (self.size, *node.output_shapes[0])[axis])

    def keywords(self, node: LayerNode, treated: Mapping[str, Tensor]) -> dict[str, Any]:
        """For the node's forward. `treated` is what stands in for some of its weights already."""
        layer = node.layer
        if isinstance(layer, Connector):
            route = self._route(node.output_shapes[0], layer.source, layer.target)
            return {"method": partial(layer.forward, route, team=self.team)}
        part, weights = self._part(node), dict(treated)
        for name in node.weight_names():
            stored, wanted = node.stored(name), _wanted(node, name, self.team)
            if node.part_of(name) is None and (stored.requires_grad or wanted):
                # At its first use, so that one sum follows the backward of all its users.
                if id(stored) not in self._entered:
                    self._entered[id(stored)] = self.team.enter(treated.get(name, stored))
                weights[name] = (wanted or Part()).of(self._entered[id(stored)])
        keywords = {"treated": weights, "batch": part.size if part.of_batch else self.size}
        return keywords | ({"part": layer_part(node.spec, part)} if takes_part(type(layer)) else {})

    def outputs(self, nodes: Sequence[LayerNode], own: Sequence[Tensor]) -> list[Tensor]:
        """The whole outputs of `nodes`, from this rank's parts."""
        routes = [self._route(shape, self._axis(node), None) for node in nodes for shape in node.output_shapes]
        team, pairs = self.team, zip(routes, own, strict=True)
        return [team.leave(route.join(route.send(route.pack(y, team), team), team)) for route, y in pairs]

    def losses(self, own: Mapping[LayerNode, Tensor]) -> list[Tensor]:
        """Each node's loss over the whole batch, also recorded on the node, from the means over this rank's samples."""
        parts = map(self._part, own)
        shares = (part.size / part.total if part.of_batch else 1 / self.team.count for part in parts)
        whole = self.team.total(torch.stack([loss * share for loss, share in zip(own.values(), shares, strict=True)]))
        for node, loss in zip(own, whole.detach().unbind(), strict=True):
            node.last_loss.copy_(loss)
        return list(whole.unbind())


def _which(flags: Sequence[bool]) -> str:
    if all(flags) or not any(flags):
        return str(all(flags))
    return f"false at the positions {[position for position, flag in enumerate(flags) if not flag]}"
