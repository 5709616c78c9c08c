"""`nntorch profile`: train a model with random weights for a few steps, and report time and memory."""

from typing import Annotated

import typer

from nntorch import profiling
from nntorch.cli import options
from nntorch.cli.plan import DOES_NOT_FIT
from nntorch.errors import BudgetError
from planner.report.words import printable


def profile(
    model: options.ModelName,
    inputs: options.Inputs = None,
    batch_size: options.BatchSize = None,
    optimizer: options.OptimizerName = None,
    precision: options.PrecisionName = None,
    budget: options.BudgetText = None,
    swap_dir: options.SwapDir = None,
    max_grad_norm: options.MaxGradNorm = None,
    accumulate: options.Accumulate = 1,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to time.")] = 3,
) -> None:
    """Run a few steps on the CPU, and show time by node and phase, and measured beside planned memory.

    Unlike plan, this allocates the model.
    """
    setup = options.Setup(model, inputs, batch_size, optimizer, precision, swap_dir, max_grad_norm, accumulate)
    with options.failing():
        if model.lower().endswith(".json"):
            raise ValueError("A saved plan holds no model, so it cannot run. Name the model itself.")
        job = setup.job("cpu")
        step = setup.step(job, budget)
        typer.echo(printable(setup.title(job, step)))
        try:
            with setup.autocast():
                profiling.profile(step, *job.args, steps=steps, **job.kwargs).show()
            return
        except BudgetError as error:
            typer.echo(error, err=True)
    raise typer.Exit(DOES_NOT_FIT)
