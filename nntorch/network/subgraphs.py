"""Reusable pieces of a network: a list of nodes under a scope, and nntrainer's recurrent unrolling."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from nntorch.errors import GraphError
from nntorch.layers.properties import MAX_NODES, suggest
from nntorch.network.node import LayerNode
from nntorch.network.realizers import name_nodes
from nntorch.network.spec import Connection, NetworkSpec, NodeSpec, connection
from nntorch.network.unrolling import copy_for_step, renamed_sources


def _connected(nodes: Iterable[LayerNode]) -> dict[str, NodeSpec]:
    """By name, with the default connections inside the list filled in."""
    specs: dict[str, NodeSpec] = {}
    for spec in name_nodes([node.spec for node in nodes], NetworkSpec()):
        if spec.id in specs:
            raise GraphError(f"Nodes {specs[spec.id]} and {spec} have the same name; each needs its own.")
        if specs and spec.reads_previous:
            spec = replace(spec, input_layers=(Connection(next(reversed(specs))),))
        specs[spec.id] = spec
    return specs


def scoped(nodes: Iterable[LayerNode], scope: str, inputs: Mapping[str, str] | None = None) -> list[LayerNode]:
    """Copies of `nodes` named `scope/name`. References among them follow; `inputs` renames those to the outside."""
    specs = name_nodes([node.spec for node in nodes], NetworkSpec())
    inside, outside = {spec.id for spec in specs}, {old: connection(new) for old, new in (inputs or {}).items()}

    def rename(name: str) -> str:
        return f"{scope}/{name}" if name in inside else name

    def reconnect(source: Connection) -> Connection:
        return outside.get(str(source)) or source._replace(node=rename(source.node))

    return [
        LayerNode(renamed_sources(spec, rename)).clone(
            name=rename(spec.id), input_layers=[reconnect(source) for source in spec.input_layers]
        )
        for spec in specs
    ]


def recurrent(
    nodes: Iterable[LayerNode],
    scope: str,
    *,
    unroll_for: int = 1,
    input_layers: Sequence[str] = (),
    start_layers: Sequence[str] = (),
    end_layers: Sequence[str] = (),
    recurrent_input: Sequence[str] = (),
    recurrent_output: Sequence[str] = (),
    as_sequence: Sequence[str] = (),
    input_is_sequence: Sequence[str] = (),
    sequence_axis: int = 1,
    dynamic_time_seq: bool = False,
) -> list[LayerNode]:
    """`unroll_for` copies of `nodes`, named `scope/name/step`, that share the weights of step 0.

    Each input slot `name(k)` in `start_layers` reads the outside node at the same place in `input_layers`; one in
    `input_is_sequence` is read as `name/step`. After step 0, each slot in `recurrent_input` reads the previous step's
    output at the same place in `recurrent_output`. Each of `end_layers` (by default the last node) is offered as
    `scope/name`, or `scope/name/outputK` for output K: the last step's value or, if it is in `as_sequence`, every
    step's, joined on `sequence_axis`. `dynamic_time_seq` is accepted and unused, as in nntrainer.
    """
    specs = _connected(nodes)
    if not specs or not 1 <= unroll_for <= MAX_NODES // len(specs):
        raise GraphError(f"Scope {scope!r} would have {unroll_for * len(specs):,} nodes; it needs 1 to {MAX_NODES:,}.")

    def inner(key: str, names: Sequence[str]) -> list[Connection]:
        found = [connection(name) for name in names]
        for one in found:
            if one.node not in specs:
                raise GraphError(f"{key} of scope {scope!r} names {one.node!r}. {suggest(one.node, specs)}")
        return found

    def name_at(name: str, step: int) -> str:
        return f"{scope}/{name}/{step}" if name in specs else f"{name}/{step}" if name in input_is_sequence else name

    if len(input_layers) != len(start_layers) or len(recurrent_input) != len(recurrent_output):
        raise GraphError(
            f"Scope {scope!r} needs as many input_layers as start_layers, and as many recurrent inputs as outputs."
        )
    starts = dict(zip(inner("start_layers", start_layers), map(connection, input_layers), strict=True))
    fed = dict(zip(inner("recurrent_input", recurrent_input), inner("recurrent_output", recurrent_output), strict=True))
    copies = []
    for step in range(unroll_for):
        for name, spec in specs.items():
            slots = dict(enumerate(spec.input_layers)) | {at.slot: to for at, to in starts.items() if at.node == name}
            slots = {slot: source._replace(node=name_at(source.node, step)) for slot, source in slots.items()}
            for at, source in fed.items():
                if step > 0 and at.node == name:
                    slots[at.slot] = source._replace(node=name_at(source.node, step - 1))
            if not slots and spec.reads_previous:
                raise GraphError(f"Node {spec} of scope {scope!r} reads nothing; name it in start_layers.")
            copies.append(LayerNode(copy_for_step(spec, step, [slots[slot] for slot in sorted(slots)], name_at)))

    sequences = inner("as_sequence", as_sequence)
    for end in dict.fromkeys([*inner("end_layers", end_layers or as_sequence or list(specs)[-1:]), *sequences]):
        name = f"{scope}/{end.node}" + (f"/output{end.slot}" if end.slot else "")
        steps = [end._replace(node=name_at(end.node, step)) for step in range(unroll_for)]
        if end in sequences:
            copies.append(LayerNode("concat", name=name, axis=sequence_axis, input_layers=steps))
        else:
            copies.append(LayerNode("identity", name=name, input_layers=steps[-1:]))
    return copies
