"""Memory and time of nntrainer's own INI models at their batch sizes, beside nntrainer's figures (Linux, CPU).

    python -m benchmarks.nntrainer FOLDER
    python -m benchmarks.nntrainer FOLDER --model resnet18 --budget 400MiB

FOLDER holds alex.ini, vgg.ini and resnet18.ini from nntrainer's repository. Each is measured in a process of its own,
in resident MiB over what that held once its libraries were imported, with loading and planning included.
"""

import importlib
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import torch
import typer
from tabulate import tabulate

import nntorch
from benchmarks.measure import MIB, _restart_high_water_mark, _seconds, _status_mib

#: nntrainer 0.6.0 on 2 cores: resident MiB above an empty model, and seconds a step.
NNTRAINER = {"alex": (212, 0.94), "vgg": (404, 8.5), "resnet18": (902, 22.0)}


def measure(path: Path, budget: str | None, steps: int) -> tuple[int, int, int, float]:
    """The baseline, the measured and the planned peak in MiB, and the median seconds of a step."""
    importlib.import_module("torch._dynamo")  # Any optimizer loads it.
    _restart_high_water_mark()
    baseline = _status_mib("VmRSS")
    model = nntorch.load_ini(path)
    images, labels = model.network.example_batch()
    images.uniform_()
    labels.scatter_(-1, torch.randint(labels.shape[-1], (*labels.shape[:-1], 1)), 1.0)
    step = model.train_step(budget)
    times = [_seconds(lambda: step(images, labels)) for _ in range(1 + steps)]
    assert step.plan is not None
    return baseline, _status_mib("VmHWM") - baseline, step.plan.peak_bytes // MIB, statistics.median(times[1:])


def main(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False)],
    model: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(NNTRAINER)}. Default: all.")] = None,
    budget: str | None = None,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps, after the first.")] = 3,
) -> None:
    rows = []
    for name in model or NNTRAINER:
        their_peak, their_seconds = NNTRAINER[name]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            baseline, peak, planned, seconds = process.submit(measure, folder / f"{name}.ini", budget, steps).result()
        speed = f"{their_seconds / seconds:.1f}x"
        rows.append([f"{name}.ini", their_peak, peak, planned, their_seconds, round(seconds, 2), speed, baseline])
    headers = ["model", "nntrainer MiB", "nntorch MiB", "planned", "nntrainer s", "nntorch s", "speed", "baseline MiB"]
    print(tabulate(rows, headers, "github"))


if __name__ == "__main__":
    typer.run(main)
