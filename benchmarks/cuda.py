"""Memory and time of a training step on a CUDA device, each measurement in a process of its own.

    python -m benchmarks.cuda [WORKLOADS]

Memory is `torch.cuda.max_memory_reserved` in MiB, over set-up, planning and every step.
"""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated

import torch
import typer
from tabulate import tabulate

from benchmarks.recipes import RECIPES, Job
from benchmarks.workloads import FULL, build

MIB = 2**20
COMPARED = ("eager", "tuned", "lean", "nntorch", "nntorch:min")


def measure(workload: str, recipe: str) -> dict[str, object]:
    name, _, budget = recipe.partition(":")
    model, batch = build(workload)
    step = RECIPES[name].prepare(Job(model.cuda(), tuple(tensor.cuda() for tensor in batch), budget or None, ""))
    times = []
    for _ in range(25):
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_reserved() // MIB
    state = sum(weight.nbytes * (3 if weight.requires_grad else 1) for weight in model.parameters()) // MIB
    plan = getattr(getattr(step, "func", None), "plan", None)
    return {
        "workload": workload,
        "recipe": recipe,
        "ms": round(1000 * statistics.median(times[10:]), 2),
        "working": peak - state,
        "peak": peak,
        "planned": plan and plan.peak_bytes // MIB,
    }


def main(workloads: Annotated[list[str] | None, typer.Argument()] = None, recipe: list[str] | None = None) -> None:
    # A fork server imports the libraries once, and its children each start CUDA afresh.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torchvision", "transformers.modeling_utils", "nntorch"])
    jobs = [(workload, each) for workload in workloads or FULL for each in recipe or COMPARED]
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        futures = [pool.submit(measure, *job) for job in jobs]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(tabulate([future.result() for future in futures if not future.exception()], "keys", "github"))
    failures = [f"{job}: {future.exception()}" for job, future in zip(jobs, futures, strict=True) if future.exception()]
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    typer.run(main)
