"""Which tensors go where when a network runs: its inputs, labels and outputs, and each node's sources."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nntorch.errors import GraphError
from nntorch.layers import Loss
from nntorch.layers.properties import suggest
from nntorch.network.shapes import Signature, slot_read
from nntorch.network.spec import NetworkSpec, NodeSpec


class Call(NamedTuple):
    node: str
    reads: tuple[tuple[str, int], ...]
    #: The nodes whose outputs nothing reads after this call.
    frees: tuple[str, ...]


@dataclass(frozen=True)
class Wiring:
    #: In execution order.
    calls: tuple[Call, ...]
    #: A node's name for each argument of the network. A node with several input shapes is listed once for each.
    inputs: tuple[str, ...]
    labels: tuple[str, ...]
    losses: tuple[str, ...]
    outputs: tuple[str, ...]
    #: Outputs that nothing reads, of nodes that are not outputs of the network.
    dangled: tuple[str, ...]


def _in_given_order(key: str, given: Sequence[str], needed: Sequence[NodeSpec]) -> list[NodeSpec]:
    """`needed` in the order of the names in the network's property `key`."""
    if not given:
        return list(needed)
    known = {name: node for node in needed for name in (node.origin, node.id) if name}
    for name in given:
        if name not in known:
            raise GraphError(f"{key} names {name!r}, which is not one of those nodes. {suggest(name, known)}")
    ordered = [known[name] for name in given]
    # A bare weight's input is ignored anyway.
    missing = {node.id for node in needed if node.layer.arity[0]} - {node.id for node in ordered}
    if missing or len({node.id for node in ordered}) < len(ordered):
        raise GraphError(f"{key} is {list(given)}, but must name each of {[n.origin or n.id for n in needed]} once.")
    return ordered


def wire(
    nodes: Mapping[str, NodeSpec], order: Sequence[str], signatures: Mapping[str, Signature], network: NetworkSpec
) -> Wiring:
    reads = {name: tuple((at.node, slot_read(at, nodes[at.node])) for at in nodes[name].input_layers) for name in order}
    last_reader = {producer: name for name in order for producer, _ in reads[name]}
    frees: dict[str, list[str]] = {name: [] for name in order}
    for producer, reader in last_reader.items():
        frees[reader].append(producer)
    read = {source for sources in reads.values() for source in sources}

    listed = [nodes[name] for name in (order if network.four_axes else nodes)]
    fed = [node for node in listed if node.input_shape is not None and not node.input_layers]
    losses = [node for node in listed if isinstance(node.layer, Loss)]
    labelled = [node for node in losses if len(signatures[node.id].inputs) == 1]
    return Wiring(
        calls=tuple(Call(name, reads[name], tuple(frees[name])) for name in order),
        inputs=tuple(
            node.id
            for node in _in_given_order("input_layers", network.input_layers, fed)
            for _ in node.input_shape or ()
        ),
        labels=tuple(node.id for node in _in_given_order("label_layers", network.label_layers, labelled)),
        losses=tuple(node.id for node in losses),
        outputs=tuple(name for name in nodes if name not in last_reader),
        dangled=tuple(
            f"{name}({slot})"
            for name in nodes
            if name in last_reader
            for slot in range(len(signatures[name].outputs))
            if (name, slot) not in read
        ),
    )
