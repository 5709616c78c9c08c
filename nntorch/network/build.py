"""From declared nodes to built ones: realize, order, find shapes, share and create weights."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import psutil
import torch
from torch import Tensor

from nntorch.errors import GraphError
from nntorch.layers.external import Wrapped
from nntorch.layers.part import WHOLE
from nntorch.layers.properties import log
from nntorch.network import weights
from nntorch.network.node import LayerNode
from nntorch.network.order import execution_order, node_graph
from nntorch.network.precision import HALVES, Precision
from nntorch.network.realizers import realize
from nntorch.network.shapes import find_signatures
from nntorch.network.spec import NetworkSpec, NodeSpec
from nntorch.network.wiring import Wiring, wire
from nntorch.partition.connectors import Layout, connect
from nntorch.partition.dividing import Divider
from nntorch.partition.partition import Partition, agree_on_declarations, cut_weights
from nntorch.partition.team import Team

Nodes = Mapping[str, LayerNode]


def agreed(nodes: Iterable[LayerNode], key: str) -> Any:
    """The value of a property that holds for the whole network, or None if no node sets it."""
    setters = {getattr(node.spec, key): node for node in nodes}
    setters.pop(None, None)
    if len(setters) > 1:
        (one, first), (other, second), *_ = setters.items()
        raise GraphError(
            f"Node {first.spec} has {key}={one!r} and node {second.spec} has {key}={other!r}; a network has one."
        )
    return next(iter(setters), None)


def _engine_device(nodes: Nodes) -> torch.device | None:
    engine = agreed(nodes.values(), "engine")
    # Under torch.device("meta") nothing is allocated, so a model for a GPU can be planned without one.
    if engine is None or (engine != "qnn" and torch.get_default_device().type == "meta"):
        return None
    if engine == "qnn" or (engine == "gpu" and not torch.cuda.is_available()):
        node = next(node for node in nodes.values() if node.spec.engine)
        cause = "which is not supported" if engine == "qnn" else "but torch finds no CUDA device"
        raise GraphError(f"Node {node.spec} has engine={engine!r}, {cause}; use engine='cpu'.")
    return torch.device("cuda" if engine == "gpu" else "cpu")


def typical_tensor(nodes: Iterable[LayerNode]) -> Tensor:
    """An empty tensor with the device and the wide floating type of the nodes' weights, or torch's defaults."""
    tensors = [tensor for node in nodes for tensor in (*node.parameters(), *node.buffers())]
    wide = (tensor.dtype for tensor in tensors if tensor.is_floating_point() and tensor.dtype not in HALVES)
    return torch.empty(0, dtype=next(wide, None), device=tensors[0].device if tensors else None)


def counterparts(nodes: Nodes, others: Nodes) -> dict[str, LayerNode]:
    """For each node, the one of its name in `others`. A first unrolled copy matches the node that is not unrolled."""
    plain = {name.removeprefix("0#"): other for name, other in others.items()}
    found = {name: plain.get(name.removeprefix("0#")) for name, node in nodes.items() if node.weight_names()}
    return {name: other for name, other in found.items() if other is not None}


def find_lenders(nodes: Nodes, others: Nodes) -> dict[str, LayerNode]:
    lenders = counterparts(nodes, others)
    for name, lender in lenders.items():
        weights.require_alike(nodes[name], lender, "shares from the other network's")
        weights.require_same_parts(nodes[name], lender)
    return lenders


def _check_kept(nodes: Nodes, earlier: Nodes) -> None:
    for name, before in earlier.items():
        for key, weight in nodes[name].declared.items():
            if key in before.declared and weight.shape != before.declared[key].shape:
                raise GraphError(
                    f"Node {before.spec} would need a {key} of {weight.shape}, but has one of "
                    f"{before.declared[key].shape}. Nothing was changed; make a new Network for new weights."
                )
        weights.require_same_parts(nodes[name], before)


def _check_memory(nodes: Sequence[LayerNode]) -> None:
    """The system grants such an allocation piece by piece, and kills the process while it fills them."""
    sizes = {
        node: sum(
            math.prod(node.parts.get(name, WHOLE).shape_of(weight.shape))
            * (node.precision.storage(weight, node.spec) or torch.float32).itemsize
            for name, weight in node.declared.items()
            if name not in node.sources
        )
        for node in nodes
    }
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    if sum(sizes.values()) > memory:
        largest = max(sizes, key=sizes.__getitem__)
        raise GraphError(
            f"The weights take {sum(sizes.values()):,} bytes, the most in node {largest.spec}, "
            f"and this machine has {memory:,}. To plan without them, build under torch.device('meta')."
        )


def lay_out(declared: Sequence[NodeSpec], network: NetworkSpec, ranks: int) -> Layout:
    """The realized nodes with their order and shapes. For several ranks they are divided, and have connectors."""
    specs = {spec.id: spec for spec in realize(list(declared), network)}
    order = execution_order(node_graph(list(specs.values())))
    if ranks == 1:
        return Layout(ranks, specs, order, find_signatures(specs, order, network))
    # Only with two samples can a tensor that has the batch be told from one that was reduced over it.
    network = replace(network, batch_size=None) if network.batch_size == 1 else network
    signatures, divider = find_signatures(specs, order, network), Divider(network, ranks)
    divisions = divider.divide(specs, order, signatures)
    if divider.undivided:
        log.warning("Nodes that cannot follow partition_dim, and are whole on every rank: %s", some(divider.undivided))
    return connect(specs, order, signatures, divisions, ranks)


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")


def build(
    declared: Sequence[NodeSpec], network: NetworkSpec, lending: Nodes, replaced: Nodes, team: Team | None
) -> tuple[dict[str, LayerNode], Wiring, Partition | None]:
    """The built nodes by name. They share the weights in `lending`, or keep those of the `replaced` nodes."""
    if team:
        agree_on_declarations(team, declared, network)
    layout = lay_out(declared, network, team.count if team else 1)
    signatures = layout.signatures
    wiring = wire(layout.nodes, layout.order, signatures, network)
    nodes = {name: LayerNode(spec) for name, spec in layout.nodes.items()}
    for name, node in nodes.items():
        node.division = layout.divisions.get(name)
        node.input_shapes = tuple(tuple(x.shape[1:]) for x in signatures[name].inputs)
        node.output_shapes = tuple(tuple(y.shape[1:]) for y in signatures[name].outputs)
        node.declared = signatures[name].weights
        node.precision = Precision.of(node.spec, network)
    agreed(nodes.values(), "loss_scale" if network.loss_scale is None else "engine")
    device = _engine_device(nodes)
    weights.resolve_sharing(nodes)
    if team:
        cut_weights(nodes, team, counterparts(nodes, lending))
    lenders, earlier = find_lenders(nodes, lending), counterparts(nodes, replaced)
    _check_kept(nodes, earlier)

    like = typical_tensor((lending or replaced).values()).to(device)
    fresh = [node for name, node in nodes.items() if name not in lenders and name not in earlier]
    if like.is_cpu:
        _check_memory(fresh)
    if team:
        team.share_random_state(like.device)
    weights.create_weights(nodes.values(), like, lenders, earlier)
    for name, before in earlier.items():
        _update_training(nodes[name], before)
    weights.mark_detached(nodes.values(), lenders)
    if device is not None:
        for node in nodes.values():
            node.to(device)
    return nodes, wiring, Partition.agreed(team, layout, nodes, fresh) if team else None


def _update_training(node: LayerNode, before: LayerNode) -> None:
    """Set `requires_grad` on kept weights, but only where the properties changed it."""
    if isinstance(node.layer, Wrapped) and node.spec.trainable != before.spec.trainable:
        node.requires_grad_(node.spec.trainable)
    for name, weight in node.declared.items():
        trained = node.spec.trainable and weight.kind == "trained"
        was = name in before.declared and before.spec.trainable and before.declared[name].kind == "trained"
        if trained != was and name not in node.sources and node.stored(name).is_floating_point():
            node.stored(name).requires_grad_(trained)
