"""The graph of nodes in Graphviz's language, with modules as clusters."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from graphviz import Digraph, escape, nohtml

from planner.outline import Node
from planner.plan import Plan
from planner.report import facts, words

_MAX_DEPTH = 32


def write(plan: Plan, path: Path, title: str) -> None:
    if not plan.nodes:
        raise ValueError(f"Cannot write {str(path)!r}: this plan has no graph of nodes.")
    font = {"fontname": "Helvetica", "fontsize": "11"}
    graph = Digraph(
        graph_attr={"label": _label(title), "labelloc": "t", "style": "rounded", "color": "#94a0b2", **font},
        node_attr={"shape": "box", "style": "rounded,filled", "fillcolor": "#eaf2fc", **font},
        edge_attr=font,
    )
    shared = facts.shared_weights(plan)
    _add_nodes(graph, list(enumerate(plan.nodes)), 1, shared)
    for index, node in enumerate(plan.nodes):
        for slot, output in enumerate(node.outputs):
            for reader in output.readers:
                graph.edge(f"n{index}", f"n{reader}", _label(words.shape(output.shape)))
            if not output.readers:
                end, style = f"n{index}_{slot}", "dashed" if output.dangled else "solid"
                graph.node(end, _label(output.name, *["dangled"] * output.dangled), shape="plaintext", style="")
                graph.edge(f"n{index}", end, _label(words.shape(output.shape)), style=style)
    path.write_text(graph.source, encoding="utf-8")


def _add_nodes(graph: Digraph, nodes: Sequence[tuple[int, Node]], depth: int, shared: dict[str, list[str]]) -> None:
    for module, group in groupby(nodes, key=lambda item: item[1].name.split(".")[:depth]):
        members = list(group)
        if len(members) > 1 and depth < _MAX_DEPTH and any(node.name.count(".") >= depth for _, node in members):
            cluster = Digraph(f"cluster_{members[0][0]}_{depth}", graph_attr={"label": _label(".".join(module))})
            _add_nodes(cluster, members, depth + 1, shared)
            graph.subgraph(cluster)
            continue
        for index, node in members:
            marks = [f"shares {weight}" for weight in node.weights if weight in shared]
            fill = {"fillcolor": "#e6defa"} if marks else {}
            if node.partition is not None:
                colour = words.PARTITIONS[node.partition % len(words.PARTITIONS)]
                fill = {"color": colour, "fillcolor": f"{colour}40", "penwidth": "2"}
            graph.node(f"n{index}", _label(node.name, ", ".join(node.kernels[:3]), *marks), **fill)


def _label(*lines: str) -> str:
    # Graphviz reads backslashes, entities and <...> in a label; none of those may come from a name.
    return nohtml("\\n".join(escape(words.printable(line).replace("&", "&amp;")) for line in lines if line))
