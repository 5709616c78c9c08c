"""Data-parallel training with TrainStep and with DistributedDataParallel, on gloo over loopback (Linux, CPU).

    python -m benchmarks.distributed [WORKLOAD] [--ranks 2] [--recipe ddp --recipe nntorch:min ...]

Each rank is a new process with one thread and a whole batch of the workload. Memory is resident MiB over what the
process held once its libraries were imported, planning included. Each figure is that of the rank that is worst in it.
The command fails unless "nntorch" beats "ddp" in both time and memory, and every plan's peak holds.
"""

import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Annotated, NamedTuple

import torch
import torch._dynamo
import torch.distributed as dist
import typer
from tabulate import tabulate
from torch.nn.parallel import DistributedDataParallel

import nntorch
from benchmarks.measure import MIB, _restart_high_water_mark, _seconds, _status_mib
from benchmarks.recipes import Job, Step, eager, planned, tuned
from benchmarks.workloads import build


class Figures(NamedTuple):
    ms: int
    peak: int
    planned: int


def _ddp(job: Job) -> Step:
    return eager(Job(DistributedDataParallel(job.model), job.batch, None, ""))


def _ddp_compiled(job: Job) -> Step:
    return _ddp(Job(nntorch.compile(job.model, budget=job.budget), job.batch, None, ""))


RECIPES = {
    "ddp": _ddp,
    "ddp-tuned": partial(tuned, wrap=partial(DistributedDataParallel, gradient_as_bucket_view=True)),
    "ddp-nntorch": _ddp_compiled,
    "nntorch": lambda job: planned(job, process_group=dist.group.WORLD),
}


def _measure_rank(workload: str, recipe: str, steps: int, store: str, ranks: int, rank: int) -> Figures:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    with torch.device("meta"):
        build(workload)
    _restart_high_water_mark()
    baseline = _status_mib("VmRSS")

    name, _, budget = recipe.partition(":")
    step = RECIPES[name](Job(*build(workload), budget or None, ""))
    times = [_seconds(step) for _ in range(2 + steps)]
    plan = getattr(getattr(step, "func", None), "plan", None)
    peak = _status_mib("VmHWM") - baseline
    dist.destroy_process_group()
    return Figures(round(1000 * statistics.median(times[2:])), peak, plan.peak_bytes // MIB if plan else 0)


def measure(workload: str, recipe: str, ranks: int, steps: int) -> Figures:
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool,
    ):
        each = pool.map(partial(_measure_rank, workload, recipe, steps, f"{folder}/store", ranks), range(ranks))
        return Figures(*map(max, zip(*each, strict=True)))


def main(
    workload: Annotated[str, typer.Argument()] = "resnet18",
    ranks: int = 2,
    steps: int = 5,
    recipe: list[str] | None = None,
) -> None:
    found = {each: measure(workload, each, ranks, steps) for each in recipe or (*RECIPES, "nntorch:min")}
    rows = [(each, figures.ms, figures.peak, figures.planned or None) for each, figures in found.items()]
    print(f"{workload} on {ranks} ranks, torch {torch.__version__}\n")
    print(tabulate(rows, ("recipe", "ms", "peak MiB", "planned MiB"), "github"))
    misses = [
        f"{each} took more than it planned." for each, figures in found.items() if 0 < figures.planned < figures.peak
    ]
    if {"ddp", "nntorch"} <= found.keys():
        ours, theirs = found["nntorch"], found["ddp"]
        misses += ["nntorch does not beat ddp."] if ours.ms >= theirs.ms or ours.peak >= theirs.peak else []
    if misses:
        raise SystemExit("\n".join(misses))


if __name__ == "__main__":
    typer.run(main)
