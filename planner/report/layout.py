"""The geometry that the page and the picture both draw: blocks in the arena, and phases along the steps."""

from dataclasses import dataclass
from itertools import accumulate, groupby

from planner.plan import Plan
from planner.records import Tensor
from planner.report.words import LEGEND, size


@dataclass(frozen=True, slots=True)
class Block:
    """One stay of a tensor in the arena."""

    tensor: Tensor
    offset: int
    start: int
    stop: int
    #: A key of LEGEND: the tensor's role, or how it came back.
    kind: str
    #: At `start` it takes over the memory of a tensor that dies there, so it adds no bytes until the next step.
    in_place: bool


def blocks(plan: Plan) -> list[Block]:
    taking_over = {(step, written) for step, written, _ in plan.in_place}
    return [
        Block(
            tensor,
            at.offset,
            at.start,
            at.stop,
            (plan.steps[at.start].added if plan.steps else None) or tensor.role,
            (at.start, tensor.name) in taking_over,
        )
        for tensor in plan.tensors.values()
        if tensor.base is None
        for at in tensor.placements
    ]


def live_by_kind(plan: Plan, placed: list[Block]) -> dict[str, list[int]]:
    """Bytes of each kind of block alive at each step. They add up to `plan.live_bytes`."""
    kinds = {block.kind for block in placed}
    change = {kind: [0] * (len(plan.steps) + 2) for kind in LEGEND if kind in kinds}
    for block in placed:
        change[block.kind][block.start + block.in_place] += block.tensor.nbytes
        change[block.kind][block.stop] -= block.tensor.nbytes
    return {kind: list(accumulate(steps[: len(plan.steps)])) for kind, steps in change.items()}


def phases(plan: Plan) -> list[tuple[str, int, int]]:
    """Runs of steps (key of LEGEND, start, stop) in one phase."""
    runs, start = [], 0
    for phase, steps in groupby(plan.steps, key=lambda step: step.added or step.phase):
        runs.append((phase, start, start := start + len(list(steps))))
    return runs


def passes(plan: Plan) -> list[tuple[str, int, int]]:
    """The forward pass and what follows it, as (label, start, stop). Empty if there is only a forward pass."""
    turn = next((index for index, step in enumerate(plan.steps) if step.phase != "forward"), None)
    if turn is None:
        return []
    updates = any(step.phase == "apply_gradient" for step in plan.steps)
    return [("forward", 0, turn), ("backward and update" if updates else "backward", turn, len(plan.steps))]


def levels(plan: Plan) -> list[tuple[str, str, int]]:
    """Lines across the chart of live bytes, as (key, label, bytes of arena)."""
    outside = plan.peak_bytes - plan.arena_bytes
    peak = f"peak {size(plan.peak_bytes)}" + (f", of which arena {size(plan.arena_bytes)}" if outside else "")
    lines = [
        ("bound", f"lower bound {size(plan.lower_bound_bytes)}", plan.lower_bound_bytes),
        ("peak", peak, plan.arena_bytes),
    ]
    if plan.budget is not None:
        room = max(plan.budget - outside, 0)
        lines.append(("budget", f"budget {size(plan.budget)}" + (f" leaves {size(room)}" if outside else ""), room))
    return lines


def ceiling(plan: Plan) -> float:
    """The top of that chart. A budget far above the peak is drawn at the edge, so that it does not flatten the rest."""
    highest = max(nbytes for _, _, nbytes in levels(plan))
    return max(min(highest, 1.5 * plan.arena_bytes), 1)
