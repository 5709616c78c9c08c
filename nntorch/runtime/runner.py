"""Run a bound plan."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import groupby

import torch
from torch import Tensor

from nntorch.budget import Planned
from nntorch.ops.table import Thunk
from nntorch.partition.team import teams_of
from nntorch.program import Ref, Storage
from nntorch.runtime.aliases import Aliases
from nntorch.runtime.binder import Binder
from nntorch.runtime.swap import SwapFolder
from nntorch.trace.autograd import inference_mode, shadow
from planner import Op
from planner.pool import Pool

#: Called with each step of a plan; the step runs inside the context that it returns.
Observer = Callable[[Op], AbstractContextManager[object]]


class Runner:
    """A plan bound to one pool, and to the data that the user's tensors have now."""

    def __init__(self, planned: Planned, pool: Pool, swap: SwapFolder | None, poison: bool) -> None:
        self.plan = planned.plan
        with torch.inference_mode():
            self._binder = binder = Binder(planned, pool, swap=swap, poison=poison)
            self._staged: dict[Storage, Tensor] = {}
        self._segments: dict[int, list[Thunk]] = {}
        for segment, steps in groupby(
            zip(self.plan.steps, binder.calls, strict=True), key=lambda pair: pair[0].segment
        ):
            self._segments[segment] = [thunk for _, calls in steps for thunk in calls]
        self._outputs = {ref: binder.tensor(ref) for ref in planned.program.outputs if not ref.storage.late}
        self._device = planned.program.device
        self._device_type = self._device.type
        self._mutated = [s for unit in planned.units.values() for s in unit.mutates if s.external]
        told = {ref.storage for call in planned.program.calls if not call.kernel.unversioned for ref in call.mutated}
        self._versioned = [
            storage.tensor if storage in told else shadow(storage.tensor)
            for storage in self._mutated
            if storage.tensor is not None and storage.role != "optimizer_state"
        ]
        self._mutated = [storage for storage in self._mutated if storage.late]
        self.state = Snapshot([s.tensor for s in planned.names if s.role == "optimizer_state" and s.tensor is not None])
        self.aliases = Aliases(planned.program)
        self._teams = teams_of(planned.program.calls)

    def supply(self, refs: Iterable[Ref], tensors: Iterable[Tensor]) -> None:
        """Give the tensors that late storages stand for in the next run."""
        binder = self._binder
        for ref, tensor in zip(refs, tensors, strict=True):
            binder.late[ref.storage] = tensor
            if ref.storage in binder.staged:
                target = self._staged.get(ref.storage)
                if target is None:
                    with torch.inference_mode(False):  # A later call may come from outside it.
                        target = self._staged[ref.storage] = binder.tensor(ref if ref.dense else _extent(ref))
                source = tensor.detach() if tensor.requires_grad else tensor
                alike = source.shape == target.shape == ref.shape
                target.copy_(source if alike else source.as_strided(target.shape, target.stride()))

    def run(self, segment: int = 0, observer: Observer | None = None) -> None:
        if observer is None and torch.autograd._profiler_enabled():
            observer = _label
        if torch.is_autocast_enabled(self._device_type):  # The casts are in the plan already.
            with torch.autocast(self._device_type, enabled=False):
                return self.run(segment, observer)
        try:
            with inference_mode(), self._binder.swapping:
                if observer is not None:
                    self._run_observed(segment, observer)
                else:
                    self._run_plain(segment)
        except BaseException as error:
            for team in self._teams:
                team.fail(error)
            raise
        finally:
            if self._versioned:
                torch.autograd.graph.increment_version(self._versioned)
            if self._mutated:
                late = self._binder.late
                torch.autograd.graph.increment_version([late[s] for s in self._mutated if s in late])

    def read(self, refs: Sequence[Ref]) -> list[Tensor]:
        """Outputs, as tensors that own their memory."""
        return [(self._outputs[ref] if ref in self._outputs else self._binder.tensor(ref)).clone() for ref in refs]

    def forget(self) -> None:
        """Let go of the tensors that were supplied."""
        self._binder.late.clear()

    def _run_plain(self, segment: int) -> None:
        thunks = iter(self._segments.get(segment, ()))
        try:
            for thunk in thunks:
                thunk()
        except BaseException as error:
            self._explain(error, segment, len(self._segments[segment]) - sum(1 for _ in thunks))
            raise

    def _run_observed(self, segment: int, observer: Observer) -> None:
        started = 0
        try:
            for step, calls in zip(self.plan.steps, self._binder.calls, strict=True):
                if step.segment == segment:
                    started += len(calls)
                    with observer(step):
                        for thunk in calls:
                            thunk()
        except BaseException as error:
            self._explain(error, segment, started)
            raise

    def _explain(self, error: BaseException, segment: int, started: int) -> None:
        changed = False
        for step, calls in zip(self.plan.steps, self._binder.calls, strict=True):
            started -= len(calls) if step.segment == segment else 0
            changed |= step.phase == "apply_gradient" or "update" in step.kernel.split("+")
            if started <= 0:
                state = (
                    "Some weights were updated and others not: restore a checkpoint."
                    if changed
                    else "No weight changed."
                )
                error.add_note(f"In {step.kernel} of node {step.node!r} ({step.source or step.phase}). {state}")
                return


def _extent(ref: Ref) -> Ref:
    """All of the storage, gaps included. A tensor that overlaps itself cannot be copied into."""
    return ref._replace(shape=(ref.storage.nbytes // ref.dtype.itemsize,), strides=(1,))


def _label(step: Op) -> AbstractContextManager[object]:
    return torch.profiler.record_function(f"{step.node} [{step.added or step.phase}]")


class Snapshot:
    """The user's tensors as they are now, to tell quickly whether one has been given other data."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._aliases = [tensor.detach() for tensor in tensors]

    def same_data(self) -> bool:
        try:
            return all(map(Tensor.is_set_to, self._tensors, self._aliases))
        except RuntimeError:  # One has moved to another device.
            return False
