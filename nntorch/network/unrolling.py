"""Unrolling: copies of nodes, one for each time step, that share the first copy's weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest

from nntorch.errors import GraphError
from nntorch.layers.properties import MAX_NODES, hints
from nntorch.network.spec import Connection, NetworkSpec, NodeSpec

#: The most connections after unrolling. One-to-all makes as many as the product of two lengths.
MAX_CONNECTIONS = 2_000_000


def renamed_sources(node: NodeSpec, rename: Callable[[str], str]) -> NodeSpec:
    """`node` with the nodes that it shares weights from renamed."""
    ties = []
    for tie in node.shared_weights:
        own, _, other = tie.partition("=")
        source, _, weight = other.partition(":")
        ties.append(f"{own}={rename(source)}:{weight}")
    return replace(node, shared_from=node.shared_from and rename(node.shared_from), shared_weights=tuple(ties))


def copy_for_step(
    node: NodeSpec, step: int, sources: Sequence[Connection], name_at: Callable[[str, int], str]
) -> NodeSpec:
    """Copy number `step` of `node`, reading `sources`. `name_at(name, step)` names any node's copy."""
    layer = node.layer
    if "timestep" in hints(type(layer)):
        layer = replace(layer, timestep=layer.timestep + step)  # type: ignore[call-arg, attr-defined]
    if step == 0:
        shared = renamed_sources(node, lambda name: name_at(name, 0))
    else:
        shared = replace(node, shared_from=name_at(node.id, 0), shared_weights=())
    # A cell that is given no state continues from its previous copy.
    if step > 0 and len(sources) == 1:
        previous = name_at(node.id, step - 1)
        sources = [*sources, *(Connection(previous, slot, raw=True) for slot in range(layer.states))]
    return replace(
        shared,
        layer=layer,
        name=name_at(node.id, step),
        input_layers=tuple(sources),
        unroll_len=None,
        unroll_conn_type=(),
        shift=(),
    )


def _links(node: NodeSpec) -> list[tuple[Connection, str, int]]:
    for key in ("unroll_conn_type", "shift"):
        if len(getattr(node, key)) > len(node.input_layers):
            raise GraphError(f"Node {node} has more entries in {key} than its {len(node.input_layers)} input(s).")
    links = []
    for source, kind, shift in zip_longest(node.input_layers, node.unroll_conn_type, node.shift):
        if shift and kind not in (None, "one_to_one"):
            raise GraphError(f"Node {node} shifts its {kind} input {source}; only one_to_one inputs can be shifted.")
        links.append((source, kind or "one_to_one", shift or 0))
    return links


def _steps_read(kind: str, shift: int, step: int, available: int) -> range:
    """Which of a source's `available` copies are read at `step`."""
    if kind == "one_to_all":
        return range(available)
    if kind == "first_to_last":
        return range(available - 1, available) if step == 0 else range(0)
    return range(step - shift, step - shift + 1) if step >= shift else range(0)


def _name_at(name: str, step: int) -> str:
    return f"{step}#{name}"


def unroll(nodes: list[NodeSpec], network: NetworkSpec) -> list[NodeSpec]:
    """SINGA's unrolling. If any node has several copies, copy t of every node is named `t#name`."""
    lengths = {node.id: node.unroll_len or network.unroll_len for node in nodes}
    links = {node.id: _links(node) for node in nodes}
    if max(lengths.values()) == 1 and not any(any(node.shift) for node in nodes):
        return nodes
    connections = sum(
        lengths[name] * (lengths[source.node] if kind == "one_to_all" else 1)
        for name, own in links.items()
        for source, kind, _ in own
    )
    if sum(lengths.values()) > MAX_NODES or connections > MAX_CONNECTIONS:
        raise GraphError(
            f"Unrolling would make {sum(lengths.values()):,} nodes and {connections:,} connections; the limits are "
            f"{MAX_NODES:,} and {MAX_CONNECTIONS:,}. Lower unroll_len, or use a layer such as lstm for the sequence."
        )
    copies = []
    for node in nodes:
        for source, kind, shift in links[node.id]:
            if kind == "one_to_one" and lengths[node.id] - shift > lengths[source.node]:
                raise GraphError(
                    f"Node {node} has {lengths[node.id]} copies and reads {source.node!r} one to one, but that has "
                    f"{lengths[source.node]}. Give both the same unroll_len, or use unroll_conn_type='one_to_all'."
                )
        for step in range(lengths[node.id]):
            sources = [
                source._replace(node=_name_at(source.node, read))
                for source, kind, shift in links[node.id]
                for read in _steps_read(kind, shift, step, lengths[source.node])
            ]
            copies.append(copy_for_step(node, step, sources, _name_at))
    return copies
