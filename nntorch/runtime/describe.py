"""State a tiled program in the planner's terms: names, bytes, costs and dependencies."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from nntorch.ops.background import Background
from nntorch.program import Program, Ref, Storage
from nntorch.tiling import is_gate
from nntorch.tiling.loop import Unit
from planner import Graph, Op, Tensor
from planner.records import GRAD, Role

WORKSPACE = ":workspace"


@dataclass(frozen=True)
class Catalogue:
    """The planner's record of every storage and named view. All tilings of a program share it."""

    names: dict[Storage, str]
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, program: Program, swapped: Collection[Storage], held: Mapping[str, tuple[Role, int]]) -> "Catalogue":
        """`held` is what the step keeps beyond the program's own storages."""
        catalogue = cls({}, {})

        def enter(name: str, ref: Ref, node: str, role: Role) -> None:
            storage = ref.storage
            if not ref.whole or storage.opaque:
                ref = Ref(storage, (0 if storage.opaque else storage.nbytes // ref.dtype.itemsize,), (1,), 0, ref.dtype)
            # A scalar on the CPU has no place in a GPU's arena, so the binder keeps it.
            external = storage.external or storage.device != program.device
            role = storage.role if storage.external else role
            catalogue.names[storage] = name
            catalogue.tensors[name] = _record(name, ref, role, node, external=external, swapped=storage in swapped)

        for name, ref in program.names.items():
            if ref.whole and ref.storage not in catalogue.names:
                enter(name, ref, node_of(name), _role(name))
        for index, call in enumerate(program.calls):
            role: Role = "activation" if call.origin.phase == "forward" else "gradient"
            for position, ref in enumerate(call.results + call.inputs):
                if ref.storage not in catalogue.names:
                    name = f"{call.origin.node}:{call.kernel.name.removeprefix('aten.')}@{index}.{position}"
                    enter(name, ref, call.origin.node, role)
        for name, ref in [*program.names.items(), *((f"output{i}", ref) for i, ref in enumerate(program.outputs))]:
            if ref.storage not in catalogue.names and ref.storage.external:
                enter(f"{name}:storage", ref, node_of(name), ref.storage.role)
            if name not in catalogue.tensors and ref.storage in catalogue.names and name in program.names:
                where = {"base": catalogue.names[ref.storage], "base_offset": ref.offset * ref.dtype.itemsize}
                catalogue.tensors[name] = _record(name, ref, _role(name), node_of(name), **where)
        for name, (role, nbytes) in held.items():
            catalogue.tensors[name] = Tensor(name, (nbytes,), "uint8", role, external=True)
        return catalogue


def node_of(name: str) -> str:
    return name.partition(":")[0].partition("#")[0]


def _role(name: str) -> Role:
    return "gradient" if name.endswith(GRAD) else "activation"


def _record(name: str, ref: Ref, role: Role, node: str, **fields: object) -> Tensor:
    strides = None if ref.contiguous else ref.strides
    return Tensor(name, ref.shape, str(ref.dtype).removeprefix("torch."), role, strides=strides, node=node, **fields)  # type: ignore[arg-type]


def describe(
    program: Program, units: Sequence[Unit], catalogue: Catalogue, swapped: Collection[Storage]
) -> tuple[Graph, dict[str, Unit]]:
    names = catalogue.names
    outputs = {ref.storage for ref in program.outputs}
    graph = Graph(outputs=[names[ref.storage] for ref in program.outputs], tensors=dict(catalogue.tensors))
    by_name = {f"{unit.origin.node}:{unit.label}@{index}": unit for index, unit in enumerate(units)}
    gates = tuple(name for name, unit in by_name.items() if any(is_gate(call, outputs) for call in unit.calls))
    for name, unit in by_name.items():
        origin, writes = unit.origin, [names[storage] for storage in unit.writes]
        if unit.is_loop:
            writes.append(
                graph.request(name + WORKSPACE, (unit.body.nbytes,), "uint8", role="scratch", node=origin.node)
            )
        resident = sum(unit.resident(storage) for storage in unit.reads if storage in swapped)
        updates = any(call.origin.phase == "apply_gradient" for call in unit.calls)
        mutates = tuple(names[storage] for storage in unit.mutates)
        graph.add(
            Op(
                name,
                reads=tuple(names[storage] for storage in unit.reads),
                writes=tuple(writes),
                mutates=mutates,
                in_flight=mutates if isinstance(unit.calls[0].kernel, Background) else (),
                in_place=tuple((names[new], names[old]) for new, old in unit.in_place()),
                after=gates if updates else (),
                random=any(call.kernel.random(call) for call in unit.calls),
                effect=any(call.kernel.effect for call in unit.calls),
                segment=origin.segment,
                cost=unit.price.seconds,
                scratch=unit.scratch + resident,
                tiles=unit.price.tiles,
                tiled=tuple(sorted(names[storage] for storage in unit.tiled)),
                kernel=unit.kernels,
                node=origin.node,
                phase=origin.phase,
                source=origin.source,
            )
        )
    return graph, by_name
