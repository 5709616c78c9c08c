"""Results as Markdown."""

from collections.abc import Callable, Sequence

from tabulate import tabulate

from benchmarks.measure import Measurement
from benchmarks.recipes import RECIPES
from benchmarks.results import Results
from benchmarks.targets import Target, judge


def markdown(results: Results) -> str:
    def time(measurement: Measurement) -> str:
        eager = results.get(measurement.workload, "eager")
        ms = f"{measurement.ms:.{0 if measurement.ms >= 100 else 2}f}"
        return ms if eager in (None, measurement) else f"{ms} ({eager and eager.ms / measurement.ms:.2f}x)"

    def peak(measurement: Measurement) -> str:
        return str(measurement.peak) + ("" if measurement.predicted is None else f" ({measurement.predicted})")

    def working(measurement: Measurement) -> object:
        return "" if "swap" in measurement.recipe else measurement.working  # Its state is in a file.

    sections = {
        "Milliseconds a step (speed-up over eager)": _by_recipe(results, time),
        "Working memory in MiB: the peak above weights and optimizer state": _by_recipe(results, working),
        "Peak in MiB (planned)": _by_recipe(results, peak),
        "Seconds to the end of the first step": _by_recipe(results, lambda m: m.first_s),
        "Targets": _table(["quantity", "target", "worst", "verdict"], [_verdict(target) for target in judge(results)]),
    }
    if results.failures:
        rows = [[name, error.strip().splitlines()[-1]] for name, error in results.failures.items()]
        sections["Failed"] = _table(["measurement", "error"], rows)
    return "\n\n".join([f"Measured on {results.machine}.", *(f"### {k}\n\n{v}" for k, v in sections.items())])


def _by_recipe(results: Results, cell: Callable[[Measurement], object]) -> str:
    measured = {measurement.recipe for measurement in results.measurements}
    recipes = [recipe for name in RECIPES for recipe in (name, f"{name}:min") if recipe in measured]
    rows = [
        [workload, *(cell(m) if (m := results.get(workload, recipe)) else "" for recipe in recipes)]
        for workload in results.workloads
    ]
    return _table(["workload", *recipes], rows)


def _verdict(target: Target) -> list[str]:
    name, value = target.worst
    verdict = f"missed: {', '.join(target.misses)}" if target.misses else "met"
    return [target.quantity, f"{target.relation} {target.limit:g}", f"{value:.3g} ({name})", verdict]


def _table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)
