"""Run a few steps, and set the time and memory that they take beside their plan."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from nntorch.runtime.process import resident_bytes, return_free_memory
from nntorch.step import TrainStep
from planner import Op, Plan

_SAMPLE_SECONDS = 0.001
_SHOWN_NODES = 15


@dataclass(frozen=True)
class Profile:
    plan: Plan
    #: Mean seconds of a whole call, and of each node in each phase. Recomputing and swapping are phases of their own.
    step_seconds: float
    seconds: dict[tuple[str, str], float] = field(repr=False)
    #: The most that training held: what the step took, and the tensors that it already had. Compare `plan.peak_bytes`.
    measured_bytes: int
    #: The most that the whole process held, libraries included. On CUDA, the most that torch reserved.
    process_bytes: int

    @property
    def by_node(self) -> dict[str, float]:
        return self._totals(0)

    @property
    def by_phase(self) -> dict[str, float]:
        return self._totals(1)

    def _totals(self, position: int) -> dict[str, float]:
        totals: defaultdict[str, float] = defaultdict(float)
        for key, seconds in self.seconds.items():
            totals[key[position]] += seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def show(self) -> None:
        """Print the profile in the terminal."""
        from rich.console import Console

        from planner.report.terminal import table, text
        from planner.report.words import LEGEND, duration, label, size

        whole = sum(self.seconds.values()) or 1
        phases = table(f"A step takes {duration(self.step_seconds)}", "phase", "time>", "share>")
        for phase, seconds in self.by_phase.items():
            phases.add_row(label(phase), duration(seconds), f"{seconds / whole:.0%}")
        used = [phase for phase in LEGEND if phase in self.by_phase]
        nodes = table(
            "Slowest nodes, in ms", "node", "all>", *(label(phase).replace(" ", "\n") + ">" for phase in used)
        )
        for node, seconds in list(self.by_node.items())[:_SHOWN_NODES]:
            each = (seconds, *(self.seconds.get((node, phase)) for phase in used))
            nodes.add_row(text(node), *(f"{part * 1e3:,.2f}" if part else "" for part in each))
        memory = table("Peak memory", "", "size>")
        memory.add_row("planned", size(self.plan.peak_bytes))
        memory.add_row("measured", size(self.measured_bytes))
        memory.add_row("whole process", size(self.process_bytes))
        Console(highlight=False).print(phases, nodes, memory)


def profile(step: TrainStep, *args: Any, steps: int = 3, **kwargs: Any) -> Profile:
    """Call `step(*args, **kwargs)` once to warm up, once to measure memory, and `steps` more times to measure time.

    These are real steps, so they change the weights. Memory is measured fully only on a step that has not run yet:
    what its libraries took in earlier calls cannot be told from the rest of the process.
    """
    if steps < 1:
        raise ValueError(f"steps is {steps}, but at least one must run.")
    held = _held_bytes(step, args, kwargs)
    device = next(step.model.parameters()).device
    return_free_memory()
    before = _bytes_now(device)
    for _ in range(step.accumulate):
        step(*args, **kwargs)
    # By now the optimizer has its state, and whatever is swapped has moved out.
    with _watching(device) as samples:
        for _ in range(step.accumulate):
            step(*args, **kwargs)
    assert step.plan is not None

    spent: defaultdict[tuple[str, str], float] = defaultdict(float)

    @contextmanager
    def timed(op: Op) -> Iterator[None]:
        began = _clock(device)
        yield
        spent[op.node, op.added or op.phase] += (_clock(device) - began) / steps

    previous, step.observer = step.observer, timed
    try:
        began = _clock(device)
        for _ in range(steps):
            step(*args, **kwargs)
        seconds = (_clock(device) - began) / steps
    finally:
        step.observer = previous
    return Profile(step.plan, seconds, dict(spent), max(samples) - before + held, max(samples))


def _held_bytes(step: TrainStep, *batch: Any) -> int:
    """What is resident before measuring starts, and yet belongs to training."""
    states = list(step.optimizer.state.values())
    tensors = tree_leaves((list(step.model.parameters()), list(step.model.buffers()), states, batch))
    storages = [tensor.untyped_storage() for tensor in tensors if isinstance(tensor, torch.Tensor)]
    held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    if step.plan is None:
        return held
    return held + step.plan.arena_bytes - sum(t.nbytes for t in step.plan.tensors.values() if t.swapped)


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _bytes_now(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else resident_bytes()


@contextmanager
def _watching(device: torch.device) -> Iterator[list[int]]:
    """Samples of memory during the block. A thread takes them, so that it sees inside long kernels too."""
    samples, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            samples.append(_bytes_now(device))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()
        samples.append(_bytes_now(device))
