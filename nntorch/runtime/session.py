"""The plans of one model: which of them is valid for a call, and the pools and swap folder that they share."""

import logging
import math
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from nntorch.budget import Budget, Planned, plan_program
from nntorch.guards import Guard
from nntorch.program import Program, Storage
from nntorch.runtime import footprint, headroom, pinned
from nntorch.runtime.admission import Admission
from nntorch.runtime.pools import Lease, Pools
from nntorch.runtime.process import return_free_memory, tidying
from nntorch.runtime.rewind import Rewind
from nntorch.runtime.runner import Runner, Snapshot
from nntorch.runtime.swap import SWAP_FROM, Region, SwapFolder, has_aliases
from nntorch.trace.batch import Batch, Shape
from nntorch.trace.tracing import Trace
from nntorch.trace.values import OtherBranch
from planner.pool import Pool
from planner.records import Role

log = logging.getLogger("nntorch")

#: Plans are dropped, least recently used first, beyond this many or beyond this many calls in all.
_MAX_PLANS, _MAX_CALLS = 64, 12_000
#: Without a budget, so many stay whatever their size. A plan that is not bound holds about so much for each call.
_ALWAYS_KEPT, _CALL_BYTES = 8, 6 << 10
#: Collecting the garbage of the whole process takes as long as tracing a small model.
_TRACES_PER_FULL_COLLECTION = 16
#: How many states of the model one plan is remembered to be right for, and how many branches a call tries.
_MAX_GUARDS, _MAX_BRANCHES = 4, 8
#: So many traces in a row for one batch shape mean that something changes at every step.
_RETRACES_TO_WARN = 8
#: Without a budget, a shape runs as plain PyTorch if it is expected to take at most this share of the free memory.
_COMFORTABLE = 2 / 3
#: A trace sets torch's global module hooks, which the guards of every other model watch.
_TRACING = threading.RLock()

#: A batch's signature, followed by whatever else a plan is made for.
Key = tuple[Any, ...]


@dataclass(eq=False)
class Entry:
    trace: Trace
    #: The plan in use.
    planned: Planned
    #: By the id of a `Planned`, and the pool.
    runners: dict[tuple[int, Pool], Runner] = field(default_factory=dict, kw_only=True)
    snapshot: Snapshot | None = field(default=None, kw_only=True)
    #: Other states of the model that gave the same program.
    guards: list[tuple[Guard, Shape]] = field(default_factory=list, kw_only=True)
    #: A bound on what the traced calls allocate as plain PyTorch.
    allocated: float = field(default=math.inf, kw_only=True)

    @property
    def size(self) -> int:
        return len(self.planned.program.calls)

    def is_valid(self) -> bool:
        """Whether the plan is what tracing would give now. If only the data of weights has moved, it is unbound."""
        if self.snapshot is not None and not self.snapshot.same_data():
            self.unbind()
        if self.snapshot is None:
            if not self.trace.still_describes():
                return False
            self.snapshot = Snapshot(self.trace.tensors)
        if not self.trace.same_trainability():
            return False
        if self.trace.guard.holds():
            return True
        holding = next((index for index, (guard, _) in enumerate(self.guards) if guard.holds()), None)
        if holding is not None:
            self.adopt(*self.guards.pop(holding))
        return holding is not None

    def adopt(self, guard: Guard, results: Shape) -> None:
        self.guards = [(self.trace.guard, self.trace.results), *self.guards][: _MAX_GUARDS - 1]
        self.trace.guard, self.trace.results = guard, results

    def unbind(self) -> None:
        self.runners.clear()
        self.snapshot = None


E = TypeVar("E", bound=Entry)
T = TypeVar("T", bound=Trace)
R = TypeVar("R")


