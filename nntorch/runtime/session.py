"""The plans of one model: which of them is valid for a call, and the pool and swap folder that they share."""

import logging
import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from nntorch.budget import Budget, Planned
from nntorch.machine import MIB
from nntorch.program import Program, Storage
from nntorch.runtime.process import return_free_memory
from nntorch.runtime.runner import Runner, Snapshot
from nntorch.runtime.swap import Region, SwapFolder
from nntorch.trace.step import Trace
from planner.pool import Pool

log = logging.getLogger("nntorch")

#: Plans are dropped, least recently used first, beyond this many or beyond this many calls in all.
_MAX_PLANS, _MAX_CALLS = 64, 12_000
#: So many plans in a row for one batch shape mean that something changes at every step.
_RETRACES_TO_WARN = 8
#: Smaller tensors stay in memory, since each costs system calls at every use.
_SWAP_FROM = MIB // 4


@dataclass(eq=False)
class Entry:
    trace: Trace
    planned: Planned
    runner: Runner | None = None
    snapshot: Snapshot | None = None

    def is_valid(self) -> bool:
        """Whether the plan is what tracing would give now. If only the data of weights has moved, it is unbound."""
        if self.snapshot is not None and not self.snapshot.same_data():
            self.unbind()
        if self.snapshot is None:
            if not self.trace.still_describes():
                return False
            self.snapshot = Snapshot([tensor for tensor, _ in self.trace.touched])
        return self.trace.same_trainability() and self.trace.guard.holds()

    def unbind(self) -> None:
        self.runner = self.snapshot = None


E = TypeVar("E", bound=Entry)


class Session(Generic[E]):
    def __init__(self, budget: Budget, swap: SwapFolder | None, poison: bool) -> None:
        self.budget, self.swap, self._poison = budget, swap, poison
        self._entries: dict[Hashable, list[E]] = {}
        self._pool: Pool | None = None
        self._retraces = 0

    def entry(self, key: Hashable, make: Callable[[], E]) -> E:
        variants = self._entries[key] = self._entries.pop(key, [])
        for entry in reversed(variants):
            if entry.is_valid():
                self._retraces = 0
                return entry
        if variants:
            self._report(variants[-1].trace.guard.changed() or "a weight's shape, type, device or requires_grad")
        # Stale bindings hold the data that weights had before, and planning needs room of its own.
        for other in self._all():
            if self.budget is not None or (other.snapshot is not None and not other.snapshot.same_data()):
                other.unbind()
        if self.budget is not None:
            self._pool = None
        self._evict()
        entry = make()
        self._entries.setdefault(key, variants).append(entry)
        return_free_memory()
        return entry

    def runner(self, entry: E) -> Runner:
        plan, device = entry.planned.plan, entry.planned.program.device
        spare = self._pool.nbytes - plan.arena_bytes if self._pool and self._pool.device == device else -1
        if spare < 0 or (plan.budget is not None and plan.peak_bytes + spare > plan.budget):
            for other in self._all():
                other.runner = None
            self._pool = None
            if device.type == "cuda":
                torch.cuda.empty_cache()
            with torch.inference_mode():
                self._pool = Pool(plan.arena_bytes, device)
        if entry.runner is None:
            assert self._pool is not None
            entry.snapshot = Snapshot([tensor for tensor, _ in entry.trace.touched])
            entry.runner = Runner(entry.planned, self._pool, self.swap, self._poison)
        return entry.runner

    def swappable(self, program: Program) -> set[Storage] | None:
        """The weights and optimizer state that go to the file. None if there is no swapping at all."""
        if self.swap is None:
            return None
        if program.device.type != "cpu":
            raise ValueError(f"swap_dir works on the CPU, but the model is on {program.device}. Use a budget alone.")
        storages = {ref.storage for call in program.calls for ref in call.inputs}
        large = {storage for storage in storages if storage.nbytes >= _SWAP_FROM and not storage.late}
        return {s for s in large if s.role == "optimizer_state" or (s.role == "weight" and _fills_storage(s.tensor))}

    def swap_out(self, tensors: Mapping[Storage, Tensor | None]) -> dict[Storage, Region]:
        """Move those that are weights to the file, and return room there for the rest. All is reserved first."""
        absent = [storage for storage, tensor in tensors.items() if tensor is None or Region.holding(tensor) is None]
        regions = dict(zip(absent, self.swap.reserve([s.nbytes for s in absent]) if self.swap else (), strict=True))
        for storage in absent:
            if storage.role == "weight" and storage.tensor is not None:
                for entry in self._all():
                    entry.unbind()
                storage.tensor.data = regions.pop(storage).take(storage.tensor)
        if absent:
            return_free_memory()
        return regions

    def _all(self) -> list[E]:
        return [entry for variants in self._entries.values() for entry in variants]

    def _evict(self) -> None:
        # Under a budget, the allowance for the runtime has room for few plans.
        most = _MAX_CALLS if self.budget is None else _MAX_CALLS // 4
        while len(kept := self._all()) > 1:
            if len(kept) < _MAX_PLANS and sum(len(entry.planned.program.calls) for entry in kept) < most:
                break
            next(variants for variants in self._entries.values() if variants).pop(0)
        self._entries = {key: variants for key, variants in self._entries.items() if variants}

    def _report(self, change: str) -> None:
        log.info("Planning again, because this changed: %s", change)
        self._retraces += 1
        if self._retraces == _RETRACES_TO_WARN:
            advice = "Keep a value that changes at every step in a tensor, or pass it as a tensor argument."
            warnings.warn(f"Every step is being planned again, because this changes: {change}. {advice}", stacklevel=5)


def _fills_storage(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.nbytes == tensor.untyped_storage().nbytes() and not tensor.storage_offset()
