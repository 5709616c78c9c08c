"""Memory and time of a training step, each measurement in a process of its own (Linux, CPU).

    python -m benchmarks.measure resnet18 eager lean nntorch nntorch:min nntorch:600MiB

Memory is resident MiB over what the process held once its libraries were imported.
"""

import ctypes
import gc
import importlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import typer

from benchmarks.recipes import RECIPES, Job, Step
from benchmarks.workloads import build

MIB = 2**20
ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Measurement:
    workload: str
    recipe: str  # A key of RECIPES, then a colon and the budget if there is one.
    peak: int  # Over the steps after the first.
    first_peak: int  # Over set-up, planning and the first step.
    state: int  # The weights and AdamW's two moments.
    working: int  # peak - state
    ms: float  # The median step.
    first_s: float  # Set-up, planning and the first step.
    predicted: int | None = None  # The plan's peak_bytes, in MiB.
    arena_bytes: int | None = None
    lower_bound_bytes: int | None = None


class MeasurementError(RuntimeError):
    """The measuring process failed. The message ends with its last output."""


def measure(workload: str, recipe: str) -> Measurement:
    with tempfile.TemporaryDirectory() as empty:  # Or torch.compile's first step would depend on earlier runs.
        environment = {"TORCHINDUCTOR_CACHE_DIR": empty, **RECIPES[recipe.partition(":")[0]].environment}
        return Measurement(**json.loads(_in_new_process("_measure_here", [workload, recipe], environment)))


def minimum_bytes(workload: str) -> int:
    """The smallest budget that nntorch accepts for the workload."""
    return int(_in_new_process("_minimum_here", [workload], {}))


def _in_new_process(function: str, arguments: list[str], environment: dict[str, str]) -> str:
    program = f"import sys; from benchmarks.measure import {function}; print({function}(*sys.argv[1:]))"
    command = [sys.executable, "-c", program, *arguments]
    child = subprocess.run(command, cwd=ROOT, env={**os.environ, **environment}, capture_output=True, text=True)
    if child.returncode != 0:
        raise MeasurementError(f"{' '.join(arguments)} exited with {child.returncode}:\n{child.stderr[-2000:]}")
    return child.stdout.splitlines()[-1]


def _status_mib(field: str) -> int:
    (kib,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kib) // 1024


def _restart_high_water_mark() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def _seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def _measure_here(workload: str, recipe: str) -> str:
    name, _, budget = recipe.partition(":")
    # Imports come before the baseline: optimizers load torch._dynamo, and building a model loads its library.
    for module in ("torch._dynamo", "nntorch") if name.startswith("nntorch") else ("torch._dynamo",):
        importlib.import_module(module)
    with torch.device("meta"):
        build(workload)
    _restart_high_water_mark()
    baseline = _status_mib("VmRSS")

    model, batch = build(workload)
    weights = sum(weight.nbytes for weight in model.parameters())
    moments = sum(2 * weight.nbytes for weight in model.parameters() if weight.requires_grad)
    # The home folder is on a disk, whereas /tmp may be in memory.
    with tempfile.TemporaryDirectory(dir=Path.home()) as swap_dir:
        _restart_high_water_mark()
        start = time.perf_counter()
        step = RECIPES[name].prepare(Job(model, batch, int(budget) if budget.isdigit() else budget or None, swap_dir))
        step()
        first_s = time.perf_counter() - start
        first_peak = _status_mib("VmHWM") - baseline

        _restart_high_water_mark()
        times = [_seconds(step) for _ in range(4)]
        deadline = time.perf_counter() + 2 - sum(times)
        while time.perf_counter() < deadline:
            times.append(_seconds(step))
        peak = _status_mib("VmHWM") - baseline

    state, ms = (weights + moments) // MIB, round(1000 * statistics.median(times[1:]), 3)
    plan = getattr(getattr(step, "func", None), "plan", None)
    planned = () if plan is None else (plan.peak_bytes // MIB, plan.arena_bytes, plan.lower_bound_bytes)
    result = Measurement(workload, recipe, peak, first_peak, state, peak - state, ms, round(first_s, 1), *planned)
    return json.dumps(asdict(result))


def _minimum_here(workload: str) -> int:
    import nntorch

    try:
        RECIPES["nntorch"].prepare(Job(*build(workload), budget=1, swap_dir=""))()
    except nntorch.BudgetError as error:
        return error.minimum_bytes
    raise MeasurementError(f"{workload} was accepted with a budget of one byte.")


def main(workload: str, recipes: list[str]) -> None:
    """Print one JSON line for each recipe. Give an nntorch recipe a budget as in nntorch:min or nntorch:600MiB."""
    for recipe in recipes:
        print(json.dumps(asdict(measure(workload, recipe))), flush=True)


if __name__ == "__main__":
    typer.run(main)
