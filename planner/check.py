"""The judge of every plan. It shares no logic with the code that orders, recomputes or packs."""

from bisect import bisect_left
from collections import Counter, defaultdict

from planner.errors import PlanError
from planner.plan import Plan
from planner.prune import Work
from planner.records import PERSISTENT, Op, Placement


def check(plan: Plan, work: Work) -> None:
    """Raise PlanError unless running `plan` gives what running `work` in its declared order would."""
    _check_ops(plan, work)
    _check_values(plan, work)
    _check_memory(plan, work)
    _check_flights(plan)


def _check_ops(plan: Plan, work: Work) -> None:
    own = [step for step in plan.steps if step.added is None]
    if Counter(own) != Counter(work.ops):
        odd = next(iter((Counter(own) - Counter(work.ops)) + (Counter(work.ops) - Counter(own))))
        raise PlanError(f"Op {odd.name!r} must run exactly once.")
    if [op.name for op in own if op.random] != [op.name for op in work.ops if op.random]:
        raise PlanError("Random draws are out of order.")
    position = {op.name: index for index, op in enumerate(own)}
    for op in own:
        for name in op.after:
            if position.get(name, -1) > position[op.name]:
                raise PlanError(f"Op {op.name!r} runs before {name!r}, which it must follow.")
    for index, step in enumerate(plan.steps):
        if step.added and (step.random or step.effect or step.mutates):
            raise PlanError(f"Step {index} repeats {step.name!r}, which has effects.")
        if index and step.segment < plan.steps[index - 1].segment:
            raise PlanError(f"Step {index} ({step.name!r}) returns to an earlier segment.")


def _check_values(plan: Plan, work: Work) -> None:
    """Stamp each value with the op that made it, and compare what every step sees with what was declared."""

    def run(op: Op, stamps: dict[str, str]) -> dict[str, str | None]:
        seen = {name: stamps.get(name) for name in (*op.reads, *op.mutates)}
        stamps.update(dict.fromkeys((*op.writes, *op.mutates), op.name))
        return seen

    final: dict[str, str] = {}
    expected = {op.name: run(op, final) for op in work.ops}
    stamps: dict[str, str] = {}
    on_file: dict[str, str] = {}
    for index, step in enumerate(plan.steps):
        if step.added == "swap_out":
            on_file[step.reads[0]] = stamps[step.reads[0]]
        elif step.added == "swap_in":
            stamps[step.writes[0]] = on_file.get(step.writes[0], "nothing")
        else:
            for name, stamp in run(step, stamps).items():
                if stamp != expected[step.name][name]:
                    raise PlanError(
                        f"Step {index} ({step.name!r}) sees {name!r} as left by {stamp!r}, "
                        f"but must see it as left by {expected[step.name][name]!r}."
                    )
    for name in work.kept:
        if stamps.get(name) != final.get(name):
            raise PlanError(f"Tensor {name!r} ends as left by {stamps.get(name)!r}, not by {final.get(name)!r}.")


def _check_memory(plan: Plan, work: Work) -> None:
    """Replay the arena: a tensor must be in place whenever it is used, and no two may overlap."""
    owned = {name: tensor for name, tensor in plan.tensors.items() if tensor.base is None and not tensor.external}
    starting: defaultdict[int, list[tuple[str, Placement]]] = defaultdict(list)
    ending: defaultdict[int, list[str]] = defaultdict(list)
    for name, tensor in owned.items():
        for placement in tensor.placements:
            starting[placement.start].append((name, placement))
            ending[placement.stop].append(name)
    present: dict[str, Placement] = {}
    blocks: list[tuple[int, int, str]] = []

    def block(name: str) -> tuple[int, int, str]:
        return present[name].offset, present[name].offset + owned[name].nbytes, name

    def vacate(name: str) -> None:
        at = bisect_left(blocks, block(name))
        if blocks[at : at + 1] == [block(name)]:
            del blocks[at]

    for index, step in enumerate(plan.steps):
        for name in ending[index]:
            vacate(name)
            del present[name]
        for name, placement in starting[index]:
            if name not in step.writes and not (index == 0 and owned[name].role in PERSISTENT):
                raise PlanError(f"Tensor {name!r} is placed at step {index}, where nothing writes it.")
            for new, old in step.in_place:
                dying = old in present and old not in work.kept and present[old].stop == index + 1
                if new == name and dying and present[old].offset == placement.offset:
                    vacate(old)
            present[name] = placement
            low, high, _ = block(name)
            if low < 0 or high > plan.arena_bytes:
                raise PlanError(f"Tensor {name!r} at bytes [{low}, {high}) is outside the arena of {plan.arena_bytes}.")
            if low < high:
                at = bisect_left(blocks, block(name))
                for other_low, other_high, other in blocks[max(at - 1, 0) : at + 1]:
                    if other_low < high and low < other_high:
                        raise PlanError(
                            f"At step {index}, {name!r} at bytes [{low}, {high}) overlaps {other!r} at "
                            f"[{other_low}, {other_high}), which is alive until step {present[other].stop}."
                        )
                blocks.insert(at, block(name))
        for name in (*step.reads, *step.writes, *step.mutates):
            if name in owned and name not in present:
                raise PlanError(f"Step {index} ({step.name!r}) uses {name!r} outside its lifespan.")
    for name in work.kept & owned.keys() if plan.steps else ():
        if name not in present:
            raise PlanError(f"Tensor {name!r} must be alive after the last step.")


def _check_flights(plan: Plan) -> None:
    """What an op goes on using must have one place, from that op to the one that waits for it."""
    started: dict[str, int] = {}
    for index, step in enumerate(plan.steps):
        for name in started.keys() & step.mutates:
            start, places = started.pop(name), plan.tensors[name].placements
            if places and not any(place.start <= start and index < place.stop for place in places):
                raise PlanError(f"Tensor {name!r} leaves its place while it is in flight, after step {start}.")
        started.update(dict.fromkeys(step.in_flight, index))
    for name, start in started.items():
        raise PlanError(f"Step {start} leaves {name!r} in flight, but no later step mutates it to wait for that.")
