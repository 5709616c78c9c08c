"""TrainStep: forward, loss, backward and update from one plan."""

import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from nntorch.budget import Budget, parse_budget
from nntorch.distributed.calls import readiness, with_mean_totals, with_means
from nntorch.distributed.replicas import Replicas
from nntorch.errors import BudgetError, TraceError
from nntorch.partition.held import check_training, clip_grad_norm_, share_the_rest, trains_parts
from nntorch.program import Program, Ref
from nntorch.rewrites import rewrite
from nntorch.runtime.process import DeferredInterrupt
from nntorch.runtime.runner import Observer, Runner
from nntorch.runtime.session import Entry, Key, Session
from nntorch.runtime.swap import SwapFolder
from nntorch.trace.autograd import has_hooks
from nntorch.trace.batch import Batch, take_apart
from nntorch.trace.step import step_forward, step_results, trace_step
from nntorch.trace.tracing import Trace
from nntorch.updates import deferred
from nntorch.updates.fused import Updates, find_rule, fits_rule, structure, update_from_grads, with_updates
from nntorch.updates.rules import Rule
from planner import Plan


@dataclass(eq=False)
class _Step(Entry):
    #: The updates inside the plan. Without them, each gradient is summed into a total.
    updates: Updates | None = None
    totals: list[Ref] = field(default_factory=list)
    #: The positions, in the process group's layout, of the weights whose gradients the plan averages as it runs.
    averaged: frozenset[int] = frozenset()


