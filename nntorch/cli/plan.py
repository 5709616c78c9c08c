"""`nntorch plan`: the memory of a training step, without running it."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from nntorch.budget import Budget, parse_budget
from nntorch.cli import options
from nntorch.cli.options import Setup
from nntorch.distributed.group import imagined_ranks
from nntorch.errors import BudgetError
from nntorch.fitting import largest_batch
from nntorch.runtime.process import resident_bytes
from planner import Plan, report
from planner.report import facts
from planner.report.words import size

DOES_NOT_FIT = 1


def plan(
    model: options.ModelName,
    inputs: options.Inputs = None,
    batch_size: options.BatchSize = None,
    optimizer: options.OptimizerName = None,
    precision: options.PrecisionName = None,
    budget: options.BudgetText = None,
    largest: Annotated[bool, typer.Option("--largest-batch", help="Plan the largest batch that fits.")] = False,
    swap_dir: options.SwapDir = None,
    max_grad_norm: options.MaxGradNorm = None,
    accumulate: options.Accumulate = 1,
    ranks: Annotated[int, typer.Option(min=1, max=64, help="Plan the first of so many processes.")] = 1,
    output: Annotated[
        list[Path] | None, typer.Option("--output", "-o", help="Also write .html, .svg, .png, .dot or .json.")
    ] = None,
) -> None:
    """Show the peak memory of a training step and what makes it up, without allocating the model.

    The exit status is 0 if the step fits the budget, 1 if it does not, and 2 on an error.
    """
    setup = Setup(model, inputs, batch_size, optimizer, precision, swap_dir, max_grad_norm, accumulate, ranks)
    with options.failing(), imagined_ranks(ranks):
        writers = {path: report.writer(path) for path in output or ()}
        limit = parse_budget(budget)
        if largest and not isinstance(limit, int):
            raise ValueError("--largest-batch needs a --budget in bytes, such as 2GiB.")
        result, title, notes = (_saved if model.lower().endswith(".json") else _planned)(setup, limit, largest)
        result.show(title=title)
        for note in notes:
            typer.echo(note)
        for path, write in writers.items():
            write(result, path, title)
            typer.echo(f"Wrote {path}")
    if not facts.fits(result):
        raise typer.Exit(DOES_NOT_FIT)


def _saved(setup: Setup, budget: Budget, largest: bool) -> tuple[Plan, str, list[str]]:
    if setup != Setup(setup.model) or largest or budget == "min":
        raise ValueError("A saved plan cannot be planned again. It takes only --output, and a --budget in bytes.")
    saved = Plan.load(setup.model)
    return replace(saved, budget=budget) if isinstance(budget, int) else saved, Path(setup.model).name, []


def _planned(setup: Setup, budget: Budget, largest: bool) -> tuple[Plan, str, list[str]]:
    job = setup.job("meta")
    step = setup.step(job, budget)
    libraries, notes = resident_bytes(), []
    with setup.autocast():
        if largest:
            try:
                job = job.with_batch_size(rows := largest_batch(step, *job.args, **job.kwargs))
                notes.append(f"The largest batch that fits is {rows}.")
            except BudgetError as error:
                notes.append(f"No batch fits: even the smallest needs {size(error.minimum_bytes)}.")
        try:
            result = step.plan_for(*job.args, **job.kwargs)
        except BudgetError as error:
            assert isinstance(budget, int)
            smallest = setup.step(job, error.minimum_bytes).plan_for(*job.args, **job.kwargs)
            result = replace(smallest, budget=budget)
            notes.append(f"This is the smallest plan for this batch. Its peak is {result.peak_bytes:,} bytes.")
    total = size(libraries + result.peak_bytes)
    notes.append(f"Python and its libraries hold another {size(libraries)}, so the process needs about {total}.")
    return result, setup.title(job, step), notes
