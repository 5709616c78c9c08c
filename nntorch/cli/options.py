"""The options that `plan` and `profile` share, and the step that they describe."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import torch
import torch.distributed as dist
import typer

from nntorch.cli import sources
from nntorch.cli.job import Input, Job, optimizer_named
from nntorch.partition.held import held_by
from nntorch.step import TrainStep
from planner.command import BAD_INPUT, refusing
from planner.report.words import shape


class Precision(StrEnum):
    FLOAT64 = "float64"
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    MIXED = "mixed"


ModelName = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="FILE.ini, FILE.py:function, torchvision:NAME, timm:NAME, hf:ID, or a saved plan."
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", help="An input's shape without the batch, such as 3x224x224 or 128:int64."),
]
BatchSize = Annotated[int | None, typer.Option("--batch-size", "-b", min=1, help="Default: the model's own, or 8.")]
OptimizerName = Annotated[
    str | None,
    typer.Option("--optimizer", help="sgd, momentum, adamw or any other of torch.optim. Default: the INI's, or adamw."),
]
PrecisionName = Annotated[
    Precision | None,
    typer.Option("--precision", help="The type of weights and inputs; mixed is autocast to bfloat16."),
]
BudgetText = Annotated[str | None, typer.Option("--budget", help="A size such as 1.5GiB or 800MB, or min.")]
SwapDir = Annotated[Path | None, typer.Option(help="A folder on disk for weights, optimizer state and activations.")]
MaxGradNorm = Annotated[float | None, typer.Option(min=0, help="Clip the joint norm of the gradients.")]
Accumulate = Annotated[int, typer.Option(min=1, help="Update on every n-th call.")]


@dataclass(frozen=True)
class Setup:
    """How to train a model, apart from the budget."""

    model: str
    inputs: list[str] | None = None
    batch_size: int | None = None
    optimizer: str | None = None
    precision: Precision | None = None
    swap_dir: Path | None = None
    max_grad_norm: float | None = None
    accumulate: int = 1
    ranks: int = 1

    def job(self, device: str) -> Job:
        inputs = [Input.parse(text) for text in self.inputs or ()]
        with torch.device(device):
            job = sources.load(self.model, inputs, self.batch_size)
        return job.in_precision(getattr(torch, self.precision)) if self.precision not in (None, "mixed") else job

    def step(self, job: Job, budget: int | str | None) -> TrainStep:
        optimizer = None if self.optimizer else job.optimizer
        if optimizer is None:
            optimizer = optimizer_named(self.optimizer or "adamw")(job.model.parameters())
        options = {"swap_dir": self.swap_dir, "max_grad_norm": self.max_grad_norm, "accumulate": self.accumulate}
        group = dist.group.WORLD if self.ranks > 1 and not held_by(job.model) else None
        return TrainStep(job.model, optimizer, job.loss_fn, budget=budget, process_group=group, **options)  # type: ignore[arg-type]

    def autocast(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, enabled=self.precision == "mixed")

    def title(self, job: Job, step: TrainStep) -> str:
        batch = [f"batch {shape(tensor.shape)}" for tensor in job.tensors[:1]]
        words = [self.model, *batch, type(step.optimizer).__name__, self.precision, job.assumed_loss]
        if self.ranks > 1:
            words.append(f"rank 0 of {self.ranks}, {'partitioned' if held_by(job.model) else 'data parallel'}")
        return ", ".join(filter(None, words))


@contextmanager
def failing() -> Iterator[None]:
    """Status 1 means "does not fit", so every error, the model's own included, ends with another."""
    try:
        with refusing(RuntimeError):
            yield
    except typer.Exit:
        raise
    except Exception:
        traceback.print_exc()
        raise typer.Exit(BAD_INPUT) from None
