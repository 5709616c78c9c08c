"""Measure the workloads, print the tables as Markdown, and check the targets.

python -m benchmarks.run                      # every workload and recipe
python -m benchmarks.run --sweep 5            # also five budgets each, drawn to docs/images/tradeoff.svg
python -m benchmarks.run lenet --recipe eager --recipe nntorch
python -m benchmarks.run --resume             # keep what the JSON file holds, and measure the rest
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks import tradeoff
from benchmarks.measure import MIB, ROOT, MeasurementError, measure, minimum_bytes
from benchmarks.results import Results
from benchmarks.tables import markdown
from benchmarks.targets import CONVOLUTIONAL, LARGE, PEAK_WITH_SWAP, judge
from benchmarks.workloads import FULL


def default_recipes(workload: str) -> list[str]:
    recipes = ["eager", "tuned", "compiled", "nntorch", "nntorch-loop"]
    recipes += ["lean", "nntorch:min"] if workload in LARGE else []
    recipes += ["nntorch-loop:min"] if workload in CONVOLUTIONAL else []
    return recipes + (["nntorch-swap:min"] if workload in PEAK_WITH_SWAP else [])


def budgets(minimum: int, state: int, unbounded: int, count: int) -> list[int]:
    """Bytes from the minimum to the peak without a budget, evenly spaced on a log scale of working memory."""
    low = max(minimum - state, 1)
    working = np.geomspace(low, max(unbounded - state, low), count, endpoint=False)
    return sorted({minimum + round(amount) - low for amount in working})


def _add(results: Results, workload: str, recipe: str, output: Path) -> None:
    """A failure is recorded, and the file saved each time, so that a long run loses nothing."""
    if results.get(workload, recipe):
        return
    label = f"{workload} {recipe}"
    typer.echo(label, err=True)
    try:
        results.measurements.append(measure(workload, recipe))
        results.failures.pop(label, None)
    except MeasurementError as error:
        results.failures[label] = str(error)
    results.save(output)


def _add_sweep(results: Results, workload: str, count: int, output: Path) -> None:
    _add(results, workload, "nntorch", output)
    unbounded = results.get(workload, "nntorch")
    if unbounded and unbounded.predicted and len(results.sweep(workload)) < count:
        for budget in budgets(minimum_bytes(workload), unbounded.state * MIB, unbounded.predicted * MIB, count):
            _add(results, workload, f"nntorch:{budget}", output)


def main(
    workloads: Annotated[list[str] | None, typer.Argument(help="By default, all the full-size ones.")] = None,
    recipe: Annotated[list[str] | None, typer.Option(help="By default, all that the targets need.")] = None,
    sweep: Annotated[int, typer.Option(help="Budgets to try on each named (or else each large) workload.")] = 0,
    resume: Annotated[bool, typer.Option(help="Keep the measurements that the output file holds.")] = False,
    output: Path = ROOT / "benchmarks" / "results.json",
    picture: Path = ROOT / "docs" / "images" / "tradeoff.svg",
) -> None:
    """Print the tables of speed and memory. The exit status is 1 if a target is missed or a measurement fails."""
    results = Results.load(output) if resume else Results()
    for workload in workloads or FULL:
        for name in recipe or default_recipes(workload):
            _add(results, workload, name, output)
    for workload in (workloads or LARGE) if sweep else ():
        _add_sweep(results, workload, sweep, output)
    if any(map(results.sweep, results.workloads)):
        tradeoff.draw(results, picture)
    print(markdown(results))
    if results.failures or any(target.misses for target in judge(results)):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
