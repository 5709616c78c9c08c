"""Speed on further models and batch sizes, through each interface. The recipes take turns, in one process.

python -m benchmarks.others [WORKLOADS]
"""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
import typer
from tabulate import tabulate

import nntorch
from benchmarks.recipes import RECIPES, Job, Step
from benchmarks.workloads import OTHERS, build

_ROUNDS = 5


def _validation(job: Job, wrap: Callable[..., Callable[..., object]] = lambda model: model) -> Step:
    return torch.no_grad()(partial(wrap(job.model.eval()), *job.batch))


_WAYS: dict[str, Callable[[Job], Step]] = {
    **{name: RECIPES[name].prepare for name in ("eager", "tuned", "nntorch", "nntorch-loop")},
    "forward": _validation,
    "nntorch-forward": partial(_validation, wrap=nntorch.compile),
}


def _seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def speedups(workload: str) -> dict[str, float]:
    model, batch = build(workload)
    steps = {name: prepare(Job(copy.deepcopy(model), batch, None, "")) for name, prepare in _WAYS.items()}
    first, *rounds = ({name: _seconds(step) for name, step in steps.items()} for _ in range(1 + _ROUNDS))
    took = {name: statistics.median(each[name] for each in rounds) for name in steps}
    return {
        "eager ms": 1000 * took["eager"],
        "TrainStep": took["eager"] / took["nntorch"],
        "over tuned": took["tuned"] / took["nntorch"],
        "compile": took["eager"] / took["nntorch-loop"],
        "forward only": took["forward"] / took["nntorch-forward"],
        "first step, s": first["nntorch"],
    }


def main(workloads: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    rows = {workload: speedups(workload) for workload in workloads or OTHERS}
    columns = next(iter(rows.values()))
    rows["geometric mean"] = {key: statistics.geometric_mean(row[key] for row in rows.values()) for key in columns}
    table = [{"workload": workload, **row} for workload, row in rows.items()]
    print(tabulate(table, "keys", "github", floatfmt=("", ".0f", *[".2f"] * 4, ".1f")))


if __name__ == "__main__":
    typer.run(main)
