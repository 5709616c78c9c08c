"""The measurements of one run of the benchmarks, and their JSON file."""

import json
import os
import platform
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import torch

from benchmarks.measure import Measurement


def _this_machine() -> str:
    cores = len(os.sched_getaffinity(0))
    kind = f"{platform.machine()} cores with {torch.backends.cpu.get_cpu_capability()}"
    return f"{cores} {kind}, Python {platform.python_version()}, torch {torch.__version__}"


@dataclass
class Results:
    machine: str = field(default_factory=_this_machine)
    measurements: list[Measurement] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # "workload recipe" to the error.

    @property
    def workloads(self) -> list[str]:
        return list(dict.fromkeys(measurement.workload for measurement in self.measurements))

    def get(self, workload: str, recipe: str) -> Measurement | None:
        return next((m for m in self.measurements if (m.workload, m.recipe) == (workload, recipe)), None)

    def sweep(self, workload: str) -> dict[int, Measurement]:
        """The measurements under a budget in bytes, from the tightest up."""
        budgets = {m.recipe.removeprefix("nntorch:"): m for m in self.measurements if m.workload == workload}
        return {budget: budgets[str(budget)] for budget in sorted(map(int, filter(str.isdigit, budgets)))}

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        saved = json.loads(path.read_text())
        return cls(saved["machine"], [Measurement(**fields) for fields in saved["measurements"]], saved["failures"])