class TrainStep:
    """One call does what this does in plain PyTorch, inside memory that is planned before the first:

        optimizer.zero_grad()
        loss = loss_fn(model(*inputs), target)
        loss.backward()
        optimizer.step()

    Without `loss_fn`, all arguments go to the model, which returns the loss, a tuple that begins with it, or a
    mapping or object with `loss`.

    Args:
        budget: bytes, a size such as "1.5GiB", "min", or None for the leanest of the fastest plans.
        swap_dir: a folder on disk for weights, optimizer state and saved activations. On a GPU only the activations
            are swapped, to pinned host memory.
        max_grad_norm: clip the joint norm of the gradients, as `clip_grad_norm_` does.
        accumulate: update on every n-th call, with the mean gradient.
        scaler: scales the loss for float16, and skips an update whose gradients overflowed.
        process_group: average the gradients over these ranks, all of which start from the weights of the first.
        poison: overwrite dead memory with NaN, which makes a fault in a plan or a kernel show.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loss_fn: Callable[..., Any] | None = None,
        *,
        budget: int | str | None = None,
        swap_dir: str | os.PathLike[str] | None = None,
        max_grad_norm: float | None = None,
        accumulate: int = 1,
        scaler: torch.amp.GradScaler | None = None,
        process_group: "dist.ProcessGroup | None" = None,
        poison: bool = False,
    ) -> None:
        if not isinstance(accumulate, int) or accumulate < 1:
            raise ValueError(f"accumulate is {accumulate!r}, but it must be a whole number of calls, at least 1.")
        if max_grad_norm is not None and not max_grad_norm >= 0:
            raise ValueError(f"max_grad_norm is {max_grad_norm!r}, but it must be at least 0, or None.")
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise ValueError(
                "The model is a DistributedDataParallel, whose hooks a plan never runs, so no gradient would be "
                "averaged. Pass model.module, and the group as process_group."
            )
        self.model, self.optimizer, self.loss_fn = model, optimizer, loss_fn
        self.max_grad_norm, self.accumulate = max_grad_norm, accumulate
        self.scaler = scaler
        #: The plan of the last call. None if that ran as plain PyTorch.
        self.plan: Plan | None = None
        #: If set, each step of the plan runs inside the context that this returns for it.
        self.observer: Observer | None = None
        swap = None if swap_dir is None else SwapFolder(swap_dir)
        self._session: Session[_Step] = Session(parse_budget(budget), swap, poison)
        self._lock = threading.Lock()
        self._accumulated = 0
        self._replicas = None if process_group is None else Replicas(process_group, model, optimizer)
        share_the_rest(model)

    @property
    def budget(self) -> Budget:
        return self._session.budget

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            if self._replicas is None:
                return self._call(args, kwargs)
            with DeferredInterrupt():
                return self._call_together(self._replicas, args, kwargs)

    def plan_for(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan for a batch, without running it or allocating its arena. Tensors may be on the meta device."""
        with self._lock:
            if self._replicas:
                self._replicas.choose_layout(self._weights())
            return self._entry(Batch(args, kwargs)).planned.plan

    def release(self) -> None:
        """Give back the arena until the next step, for example to validate within the same memory."""
        with self._lock:
            self._session.release()

    def _weights(self) -> list[Tensor]:
        return list({id(w): w for group in self.optimizer.param_groups for w in group["params"]}.values())

    @property
    def _updating(self) -> bool:
        return self._accumulated + 1 == self.accumulate

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        batch = Batch(args, kwargs)
        # A model that scales its loss may have to run a step again.
        repeat = getattr(type(self.model), "repeat_on_overflow", None)
        return repeat(self.model, lambda: self._step(batch)) if repeat else self._step(batch)

    def _call_together(self, replicas: Replicas, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        replicas.choose_layout(self._weights())
        updating, accumulated = self._updating, self._accumulated
        settings = {"accumulate": self.accumulate, "max_grad_norm": self.max_grad_norm, "a scaler": bool(self.scaler)}
        try:
            with replicas.call(updating, settings):
                return self._call(args, kwargs)
        except BaseException:
            # A call that fails still counts, or this rank's updates would no longer come with those of the others.
            if updating or not accumulated:
                self.optimizer.zero_grad()
            self._accumulated = (accumulated + 1) % self.accumulate
            raise

    def _key(self, batch: Batch) -> Key:
        """It begins with the batch's signature, the update rule, and whether any weight has hooks."""
        optimizer, rule = self.optimizer, find_rule(self.optimizer)
        hooked = any(has_hooks(weight) for group in optimizer.param_groups for weight in group["params"])
        owners = id(self.model), id(self.loss_fn), id(optimizer), self._replicas and self._replicas.layout
        options = self.max_grad_norm, self.accumulate, not self.scaler
        return batch.signature, rule, hooked, structure(optimizer, rule), owners, options

    def _entry(self, batch: Batch, wrong: Collection[_Step] = ()) -> _Step:
        _, rule, hooked, *_ = key = self._key(batch)

        def trace() -> Trace:
            how = {"scaled": self.scaler is not None, "frugal": self.budget is not None}
            return trace_step(self.model, self.loss_fn, self._weights(), batch, accumulate=self.accumulate, **how)

        return self._session.entry(key, trace, lambda traced: self._make(traced, rule, hooked), wrong)

    def _make(self, trace: Trace, rule: Rule | None, hooked: bool) -> _Step:
        check_training(self.model, self.optimizer, has_rule=rule is not None, scaled=self.scaler is not None)
        eager, trace.program = trace.program, rewrite(trace.program)
        plan = partial(self._plan, trace, eager, rule, hooked)
        # A bucket that travels while the next is computed takes memory, so a tight budget does without that.
        if self._replicas and isinstance(self.budget, int):
            with suppress(BudgetError):
                return plan(overlap=True)
        return plan(overlap=self.budget is None)

    def _plan(self, trace: Trace, eager: Program, rule: Rule | None, hooked: bool, overlap: bool) -> _Step:
        program, session, replicas = trace.program, self._session, self._replicas
        count = len(program.outputs) - len(trace.owners)
        gradients, program = [*program.outputs[count:]], replace(program, outputs=program.outputs[:count])
        owners = trace.owner_refs()
        weights = [owner for owner in trace.owners if isinstance(owner, Tensor)]
        held = trace.held(self.model)
        held["results"] = "activation", sum(ref.nbytes for ref in program.outputs)

        # Otherwise autograd has more to do with the gradients once the plan has run.
        final = not hooked and len(weights) == len(owners)
        fused = fits_rule(rule, owners[: len(weights)], program.device) and self.scaler is None
        inside, positions = fused and final and self.accumulate == 1, list[int]()
        # The joint norm of a partitioned network takes in the parts that other ranks hold.
        inside &= self.max_grad_norm is None or not trains_parts(self.model, weights)
        if replicas:
            layout = replicas.layout
            layout.planned_for = program.device
            positions = [layout.positions[id(weight)] for weight in weights]
            layout.order = layout.order or readiness(program, layout, dict(zip(positions, gradients, strict=False)))
            held |= replicas.held(set(positions), rule, staging=not final)
            # The joint norm takes in the gradients that only other ranks have.
            inside &= self.max_grad_norm is None or len(positions) == len(layout.weights)

        updates, totals = None, list[Ref]()
        if rule and inside:
            if replicas:
                own = dict(zip(positions, gradients, strict=True))
                program, means = with_means(program, replicas.exchange, layout, own, overlap)
                gradients = [means[position] for position in positions]
            updates = Updates(self.optimizer, rule, program.device)
            program = with_updates(
                program, [*zip(weights, owners, gradients, strict=True)], updates, self.max_grad_norm
            )
        else:
            program, totals = deferred.with_totals(program, [*zip(owners, gradients, strict=True)])
            if replicas and final:
                own = dict(zip(positions, totals, strict=True))
                program = with_mean_totals(program, replicas.exchange, layout, own, overlap)
            if not (fused and session.has_file_for(program.device)):
                held["optimizer:state"] = "optimizer_state", deferred.state_bytes(self.optimizer, rule, weights)
            if not fused:
                held["optimizer:scratch"] = "scratch", deferred.step_scratch_bytes(self.optimizer, weights)
        planned = session.plan(program, eager, held)
        return _Step(trace, planned, updates=updates, totals=totals, averaged=frozenset(positions if final else ()))

    def _step(self, batch: Batch) -> Any:
        if any(tensor.is_meta for tensor in batch.tensors):
            raise TraceError("The batch is on the meta device, which has no data to train on. Use plan_for with it.")
        self._session.swap_weights(self.model.parameters())
        admitted = self._session.admits(batch, self.model.training, self._key)
        if self._replicas and not self._replicas.layout.settled:
            if admitted:
                self._entry(batch)  # Its trace proposes the order of the buckets.
            self._replicas.settle()
        if not admitted:
            self.plan = None
            return self._step_deferred(partial(self._backward_plain, batch))
        return self._session.attempt(partial(self._entry, batch), batch, partial(self._step_planned, batch))

    def _step_planned(self, batch: Batch, entry: _Step) -> Any:
        try:
            runner = self._bound(entry)
            self.plan = entry.planned.plan
            if entry.updates is None:
                return self._step_deferred(partial(self._backward_planned, entry, runner, batch))
            if self._replicas:
                return self._step_averaged(self._replicas, entry, entry.updates, runner, batch)
            with DeferredInterrupt(), entry.updates:
                return self._run(entry, runner, batch)
        except BaseException:
            if entry.updates is not None:
                entry.updates.discard_unused_state()
            raise

    def _step_averaged(self, replicas: Replicas, entry: _Step, updates: Updates, runner: Runner, batch: Batch) -> Any:
        """The plan updates the weights that this rank's loss reaches. Any that only others reach get a `.grad`."""
        incomplete = len(entry.averaged) < len(replicas.layout.weights)
        if incomplete:
            self.optimizer.zero_grad()
        replicas.begin()
        replicas.open(planned=entry.averaged)
        with updates:
            result = self._run(entry, runner, batch)
        replicas.finish()
        if incomplete and replicas.grads():
            self._update_from_grads()
            self.optimizer.zero_grad()
        return result

    def _bound(self, entry: _Step) -> Runner:
        updates, swapped = entry.updates, entry.planned.swapped
        runner = next(iter(entry.runners.values()), None)
        if runner is None or (updates and not (updates.is_current() and runner.state.same_data())):
            entry.runners.clear()
            runner = None
            if entry.trace.lacks_data:
                raise TraceError(
                    "The model is on the meta device, so it has no weights to train. Use plan_for with it."
                )
            state = dict(updates.state()) if updates else {}
            regions = self._session.swap_out({storage: state.get(storage, storage.tensor) for storage in swapped})
            del state
            if updates:
                updates.adopt_state(regions)
        runner = None  # It may be bound to a pool that is about to be given back.
        return self._session.runner(entry)

    def _run(self, entry: _Step, runner: Runner, batch: Batch) -> Any:
        try:
            runner.supply(entry.trace.inputs, runner.aliases.separated(entry.trace.inputs, batch.tensors))
            runner.run(observer=self.observer)
            results = runner.read(entry.planned.program.outputs)
        finally:
            runner.forget()
        entry.trace.guard.commit()
        return entry.trace.results.fill(results)

    def _backward_planned(self, entry: _Step, runner: Runner, batch: Batch) -> Any:
        owners = [batch.tensors[owner] if isinstance(owner, int) else owner for owner in entry.trace.owners]
        totals = [deferred.total_for(owner, ref) for owner, ref in zip(owners, entry.totals, strict=True)]
        if self._replicas and entry.averaged and self._updating:
            self._replicas.open_totals(owners, totals)
        runner.supply(entry.totals, totals)
        for seed in entry.trace.seeds:
            runner.supply([seed], [self._scaled(torch.ones(seed.shape, device=seed.device)).to(seed.dtype)])
        result = self._run(entry, runner, batch)
        deferred.deliver(owners, totals)
        return result

    def _backward_plain(self, batch: Batch) -> Any:
        with torch.enable_grad():
            tensors, results = take_apart(
                step_results(step_forward(self.model, self.loss_fn, batch.args, batch.kwargs))
            )
            leaves = [tensor for tensor in (*self._weights(), *batch.tensors) if tensor.requires_grad]
            loss = self._scaled(tensors[0] / self.accumulate)
        with torch.autocast(loss.device.type, enabled=False):
            # Naming the leaves keeps other weights from collecting gradients, but would cut off an input's graph.
            loss.backward(inputs=leaves if all(tensor.is_leaf for tensor in leaves) else None)
        return results.fill([tensor.detach() for tensor in tensors])

    def _scaled(self, loss: Tensor) -> Tensor:
        return loss if self.scaler is None else self.scaler.scale(loss)

    def _update_from_grads(self) -> None:
        with _changing_weights():
            if self.scaler is not None:
                self.scaler.step(self.optimizer)
                self.scaler.update()
            elif rule := find_rule(self.optimizer):
                update_from_grads(self.optimizer, rule, self._session.swap_out if self._session.swap else None)
            else:
                self.optimizer.step()

    def _step_deferred(self, add_gradients: Callable[[], Any]) -> Any:
        results: list[Any] = []
        optimizer, scaler, updates = self.optimizer, self.scaler, self._updating
        replicas = self._replicas if updates else None

        def backward() -> Tensor:
            if not self._accumulated:
                optimizer.zero_grad()
            if replicas:
                replicas.begin(evaluation=len(results))
            results.append(add_gradients())
            if replicas:
                replicas.finish()
            if self.max_grad_norm is not None and updates:
                if scaler is not None:
                    scaler.unscale_(optimizer)
                clip_grad_norm_(self.model, self._weights(), self.max_grad_norm)
            loss = results[-1][0] if isinstance(results[-1], tuple) else results[-1]
            return replicas.mean(loss) if replicas and deferred.needs_closure(optimizer) else loss

        with DeferredInterrupt():
            if deferred.needs_closure(optimizer):
                if self.accumulate > 1 or scaler is not None:
                    cannot = "accumulate" if scaler is None else "use a scaler"
                    raise ValueError(f"{type(optimizer).__name__} runs the step again, so it cannot {cannot}.")
                with _changing_weights(lambda: bool(results)):
                    optimizer.step(backward)  # type: ignore[arg-type]
            else:
                backward()
                if updates:
                    self._update_from_grads()
            self._accumulated = (self._accumulated + 1) % self.accumulate
            if not self._accumulated:
                optimizer.zero_grad()
        return results[0]


@contextmanager
def _changing_weights(begun: Callable[[], bool] = lambda: True) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if begun():
            error.add_note("Some weights may have been updated and others not: restore a checkpoint.")
        raise
