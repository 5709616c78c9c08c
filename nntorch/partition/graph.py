"""The graph of all partitions, with SINGA's names: `node@rank`, and a pair of bridges on each edge between ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

import networkx as nx

from nntorch.partition.connectors import Bridge, Concate, Connector, Layout, Route
from nntorch.partition.team import begins_pass
from nntorch.program import Call
from planner.outline import Node, Output

#: By id, which is how a traced call names the layout that it ran in.
LAYOUTS: "WeakValueDictionary[int, Layout]" = WeakValueDictionary()
_BRIDGES = ("bridge_src", "bridge_dst")


def partition_graph(layout: Layout, batch: int) -> "nx.DiGraph[str]":
    """In an order that runs. A node has its `partition`, `type` and output `shapes`; an edge has a `shape`."""
    graph: nx.DiGraph[str] = nx.DiGraph()
    ranks = range(layout.count)
    for name in layout.order:
        node, outputs = layout.nodes[name], layout.signatures[name].outputs
        if isinstance(node.layer, Bridge):
            continue
        if isinstance(node.layer, Concate):
            route = Route.of(batch, outputs[0].shape[1:], node.layer.source, node.layer.target, layout.count)
            _add_bridges(graph, layout.nodes[node.input_layers[0].node].input_layers[0].node, name, route)
        for rank in ranks:
            own = f"{name}@{rank}"
            graph.add_node(own, partition=rank, type=node.layer.type_name, shapes=_shapes(layout, name, batch, rank))
            for source in () if isinstance(node.layer, Concate) else node.input_layers:
                _add_edge(graph, f"{source.node}@{rank}", source.slot, own)
    return graph


def _shapes(layout: Layout, name: str, batch: int, rank: int) -> list[tuple[int, ...]]:
    layer, outputs = layout.nodes[name].layer, layout.signatures[name].outputs
    if isinstance(layer, Connector) and not isinstance(layer, Concate) and layer.source is not None:
        route = Route.of(batch, outputs[0].shape[1:], layer.source, layer.target, layout.count)
        return [route.piece(rank, receiver) for receiver in range(layout.count)]
    axis = layout.divisions[name].axis if layout.divisions else None
    return [Route.of(batch, y.shape[1:], axis, None, layout.count).piece(rank, rank) for y in outputs]


def _add_edge(graph: "nx.DiGraph[str]", source: str, slot: int, target: str) -> None:
    slots = graph.edges[source, target]["slots"] if graph.has_edge(source, target) else ()
    graph.add_edge(source, target, slots=(*slots, slot), shape=graph.nodes[source]["shapes"][slot])


def _add_bridges(graph: "nx.DiGraph[str]", packer: str, concate: str, route: Route) -> None:
    ends = []
    for receiver in range(route.count):
        for sender in range(route.count):
            source, slot, target = f"{packer}@{sender}", receiver, f"{concate}@{receiver}"
            for kind, rank in zip(_BRIDGES, (sender, receiver), strict=True) if sender != receiver else ():
                bridge = f"{kind}({packer}@{sender}->{target})"
                graph.add_node(bridge, partition=rank, type=kind, shapes=[route.piece(sender, receiver)])
                _add_edge(graph, source, slot, bridge)
                source, slot = bridge, 0
            ends.append((source, slot, target))
    for end in ends:
        _add_edge(graph, *end)


def with_all_partitions(nodes: tuple[Node, ...], inputs: int, calls: Sequence[Call], root: str) -> tuple[Node, ...]:
    """One rank's traced outline, with the graph of all partitions in the place of each partitioned network.

    The first `inputs` nodes stand for the batch, and `root` is the name of the model's own forward.
    """
    done = inputs
    for call in filter(begins_pass, calls):
        layout, path = LAYOUTS[call["layout"]], call.origin.node
        prefix = "" if path == root else f"{path}."
        # A module's key is its node's name without dots, and with underscores where that would hide an attribute.
        keys = {prefix + name.replace(".", "_").rstrip("_"): name for name in layout.nodes}
        inner = [keys.get(".".join(node.name.split(".")[: prefix.count(".") + 1]).rstrip("_")) for node in nodes]
        inside = [k >= done and bool(inner[k] or node.name == path) for k, node in enumerate(nodes)]
        if any(inside):
            first, graph = inside.index(True), partition_graph(layout, call["batch"][0].shape[0])
            nodes = _spliced(nodes, first, [*inside, False].index(False, first), inner, graph, layout.count, prefix)
            done = first + len(graph)
    return nodes


def _spliced(
    nodes: Sequence[Node],
    first: int,
    end: int,
    inner: Sequence[str | None],
    graph: "nx.DiGraph[str]",
    count: int,
    prefix: str,
) -> tuple[Node, ...]:
    """`graph` in the place of the nodes [first, end). `inner` is the network's own name for each node."""
    place = {name: first + offset for offset, name in enumerate(graph)}

    def moved(readers: Sequence[int]) -> tuple[int, ...]:
        found: list[int] = []
        for reader in readers:
            if first <= reader < end:
                copies = (f"{inner[reader]}@{rank}" for rank in range(count))
                found += (place[name] for name in copies if name in place)
            else:
                found.append(reader if reader < first else reader - end + first + len(graph))
        return tuple(dict.fromkeys(found))

    traced: dict[str | None, list[Node]] = {}
    for index in range(first, end):
        traced.setdefault(inner[index], []).append(nodes[index])
    after = moved([k for node in nodes[first:end] for out in node.outputs for k in out.readers if k >= end])
    drawn = [_drawn(graph, name, prefix, place, after, traced.get(name.rpartition("@")[0], ())) for name in graph]
    outer = [replace(n, outputs=tuple(replace(y, readers=moved(y.readers)) for y in n.outputs)) for n in nodes]
    return (*outer[:first], *drawn, *outer[end:])


def _drawn(
    graph: "nx.DiGraph[str]",
    name: str,
    prefix: str,
    place: Mapping[str, int],
    after: tuple[int, ...],
    traced: Sequence[Node],
) -> Node:
    facts, edges = graph.nodes[name], graph.succ[name]
    outputs = []
    for slot, shape in enumerate(facts["shapes"]):
        readers = tuple(place[target] for target, edge in edges.items() if slot in edge["slots"])
        outputs.append(
            Output(f"{prefix}{name}:output{slot}", shape, readers if edges else after, bool(edges and not readers))
        )
    kernels = tuple(dict.fromkeys(kernel for node in traced for kernel in node.kernels))
    weights = tuple(dict.fromkeys(f"{weight}@{facts['partition']}" for node in traced for weight in node.weights))
    return Node(prefix + name, kernels, weights, tuple(outputs), facts["partition"])
