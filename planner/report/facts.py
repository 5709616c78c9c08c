"""What a plan's numbers mean: how it stands against its budget, what it does to save memory, and what to change."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from humanfriendly.text import pluralize

from planner.plan import Plan
from planner.records import Tensor
from planner.report.words import duration, printable, short_source, size

#: A part is worth advice from this share of the peak.
_LARGE_SHARE = 0.15


@dataclass(frozen=True)
class Saving:
    """One means of saving memory, and how much the plan uses it."""

    means: str
    extent: str
    #: The largest of the tensors or ops that it was applied to.
    examples: tuple[str, ...]
    #: Estimated time that it adds to a step.
    seconds: float = 0.0


def fits(plan: Plan) -> bool:
    return plan.budget is None or plan.peak_bytes <= plan.budget


def verdict(plan: Plan) -> str:
    """How the peak stands against the budget; empty without one."""
    if plan.budget is None:
        return ""
    margin = size(abs(plan.budget - plan.peak_bytes))
    if fits(plan):
        return f"Fits the budget of {size(plan.budget)}, with {margin} to spare."
    return f"Does not fit the budget of {size(plan.budget)}: it is {margin} over."


def unplanned(plan: Plan) -> int:
    """What plain PyTorch would hold, or 0 if unknown. It runs the same libraries, so it gets the same allowance."""
    return plan.unplanned_bytes and plan.unplanned_bytes + plan.runtime_bytes


def packing(plan: Plan) -> str:
    waste = plan.arena_bytes / plan.lower_bound_bytes - 1 if plan.lower_bound_bytes else 0
    return f"The arena is {size(plan.arena_bytes)}, {max(waste, 0):.2%} above its lower bound."


def timing(plan: Plan) -> str:
    if not plan.seconds or not plan.fastest_seconds:
        return ""
    extra = max(plan.seconds / plan.fastest_seconds - 1, 0)
    return f"Estimated step time: {duration(plan.seconds)}, {extra:.0%} more than the fastest plan."


def parts(plan: Plan) -> list[tuple[str, int]]:
    """The parts of the peak, largest first. Those under a thousandth of it are added up as "other"."""
    peak = plan.peak_bytes
    large = [(part, nbytes) for part, nbytes in plan.parts.items() if nbytes * 1000 > peak]
    rest = peak - sum(nbytes for _, nbytes in large)
    return sorted(large, key=lambda part: -part[1]) + [("other", rest)] * bool(rest)


def shared_weights(plan: Plan) -> dict[str, list[str]]:
    """Each weight that several nodes use, with those nodes."""
    users: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for node in plan.nodes:
        for weight in node.weights:
            users[weight][node.name] = None
    return {weight: list(nodes) for weight, nodes in users.items() if len(nodes) > 1}


def savings(plan: Plan) -> list[Saving]:
    """Every means, used or not, so that the reader also sees what is left to try."""

    def nbytes(name: str) -> int:
        return plan.tensors[name].nbytes if name in plan.tensors else 0

    def saving(means: str, names: Iterable[str], noun: str, seconds: float = 0.0) -> Saving:
        ranked = sorted(dict.fromkeys(names), key=nbytes, reverse=True)
        total = sum(map(nbytes, ranked))
        extent = pluralize(len(ranked), noun) + (f", {size(total)}" if total else "") if ranked else "none"
        return Saving(means, extent, tuple(ranked[:3]), seconds if ranked else 0.0)

    repeats = [step for step in plan.steps if step.added == "recompute"]
    swaps = [step for step in plan.steps if step.added in ("swap_out", "swap_in")]
    repeating, swapping = sum(step.cost for step in repeats), sum(step.cost for step in swaps)
    # Tiles are the only other way in which a plan differs from the fastest one.
    tiling = max(plan.seconds - plan.fastest_seconds - repeating - swapping, 0) if plan.fastest_seconds else 0
    loops = [step for step in plan.steps if step.tiles > 1]
    never_whole = [name for step in loops for name in step.tiled]
    on_file = [name for name, tensor in plan.tensors.items() if tensor.swapped and tensor.base is None]
    return [
        saving("shared", shared_weights(plan), "weight"),
        saving("elided", plan.elided, "gradient"),
        saving("in place", (written for _, written, _ in plan.in_place), "tensor"),
        saving("recomputed", (name for step in repeats for name in step.writes), "tensor", repeating),
        saving("tiled", never_whole or (step.name for step in loops), "tensor" if never_whole else "op", tiling),
        saving("swapped", [*on_file, *(name for step in swaps for name in step.writes)], "tensor", swapping),
    ]


def advice(plan: Plan) -> list[str]:
    """What would shrink each large part of the peak, largest first."""
    return [
        sentence
        for part, nbytes in parts(plan)
        if nbytes >= _LARGE_SHARE * plan.peak_bytes and plan.parts.keys() & {"weight", "optimizer_state"}
        for sentence in _remedies(plan, part, f"{nbytes / plan.peak_bytes:.0%} of the peak")
    ]


def _remedies(plan: Plan, part: str, share: str) -> Iterator[str]:
    if part == "optimizer_state":
        yield (
            f"Optimizer state is {share}. Move it to a file with swap_dir, train fewer weights (freezing, LoRA), "
            "or use SGD."
        )
    elif part == "weight":
        wide = any(tensor.role == "weight" and tensor.dtype == "float32" for tensor in plan.tensors.values())
        yield f"Weights are {share}. Move them to a file with swap_dir{', or halve them with bfloat16' * wide}."
    elif part == "runtime":
        yield f"The runtime is {share}. That is an allowance for library code, which plain PyTorch loads too."
    elif part == "input":
        yield f"The batch is {share}. Use a smaller one, and keep the effective size with accumulate."
    elif part == "arena":
        alive = plan.alive_at(plan.peak_step)
        weight_gradients = sum(tensor.nbytes for tensor in alive if _is_weight_gradient(plan, tensor.name))
        if weight_gradients > plan.arena_bytes / 2:
            yield (
                f"The arena is {share}, mostly gradients of weights, which a smaller batch does not shrink. "
                "A budget can tile a large one; max_grad_norm and accumulate keep all of them alive."
            )
        elif fits(plan):
            yield f"The arena is {share}. A budget below this peak trades time for it, and a smaller batch shrinks it."
        else:
            yield f"The arena is {share}. Use a smaller batch or smaller inputs."
        if alive and alive[0].nbytes >= _LARGE_SHARE * plan.arena_bytes:
            largest = _whereabouts(plan, alive[0])
            yield f"One tensor is {alive[0].nbytes / plan.arena_bytes:.0%} of the arena: {largest}."


def _whereabouts(plan: Plan, tensor: Tensor) -> str:
    source = plan.steps[tensor.placements[0].start].source if plan.steps else ""
    return printable(tensor.name + (f", made at {short_source(source)}" if source else ""))


def _is_weight_gradient(plan: Plan, name: str) -> bool:
    weight = plan.tensors.get(name.rpartition(":grad")[0])
    return weight is not None and weight.role == "weight"
