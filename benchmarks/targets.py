"""What nntorch aims for in speed and memory. A target is judged on the workloads that were measured."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from statistics import geometric_mean

from benchmarks.measure import MIB, Measurement
from benchmarks.results import Results
from benchmarks.workloads import FULL

# Working memory in MiB that careful tuning reached with torch 2.14.1 on two cores: with torch's own tools
# (checkpoints, updates during backward, micro-batches), and by splitting each model's operators by hand.
STOCK_TOOLS = {"lstm": 98, "resnet18": 440, "mobilenet_v2": 668, "distilbert": 172, "gpt2": 370}
BY_HAND = {"lstm": 51, "resnet18": 219, "mobilenet_v2": 179, "distilbert": 124, "gpt2": 118}
PEAK_WITH_SWAP = {"distilbert": 350, "gpt2": 500}
LARGE = tuple(STOCK_TOOLS)
CONVOLUTIONAL = ("resnet18", "mobilenet_v2")

_RELATIONS = {"<": operator.lt, "≤": operator.le, ">": operator.gt, "≥": operator.ge}


@dataclass(frozen=True)
class Target:
    quantity: str
    relation: str
    limit: float
    values: dict[str, float]  # By workload.

    @property
    def misses(self) -> dict[str, float]:
        return {name: value for name, value in self.values.items() if not _RELATIONS[self.relation](value, self.limit)}

    @property
    def worst(self) -> tuple[str, float]:
        return (max if self.relation in "<≤" else min)(self.values.items(), key=operator.itemgetter(1))


def judge(results: Results) -> list[Target]:
    targets = [*_speed(results), *_memory(results), *_budgets(results), *_sweep(results)]
    return [target for target in targets if target.values]


def _each(results: Results, workloads: Iterable[str], recipes: str, figure: Callable[..., float]) -> dict[str, float]:
    """`figure` of the measurements under `recipes`, for each workload that has them all."""
    rows = {name: [results.get(name, recipe) for recipe in recipes.split()] for name in workloads}
    return {name: figure(*row) for name, row in rows.items() if all(row)}


def _mean(values: dict[str, float]) -> dict[str, float]:
    # Working memory is counted in whole MiB, and may be zero.
    positive = [max(value, 1e-3) for value in values.values()]
    return {f"geometric mean of {len(values)}": geometric_mean(positive)} if values else {}


def _speedup(ours: Measurement, *others: Measurement) -> float:
    return min(other.ms for other in others) / ours.ms


def _prediction_error(measurement: Measurement) -> float:
    """As a share of what is allowed."""
    assert measurement.predicted is not None
    return (measurement.predicted - measurement.peak) / (0.05 * measurement.peak + 64)


def _speed(results: Results) -> Iterator[Target]:
    over_eager = _each(results, FULL, "nntorch eager", _speedup)
    vision = _each(results, ["mlp", "lenet", *CONVOLUTIONAL], "nntorch eager", _speedup)
    over_best = _each(results, FULL, "nntorch tuned compiled", _speedup)
    yield Target("Speed-up over eager", ">", 1, over_eager)
    yield Target("Speed-up over eager, image models", "≥", 1.5, vision)
    yield Target("Speed-up over eager, overall", "≥", 2, _mean(over_eager))
    yield Target("Speed-up over the better of tuned and compiled", ">", 1, over_best)
    yield Target("Speed-up over the better of tuned and compiled, overall", "≥", 1.3, _mean(over_best))
    yield Target("Speed-up of nntorch.compile over eager", "≥", 1, _each(results, FULL, "nntorch-loop eager", _speedup))
    yield Target("Seconds to the end of the first step", "≤", 10, _each(results, FULL, "nntorch", lambda m: m.first_s))


def _memory(results: Results) -> Iterator[Target]:
    packing = _each(results, FULL, "nntorch", lambda m: m.arena_bytes / m.lower_bound_bytes)
    error = _each(results, FULL, "nntorch", lambda m: abs(_prediction_error(m)))
    peak = _each(results, LARGE, "nntorch eager", lambda ours, eager: ours.peak / eager.peak)
    working = _each(results, LARGE, "nntorch eager", lambda ours, eager: ours.working / eager.working)
    yield Target("Arena over its lower bound", "≤", 1.01, packing)
    yield Target("Gap between planned and measured peak, over 5% + 64 MiB", "≤", 1, error)
    yield Target("Peak over eager's", "<", 1, peak)
    yield Target("Working memory over eager's", "≤", 0.5, working)


def _budgets(results: Results) -> Iterator[Target]:
    by_hand = _each(results, LARGE, "nntorch:min", lambda m: m.working / BY_HAND[m.workload])
    stock = _each(results, LARGE, "nntorch:min", lambda m: m.working / STOCK_TOOLS[m.workload])
    slowdown = _each(results, LARGE, "eager nntorch:min", _speedup)
    swapped = _each(results, PEAK_WITH_SWAP, "nntorch-swap:min", lambda m: m.peak / PEAK_WITH_SWAP[m.workload])
    swap_slowdown = _each(results, PEAK_WITH_SWAP, "eager nntorch-swap:min", _speedup)
    yield Target('"min": working memory over that of hand-split operators', "≤", 1, _mean(by_hand))
    yield Target('"min": working memory over the best with torch\'s own tools', "≤", 1, stock)
    yield Target('"min": step time over eager\'s', "≤", 1.5, _mean(slowdown))
    yield Target('"min" with swap: peak over 500 MiB (gpt2) or 350 MiB (distilbert)', "≤", 1, swapped)
    yield Target('"min" with swap: step time over eager\'s', "≤", 2, swap_slowdown)
    looped = _each(results, CONVOLUTIONAL, "nntorch-loop:min lean", lambda ours, lean: ours.working / lean.working)
    yield Target('nntorch.compile at "min": working memory over lean\'s', "<", 1, looped)
    planning = {
        f"{m.workload} {m.recipe}": m.first_s - m.ms / 1000
        for m in results.measurements
        if m.recipe.startswith("nntorch") and m.workload in FULL
    }
    yield Target("Seconds to trace and plan, at any budget", "≤", 15, planning)


def _sweep(results: Results) -> Iterator[Target]:
    points = {
        f"{name} at {budget // MIB} MiB": (budget / MIB, measurement)
        for name in results.workloads
        for budget, measurement in results.sweep(name).items()
    }
    used = {label: max(m.peak, m.first_peak) / budget for label, (budget, m) in points.items()}
    overstated = {label: _prediction_error(m) for label, (_, m) in points.items()}
    yield Target("Sweep: peak, planning included, over the budget", "≤", 1, used)
    yield Target("Sweep: planned minus measured peak, over 5% + 64 MiB", "≤", 1, overstated)
