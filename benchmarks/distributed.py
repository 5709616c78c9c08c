"""Training across processes, on gloo over loopback (Linux, CPU).

    python -m benchmarks.distributed [WORKLOADS] [--ranks 2] [--recipe ddp --recipe nntorch:min ...]

A workload is trained data parallel, with a whole batch on each rank, except "wide-mlp", which is partitioned by
features. Without any, resnet18 and wide-mlp are measured.

Each rank is a new process with one thread. Memory is resident MiB over what the process held once its libraries were
imported, building and planning included. Each figure is that of the rank that is worst in it.

The command fails unless every plan's peak holds, "nntorch" beats "ddp" in both time and memory, and "partitioned"
peaks at no more than 0.6 of "one-process".
"""

import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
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
from benchmarks.workloads import Workload, build

WIDE_MLP = "wide-mlp"
PARTITIONED_SHARE = 0.6


class Figures(NamedTuple):
    ms: int
    peak: int
    planned: int


def _ddp(job: Job) -> Step:
    return eager(Job(DistributedDataParallel(job.model), job.batch, None, ""))


def _ddp_compiled(job: Job) -> Step:
    return _ddp(Job(nntorch.compile(job.model, budget=job.budget), job.batch, None, ""))


RECIPES: dict[str, Callable[[Job], Step]] = {
    "ddp": _ddp,
    "ddp-tuned": partial(tuned, wrap=partial(DistributedDataParallel, gradient_as_bucket_view=True)),
    "ddp-nntorch": _ddp_compiled,
    "nntorch": lambda job: planned(job, process_group=dist.group.WORLD),
}


PARTITIONED = ("one-process", "partitioned")


def _build(workload: str) -> Workload:
    if workload != WIDE_MLP:
        return build(workload)
    torch.manual_seed(0)
    hidden = [nntorch.LayerNode("fully_connected", unit=4096, activation="relu") for _ in range(4)]
    head = [nntorch.LayerNode("fully_connected", unit=1000), nntorch.LayerNode("cross_softmax", partition_dim=0)]
    nodes = [nntorch.LayerNode("input", input_shape=(1024,)), *hidden, *head]
    network = nntorch.Network(nodes, partition_dim=1, process_group=dist.group.WORLD)
    return network, (torch.randn(256, 1024), torch.randint(1000, (256,)))


def _measure_rank(workload: str, recipe: str, steps: int, store: str, ranks: int, rank: int) -> Figures:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    with torch.device("meta"):
        _build(workload)
    _restart_high_water_mark()
    baseline = _status_mib("VmRSS")

    name, _, budget = recipe.partition(":")
    step = (planned if name in PARTITIONED else RECIPES[name])(Job(*_build(workload), budget or None, ""))
    times = [_seconds(step) for _ in range(2 + steps)]
    plan = getattr(getattr(step, "func", None), "plan", None)
    peak = _status_mib("VmHWM") - baseline
    dist.destroy_process_group()
    return Figures(round(1000 * statistics.median(times[2:])), peak, plan.peak_bytes // MIB if plan else 0)


def measure(workload: str, recipe: str, ranks: int, steps: int) -> Figures:
    ranks = 1 if recipe.startswith("one-process") else ranks
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool,
    ):
        each = pool.map(partial(_measure_rank, workload, recipe, steps, f"{folder}/store", ranks), range(ranks))
        return Figures(*map(max, zip(*each, strict=True)))


def missed(found: Mapping[str, Figures]) -> Iterator[str]:
    yield from (f"{each} took more than it planned." for each, own in found.items() if 0 < own.planned < own.peak)
    if {"ddp", "nntorch"} <= found.keys():
        ours, theirs = found["nntorch"], found["ddp"]
        if ours.ms >= theirs.ms or ours.peak >= theirs.peak:
            yield "nntorch does not beat ddp."
    if found.keys() >= set(PARTITIONED) and found["partitioned"].peak > PARTITIONED_SHARE * found["one-process"].peak:
        yield f"A partition peaks at more than {PARTITIONED_SHARE} of one process."


def main(
    workloads: Annotated[list[str] | None, typer.Argument()] = None,
    ranks: int = 2,
    steps: int = 5,
    recipe: list[str] | None = None,
) -> None:
    misses: list[str] = []
    for workload in workloads or ("resnet18", WIDE_MLP):
        recipes = recipe or (PARTITIONED if workload == WIDE_MLP else (*RECIPES, "nntorch:min"))
        found = {each: measure(workload, each, ranks, steps) for each in recipes}
        rows = [(each, figures.ms, figures.peak, figures.planned or None) for each, figures in found.items()]
        print(f"{workload} on {ranks} ranks, torch {torch.__version__}\n")
        print(tabulate(rows, ("recipe", "ms", "peak MiB", "planned MiB"), "github"), end="\n\n")
        misses += missed(found)
    if misses:
        raise SystemExit("\n".join(misses))


if __name__ == "__main__":
    typer.run(main)
