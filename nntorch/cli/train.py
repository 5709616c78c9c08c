"""`nntorch train`: train an nntrainer INI model on .dat files."""

import importlib
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from nntorch.checkpoint import CheckpointError, load_weights
from nntorch.cli import options
from nntorch.errors import BudgetError
from nntorch.nntrainer import DatFile, IniModel, load_bin, load_ini
from nntorch.nntrainer.training import Samples, Score, Training, hold_out
from nntorch.runtime.process import resident_bytes
from planner.command import refusing
from planner.report.words import size


def train(
    model: Annotated[Path, typer.Argument(metavar="MODEL.ini", help="An nntrainer model.")],
    data: Annotated[Path | None, typer.Option("--data", "--train", help="Default: the file's [train_set].")] = None,
    valid: Annotated[Path | None, typer.Option(help="Default: the file's [valid_set].")] = None,
    test: Annotated[Path | None, typer.Option(help="Scored at the end. Default: the file's [test_set].")] = None,
    holdout: Annotated[float, typer.Option(min=0, max=0.9, help="Validate on this share of the training data.")] = 0,
    epochs: Annotated[int | None, typer.Option(min=0, help="In all, those already run included.")] = None,
    batch_size: Annotated[int | None, typer.Option("--batch-size", "-b", min=1)] = None,
    budget: options.BudgetText = None,
    swap_dir: options.SwapDir = None,
    weights: Annotated[
        list[Path] | None,
        typer.Option(help="A .bin file, or safetensors files of which later ones win, to start from."),
    ] = None,
    checkpoint: Annotated[Path | None, typer.Option(help="Default: MODEL.safetensors in the current folder.")] = None,
    save_path: Annotated[Path | None, typer.Option(help="A .bin file. Default: the file's save_path.")] = None,
    save_every: Annotated[float, typer.Option(min=0, help="Seconds between checkpoints within an epoch.")] = 60,
    resume: Annotated[bool, typer.Option("--resume/--restart", help="What to do if the checkpoint exists.")] = True,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For the weights, the order and dropout.")] = 0,
) -> None:
    """Train a model, writing a checkpoint after each epoch. The same command again resumes from it."""
    with refusing(FloatingPointError, BudgetError, RuntimeError):
        importlib.import_module("torch._dynamo")  # Every optimizer loads it, and it is not training's memory.
        libraries = resident_bytes()
        torch.manual_seed(seed)
        files = {name: path for name, path in (("train_set", data), ("valid_set", valid), ("test_set", test)) if path}
        loaded = load_ini(model, data=files, **({"batch_size": batch_size} if batch_size else {}))
        if save_path:
            loaded.settings = replace(loaded.settings, save_path=str(save_path))
        if loaded.train_set is None:
            raise ValueError(f"{model} has no [train_set]; name a .dat file with --data.")
        if holdout and valid:
            raise ValueError("--holdout and --valid both name the validation data; give one.")
        whole = (Samples(loaded.train_set, range(len(loaded.train_set))), _all_of(loaded.valid_set))
        samples, tested = hold_out(loaded.train_set, holdout, seed) if holdout else whole, _all_of(loaded.test_set)
        checkpoint = checkpoint or Path(f"{model.stem}.safetensors")
        run = Training(loaded, *samples, checkpoint=checkpoint, seed=seed, budget=budget, swap_dir=swap_dir)
        if run.plan is not None:
            peak = run.plan.peak_bytes
            typer.echo(f"Planned peak {size(peak)}; Python and its libraries hold another {size(libraries)}.")
        _start(run, weights or [], resume)
        _run_epochs(run, loaded.epochs if epochs is None else epochs, save_every)
        if tested:
            typer.echo(_words("Test", run.evaluate(tested)))
        if run.checkpoint.exists():
            typer.echo(f"The checkpoint after epoch {run.progress.epoch} is {run.checkpoint}.")


def _all_of(file: DatFile | None) -> Samples | None:
    return None if file is None else Samples(file, range(len(file)))


def _start(run: Training, weights: list[Path], resume: bool) -> None:
    settings = run.model.settings
    if resume and run.checkpoint.exists():
        try:
            run.resume()
        except CheckpointError as error:
            raise CheckpointError(f"{error} Name another --checkpoint, or replace it with --restart.") from None
        typer.echo(f"Resuming from {run.checkpoint} after epoch {run.progress.epoch}, step {run.progress.step}.")
        return
    if weights:
        _load(run.model, weights)
    elif resume and settings.continue_train and settings.save_path and Path(settings.save_path).exists():
        run.continue_from_bin(settings.save_path)
        typer.echo(f"Continuing from {settings.save_path} after epoch {run.progress.epoch}.")
    # Otherwise a kill between the first save_path and the first checkpoint would resume from other state.
    if settings.continue_train or run.checkpoint.exists():
        run.save()


def _load(model: IniModel, paths: list[Path]) -> None:
    if all(path.suffix.lower() != ".bin" for path in paths):
        report = load_weights(model.network, *paths)
        for label, names in (("Not in the files, so new", report.missing), ("Not in the model", report.unused)):
            if names:
                typer.echo(f"{label}: {', '.join(names)}")
    elif len(paths) == 1:
        load_bin(model.network, paths[0])
    else:
        raise ValueError("A .bin file holds every weight, so it must be the only --weights.")


def _words(label: str, score: Score) -> str:
    return f"{label} loss {score.loss:.5g}" + ("" if score.accuracy is None else f", accuracy {score.accuracy:.1%}")


def _run_epochs(run: Training, epochs: int, save_every: float) -> None:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[loss]}"))
    with Progress(*columns, console=console, transient=True) as bar:
        done = run.progress.epoch * run.steps_per_epoch + run.progress.step
        task = bar.add_task("Training", total=epochs * run.steps_per_epoch, completed=done, loss="")
        while run.progress.epoch < epochs:
            for loss in run.steps(save_every):
                bar.update(task, advance=1, loss=f"loss {loss:.5g}")
            epoch = run.finish_epoch()
            validation = f"; {_words('validation', epoch.validation)}" if epoch.validation else ""
            console.print(f"Epoch {epoch.number}/{epochs}: loss {epoch.loss:.5g}{validation}")
