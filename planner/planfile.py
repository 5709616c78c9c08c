"""Plans as JSON. Reading only builds plain records, and refuses any that contradict each other."""

import json
import math
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from planner.packing.problem import MAX_TOTAL_BYTES
from planner.plan import Plan
from planner.records import Tensor

FORMAT = "nntorch-plan"
VERSION = 1
MAX_FILE_BYTES = 256 * 2**20
MAX_RANK = 64

_PLAN = TypeAdapter(Plan)


def dumps(plan: Plan) -> str:
    body = _PLAN.dump_python(plan, mode="json", exclude_defaults=True)
    return json.dumps({"format": FORMAT, "version": VERSION, "plan": body}, separators=(",", ":"))


def write(plan: Plan, path: Path, title: str) -> None:
    path.write_text(dumps(plan), encoding="utf-8")


def load(path: str | PathLike[str]) -> Plan:
    try:
        return loads(_read_limited(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_limited(path: str | PathLike[str]) -> bytes:
    with Path(path).open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"The file is larger than {MAX_FILE_BYTES >> 20} MiB, which is the limit.")
    return data


def loads(text: str | bytes) -> Plan:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"This is not valid JSON: {error}.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'This is not a saved plan: it does not have "format": "{FORMAT}".')
    if (version := document.get("version")) != VERSION:
        raise ValueError(f"The plan has format version {version!r}, but this release reads version {VERSION}.")
    try:
        plan = _PLAN.validate_python(document.get("plan"))
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(
            f"The plan is damaged at {'/'.join(map(str, ('plan', *first['loc'])))}: {first['msg']}."
        ) from None
    for fault in _faults(plan):
        raise ValueError(f"The plan is damaged: {fault}.")
    return plan


def _faults(plan: Plan) -> Iterator[str]:
    sizes = [plan.arena_bytes, plan.lower_bound_bytes, plan.runtime_bytes, plan.unplanned_bytes, plan.budget or 0]
    if not all(0 <= size <= MAX_TOTAL_BYTES for size in (*sizes, *(step.scratch for step in plan.steps))):
        yield "a size is negative or above 2**60 bytes"
    if not all(0 <= seconds <= 1e9 for seconds in (plan.fastest_seconds, *(step.cost for step in plan.steps))):
        yield "a time is negative or above 1e9 seconds"
    for name, tensor in plan.tensors.items():
        yield from (f"tensor {name!r} {fault}" for fault in _tensor_faults(name, tensor, plan))
    for index, step in enumerate(plan.steps):
        for name in (*step.reads, *step.writes, *step.mutates):
            if name not in plan.tensors:
                yield f"step {index} uses {name!r}, which is not among the tensors"
    for index, written, read in plan.in_place:
        if not (0 <= index < len(plan.steps) and written in plan.tensors and read in plan.tensors):
            yield f"{written!r} overwrites {read!r} at step {index}, but one of the three does not exist"
    for index, node in enumerate(plan.nodes):
        if not all(index < reader < len(plan.nodes) for output in node.outputs for reader in output.readers):
            yield f"node {node.name!r} is read by a node that does not come after it"


def _tensor_faults(name: str, tensor: Tensor, plan: Plan) -> Iterator[str]:
    if tensor.name != name:
        yield f"is named {tensor.name!r} inside its record"
    if len(tensor.shape) > MAX_RANK or min(tensor.shape, default=0) < 0 or math.prod(tensor.shape) > MAX_TOTAL_BYTES:
        yield f"has a negative size, more than {MAX_RANK} axes or more than 2**60 elements"
    if tensor.base is not None and tensor.base not in plan.tensors:
        yield f"is a view of {tensor.base!r}, which is not among the tensors"
    nbytes = tensor.nbytes  # Refuses an unknown element type.
    for at in tensor.placements:
        if not 0 <= at.start < at.stop <= max(len(plan.steps), 1):
            yield f"lives over steps [{at.start}, {at.stop}), but there are {len(plan.steps)} steps"
        if tensor.base is None and not 0 <= at.offset <= plan.arena_bytes - nbytes:
            yield f"lies at bytes [{at.offset}, {at.offset + nbytes}), outside the arena of {plan.arena_bytes}"
