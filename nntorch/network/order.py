"""The graph of realized nodes and their execution order, which is nntrainer's and so fixes that of its files."""

from collections import Counter
from collections.abc import Sequence

import networkx as nx

from nntorch.errors import GraphError
from nntorch.network.spec import NodeSpec


def node_graph(nodes: Sequence[NodeSpec]) -> "nx.DiGraph[str]":
    """An edge from each producer to each consumer, with consumers in the order that nntrainer visits them."""
    place = {node.id: index for index, node in enumerate(nodes)}
    uses = Counter(source[:2] for node in nodes for source in node.input_layers)
    # An output with several consumers needs no node here, since autograd sums their gradients. nntrainer lists one
    # right after the producer, and that decides when those consumers are visited.
    edges = sorted(
        ((place[source.node] + 0.5, source.slot) if uses[source[:2]] > 1 else (index, 0), index, source.node, node.id)
        for index, node in enumerate(nodes)
        for source in node.input_layers
    )
    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_nodes_from(place)
    graph.add_edges_from((producer, consumer) for _, _, producer, consumer in edges)
    return graph


def execution_order(graph: "nx.DiGraph[str]") -> list[str]:
    """The reverse post-order of a depth-first search: of parallel branches, the one declared last runs first."""
    if not nx.is_directed_acyclic_graph(graph):
        cycle = [edge[0] for edge in nx.find_cycle(graph)]
        raise GraphError(
            f"The nodes form a cycle: {' -> '.join(map(repr, [*cycle, cycle[0]]))}. "
            "Remove one connection, or unroll the nodes and shift it."
        )
    return list(nx.dfs_postorder_nodes(graph))[::-1]