class Session(Generic[E]):
    def __init__(self, budget: Budget, swap: SwapFolder | None, poison: bool) -> None:
        self.budget, self.swap, self._poison = budget, swap, poison
        self.pools = Pools(self._forget_pool)
        self._entries: dict[Key, list[E]] = {}
        #: The last item of `_entries`, which are in order of use.
        self._latest: tuple[Key, list[E]] | None = None
        self._admissions: defaultdict[Hashable, Admission] = defaultdict(Admission)
        self._traces, self._retraces, self._retraced = 0, 0, False
        #: Under a budget, it is set while the allocator may hold blocks from steps that ran as plain PyTorch.
        self._growth: headroom.Growth | None = None
        #: The bound on the working memory of the last call that ran plainly under a budget.
        self.plain_bytes = 0
        self._started = False

    def admits(self, batch: Batch, mode: Hashable, key: Callable[[Batch], Key] | None = None) -> bool:
        """Whether the batch runs from a plan. A rare shape does not, if there is room for it to run without one.

        `key` gives the key of the batch's entry.
        """
        if self.budget == "min" or self.swap is not None:
            return True
        admission = self._admissions[mode]
        if not admission.admits(batch.sizes):
            has_room = self._within_free_memory if self.budget is None else self._within_budget
            if has_room(key(batch) if key else (batch.signature,)):
                log.info("Running as plain PyTorch, because these shapes are rare so far: %s", batch.sizes)
                return False
            admission.admitted.add(batch.sizes)
        return True

    def _alike(self, key: Key) -> list[tuple[Key, E]]:
        """The entries whose keys differ from this one only in the batch."""
        return [
            (its, entry) for its, entries in self._entries.items() if its[1 : len(key)] == key[1:] for entry in entries
        ]

    def _within_free_memory(self, key: Key) -> bool:
        known = [(its[0][0], entry.planned) for its, entry in self._alike(key)]
        needs = [footprint.estimated_bytes(planned.plan, sizes, key[0][0]) for sizes, planned in known]
        return bool(known) and min(needs) <= _COMFORTABLE * headroom.free_bytes(known[0][1].program.device)

    def _within_budget(self, key: Key) -> bool:
        """Whether the trace of a larger batch shows that this one fits. If so, room is made for it."""
        assert isinstance(self.budget, int)
        # A plain forward could take the room that the next one needs for its arena.
        if self.pools.several or self.pools.leases or len(key) == 1:
            return False
        sizes, form, _ = key[0]
        larger = [(its, e) for its, e in self._alike(key) if its[0][1] == form and footprint.covers(its[0][0], sizes)]
        for its, entry in sorted(larger, key=lambda pair: pair[1].allocated):
            # A model may treat short inputs in another way, which takes more.
            smaller = (e for others, e in self._alike(key) if footprint.covers(its[0][0], others[0][0]))
            allocated = max(other.allocated for other in smaller)
            if (spare := self.budget - entry.planned.plan.peak_bytes - allocated) >= 0 and entry.is_valid():
                self._use(its)
                self._shed(entry.planned.program.device, spare)
                self.plain_bytes = int(allocated)
                return True
        return False

    def _shed(self, device: torch.device, spare: float) -> None:
        """Give back the pools and the allocator's spare blocks, if they have grown to more than `spare` bytes."""
        if self._growth is None or self._growth.nbytes() > spare:
            self.pools.drop_free()
            self._growth = headroom.Growth(device)

    def _use(self, key: Key) -> list[E]:
        if self._latest is None or self._latest[0] != key:
            self._entries[key] = self._entries.pop(key, [])
            self._latest = key, self._entries[key]
        return self._latest[1]

    def entry(self, key: Key, trace: Callable[[], T], plan: Callable[[T], E], wrong: Collection[E] = ()) -> E:
        """A valid entry other than those in `wrong`, made if there is none."""
        variants = self._use(key)
        if entry := _valid(variants, wrong):
            return entry
        with _TRACING:
            if entry := _valid(variants, wrong):  # Another thread's trace was all that had changed.
                return entry
            if variants:
                branch = "a tensor value that the forward branches on"
                changed = branch if wrong else variants[-1].trace.guard.changed()
                self._report(changed or "a weight's shape, type, device or requires_grad")
            self.make_room()
            self._traces += 1
            with tidying(everything=self._traces % _TRACES_PER_FULL_COLLECTION == 1):
                return self._made(key, variants, trace(), plan)

    def _made(self, key: Key, variants: list[E], traced: T, plan: Callable[[T], E]) -> E:
        for entry in variants:
            if entry.trace.fingerprint == traced.fingerprint:
                entry.adopt(traced.guard, traced.results)
                return entry
        self._evict(key)
        allocated = footprint.allocated_bytes(traced)
        entry = plan(traced)
        entry.allocated = allocated
        self._entries.setdefault(key, variants).append(entry)
        return entry

    def plan(self, program: Program, eager: Program, held: Mapping[str, tuple[Role, int]]) -> Planned:
        swapped = self._swappable(program)
        return plan_program(program, self.budget, eager=eager, held=held, swapped=swapped, started=self._started)

    def attempt(self, find: Callable[[Collection[E]], E], batch: Batch, run: Callable[[E], R]) -> R:
        """Run an entry. If a value that it branches on comes out otherwise, undo the run and find another."""
        wrong: list[E] = []
        self._retraces, self._retraced = self._retraces if self._retraced else 0, False
        while (entry := find(wrong)).trace.branches:
            rewind = Rewind(entry.trace, batch.tensors)
            try:
                return run(entry)
            except OtherBranch:
                rewind.restore()
                # If a trace of this very batch takes the wrong branch, then rounding decides it.
                if entry in wrong or len(wrong) == _MAX_BRANCHES:
                    raise
                wrong.append(entry)
        return run(entry)

    def make_room(self) -> None:
        """Stale bindings hold the data that weights had before, and planning needs room of its own."""
        for entry in self._all():
            if entry.snapshot is not None and not entry.snapshot.same_data():
                entry.unbind()
        if self.budget is not None:
            self.pools.drop_free()
            self._trim()

    def _trim(self) -> None:
        if self._growth is not None:
            self._growth.trim()
            self._growth = None

    def release(self) -> None:
        """Give back the pools that no forward is waiting on. The plans stay, and the next call binds one again."""
        self.pools.drop_free()
        return_free_memory()

    def runner(self, entry: E, lease: Lease | None = None) -> Runner:
        """The entry's plan, bound to a pool that nothing else is using. A lease keeps it so for as long as it lives."""
        planned, self._started = entry.planned, True
        if self._growth is not None and self._growth.nbytes() > (planned.plan.budget or 0) - planned.plan.peak_bytes:
            self._trim()
        pool = self.pools.take(planned.plan, planned.program.device, lease)
        if (key := (id(planned), pool)) not in entry.runners:
            entry.snapshot = Snapshot(entry.trace.tensors)
            entry.runners[key] = Runner(planned, pool, self.swap, self._poison)
        return entry.runners[key]

    def has_file_for(self, device: torch.device) -> bool:
        """Whether weights and optimizer state on the device go to the file. A GPU's kernels cannot read one."""
        return self.swap is not None and not pinned.swaps_to_host(device)

    def _swappable(self, program: Program) -> set[Storage] | None:
        """The weights and optimizer state that go to the file. None if there is no swapping at all."""
        if self.swap is None:
            return None
        if not self.has_file_for(program.device):
            return set()
        if program.device.type != "cpu":
            raise ValueError(f"swap_dir needs the CPU or CUDA, but the model is on {program.device}. Leave it out.")
        storages = {ref.storage for call in program.calls for ref in call.inputs}
        large = {storage for storage in storages if storage.nbytes >= SWAP_FROM and not storage.late}
        return {s for s in large if s.role == "optimizer_state" or (s.role == "weight" and _fills_storage(s.tensor))}

    def swap_weights(self, weights: Iterable[Tensor]) -> None:
        """Move weights out before the first plan is made, so that planning does not come on top of them."""
        if self.swap is not None and not self._entries:
            # Only a trace can tell which other tensors have to move with a weight.
            large = (w for w in weights if w.is_cpu and w.nbytes >= SWAP_FROM and not has_aliases(w))
            self.swap_out({Storage(w.nbytes, w.device, "weight", w): w for w in large if _fills_storage(w)})

    def swap_out(self, tensors: Mapping[Storage, Tensor | None]) -> dict[Storage, Region]:
        """Move those that are weights to the file, and return room there for the rest. All is reserved first."""
        absent = [s for s, t in tensors.items() if self.has_file_for(s.device) and (t is None or not Region.holding(t))]
        regions = dict(zip(absent, self.swap.reserve([s.nbytes for s in absent]) if self.swap else (), strict=True))
        for storage in absent:
            if storage.role == "weight" and storage.tensor is not None:
                for entry in self._all():
                    entry.unbind()
                regions.pop(storage).house(storage.tensor, (t for e in self._all() for t in e.trace.tensors))
        if absent:
            return_free_memory()
        return regions

    def _all(self) -> list[E]:
        return [entry for variants in self._entries.values() for entry in variants]

    def _forget_pool(self, pool: Pool) -> None:
        for entry in self._all():
            entry.runners = {key: runner for key, runner in entry.runners.items() if key[1] is not pool}

    def _evict(self, needed: Key) -> None:
        while len(kept := self._all()) > (_ALWAYS_KEPT if self.budget is None else 1):
            if len(kept) < _MAX_PLANS and sum(entry.size for entry in kept) < self._calls_to_keep(kept):
                break
            next(variants for variants in self._entries.values() if variants).pop(0).unbind()
        unplanned = {key[0][0] for key in self._entries}
        self._entries = {key: variants for key, variants in self._entries.items() if variants}
        for sizes in unplanned - {key[0][0] for key in (needed, *self._entries)}:
            for admission in self._admissions.values():
                admission.forget(sizes)
        self._latest = None

    def _calls_to_keep(self, kept: Collection[E]) -> float:
        if self.budget is None:
            return _MAX_CALLS
        # The allowance for the runtime has room for few plans, and a budget that is not used up for more.
        peak = max(entry.planned.plan.peak_bytes for entry in kept)
        spare = self.budget - peak if isinstance(self.budget, int) and not self.pools.several else 0
        return _MAX_CALLS / 4 + spare / 4 / _CALL_BYTES

    def _report(self, change: str) -> None:
        log.info("Planning again, because this changed: %s", change)
        self._retraces, self._retraced = self._retraces + 1, True
        if self._retraces == _RETRACES_TO_WARN:
            advice = "Keep a value that changes at every step in a tensor, or pass it as a tensor argument."
            warnings.warn(f"Every step is being planned again, because this changes: {change}. {advice}", stacklevel=5)


def _valid(variants: Sequence[E], wrong: Collection[E]) -> E | None:
    for entry in reversed(variants) if len(wrong) < _MAX_BRANCHES else ():
        if entry not in wrong and entry.is_valid():
            return entry
    return None


def _fills_storage(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.nbytes == tensor.untyped_storage().nbytes() and not tensor.storage_offset()
