"""Realizers rewrite a list of nodes into a more explicit one. `REALIZERS` is their order."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from nntorch.errors import GraphError
from nntorch.layers import LAYERS, Loss
from nntorch.layers.activation import Activation
from nntorch.layers.properties import MAX_NODES, suggest
from nntorch.layers.shape import Flatten
from nntorch.network.spec import Connection, NetworkSpec, NodeSpec
from nntorch.network.unrolling import unroll

Nodes = list[NodeSpec]


def name_nodes(nodes: Nodes, network: NetworkSpec) -> Nodes:
    """Call a node without a name after its type: fully_connected0, fully_connected1, ..."""
    taken, counts, named = {node.name for node in nodes}, Counter[str](), []
    for node in nodes:
        name, kind = node.name, node.layer.type_name or type(node.layer).__name__.lower()
        while name is None or (node.name is None and name in taken):
            name = f"{kind}{counts[kind]}"
            counts[kind] += 1
        named.append(replace(node, name=name))
    return named


def select_phase(nodes: Nodes, network: NetworkSpec) -> Nodes:
    including = next((node for node in nodes if node.include), None)
    excluding = next((node for node in nodes if node.exclude), None)
    if including and excluding:
        raise GraphError(f"Node {including} has include and node {excluding} has exclude; use only one in a network.")
    kept = [node for node in nodes if node.in_phase(network.phase)]
    if not kept:
        raise GraphError(f"The network has no nodes in the phase {network.phase!r}.")
    absent = {node.name for node in nodes} - {node.name for node in kept}
    for node in kept:
        if needed := absent.intersection([node.shared_from, *(source.node for source in node.input_layers)]):
            raise GraphError(
                f"Node {node} needs {needed.pop()!r}, which is not in the phase {network.phase!r}. "
                "Give both the same phases, or declare another node of that name for this phase."
            )
    return kept


def connect_defaults(nodes: Nodes, network: NetworkSpec) -> Nodes:
    """A node with neither `input_layers` nor `input_shape` reads the one before it."""
    connected: Nodes = []
    for node in nodes:
        if node.reads_previous:
            if not connected or node.layer.type_name == "input":
                raise GraphError(f"Node {node} has no input; it needs input_shape or input_layers.")
            node = replace(node, input_layers=(Connection(connected[-1].id),))
        connected.append(node)
    return connected


def check_names(nodes: Nodes, network: NetworkSpec) -> Nodes:
    if len(nodes) > MAX_NODES:
        raise GraphError(f"The network has {len(nodes):,} nodes; the limit is {MAX_NODES:,}.")
    named: dict[str, NodeSpec] = {}
    for node in nodes:
        if node.id in named:
            raise GraphError(f"Nodes {named[node.id]} and {node} have the same name; each needs its own.")
        named[node.id] = node
    for node in nodes:
        for source in node.input_layers:
            if source.node not in named:
                raise GraphError(f"Node {node} reads {source.node!r}, which is no node. {suggest(source.node, named)}")
        if node.shared_from is not None and node.shared_from not in named:
            raise GraphError(
                f"Node {node} shares from {node.shared_from!r}, which is no node. {suggest(node.shared_from, named)}"
            )
    return nodes


def append_activation_and_flatten(nodes: Nodes, network: NetworkSpec) -> Nodes:
    """Each becomes a node of its own, and consumers read the last of them."""
    expanded, last = [], {}
    for node in nodes:
        added = {"activation": Activation(activation=node.activation)} if node.activation != "none" else {}
        expanded.append(replace(node, activation="none", flatten=False) if added or node.flatten else node)
        for key, layer in (added | ({"flatten": Flatten()} if node.flatten else {})).items():
            source = Connection(expanded[-1].id, raw=True)
            last[node.id] = f"{node.id}/{key}_realized"
            expanded.append(
                NodeSpec(layer=layer, name=last[node.id], origin=node.id, line=node.line, input_layers=(source,))
            )

    def redirect(sources: Iterable[Connection]) -> tuple[Connection, ...]:
        return tuple(old if old.raw else old._replace(node=last.get(old.node, old.node)) for old in sources)

    return [replace(node, input_layers=redirect(node.input_layers)) for node in expanded]


def attach_loss(nodes: Nodes, network: NetworkSpec) -> Nodes:
    """Give each output the network's `loss`. "cross" takes the place of a final softmax or sigmoid."""
    if network.loss is None:
        return nodes
    kind = network.loss
    consumed = {source.node for node in nodes for source in node.input_layers}
    attached = []
    for node in nodes:
        origin = node.origin or node.id
        if node.id in consumed or isinstance(node.layer, Loss):
            attached.append(node)
        elif kind != "cross":
            source = (Connection(node.id),)
            attached += [
                node,
                NodeSpec(
                    layer=LAYERS[kind](), name=f"{origin}/loss", origin=origin, line=node.line, input_layers=source
                ),
            ]
        elif isinstance(node.layer, Activation) and node.layer.activation in ("softmax", "sigmoid"):
            name = f"{origin}/loss" if node.origin else node.id
            attached.append(
                replace(node, layer=LAYERS[f"cross_{node.layer.activation}"](), name=name, distribute=False)
            )
        else:
            raise GraphError(f"The output {node} is not a softmax or a sigmoid, which the loss 'cross' needs.")
    return attached


def inherit(nodes: Nodes, network: NetworkSpec) -> Nodes:
    """Hand down what the network says for all of its nodes."""
    if network.clip_grad_by_norm is not None:
        nodes = [replace(node, clip_grad_by_norm=network.clip_grad_by_norm) for node in nodes]
    if network.four_axes:
        nodes = [replace(node, layer=replace(node.layer, four_axes=True)) for node in nodes]
    return nodes


REALIZERS: tuple[Callable[[Nodes, NetworkSpec], Nodes], ...] = (
    name_nodes,
    select_phase,
    connect_defaults,
    check_names,
    unroll,
    append_activation_and_flatten,
    attach_loss,
    check_names,  # Again, for the names that were generated.
    inherit,
)


def realize(nodes: Nodes, network: NetworkSpec) -> Nodes:
    for realizer in REALIZERS:
        nodes = realizer(nodes, network)
    return nodes
