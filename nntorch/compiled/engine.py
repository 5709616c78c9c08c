"""What a compiled model does when it is called: find the plan, run its forward, and leave a node for autograd."""

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nntorch.budget import Budget, Planned
from nntorch.compiled.invocation import Invocation
from nntorch.compiled.programs import Handover, segments
from nntorch.errors import TraceError
from nntorch.program import Ref, Storage
from nntorch.runtime.pools import Lease
from nntorch.runtime.process import return_free_memory
from nntorch.runtime.runner import Runner
from nntorch.runtime.session import Entry, Key, Session
from nntorch.runtime.swap import SwapFolder
from nntorch.trace import autograd
from nntorch.trace.batch import Batch, take_apart
from nntorch.trace.forward import BACKWARD, ForwardTrace, trace_forward
from nntorch.trace.recorder import is_recording
from planner import Plan


@dataclass(frozen=True)
class Variant:
    """The plan for one set of outputs that get a gradient."""

    used: int
    planned: Planned
    results: Sequence[Ref]
    handovers: list[Handover]
    cloned: dict[int, Ref]
    #: What its backward reads, recomputation included.
    rereads: frozenset[Storage]
    #: The positions of the inputs among those.
    reread_inputs: list[int]
    #: What a forward holds besides its arena.
    nbytes: int


@dataclass(eq=False)
class Forward(Entry):
    trace: ForwardTrace
    variants: dict[int, Variant] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self.trace.program.calls) + sum(len(each.planned.program.calls) for each in self.variants.values())


class Engine:
    def __init__(self, model: nn.Module, budget: Budget, swap_dir: str | os.PathLike[str] | None, poison: bool) -> None:
        self.model, self.options = model, {"budget": budget, "swap_dir": swap_dir, "poison": poison}
        #: The plan of the last call. None if that ran as plain PyTorch.
        self.plan: Plan | None = None
        self.session: Session[Forward] = Session(budget, None if swap_dir is None else SwapFolder(swap_dir), poison)
        self.lock = threading.RLock()
        #: The outputs that got a gradient last time, by train mode and the positions of those that can get one.
        self._used: dict[Hashable, int] = {}
        #: Once gradients exist, they take memory during validation too.
        self._gradient_bytes = 0
        #: The types of arguments, such as caches, that the forward was found to change.
        self._stateful: set[frozenset[type]] = set()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_recording():  # It is part of a larger model, which gets the plan.
            return self.model.forward(*args, **kwargs)
        if autograd.is_transformed():
            raise TraceError(
                "A plan has no rules for torch.func transforms or forward-mode derivatives. Apply them to the model "
                "that was given to nntorch.compile, which shares the weights."
            )
        batch, differentiating, session = Batch(args, kwargs), torch.is_grad_enabled(), self.session
        if batch.kinds and not differentiating and batch.kinds in self._stateful:
            return self._plain(batch)
        trace = partial(trace_forward, self.model, batch, session.budget is not None)
        admits: Callable[..., bool] = session.admits
        find = partial(session.entry, self._key(batch), trace, self._new_entry)
        if torch.is_inference_mode_enabled():
            # Inference mode hides how torch's ops are made of simpler ones, so it shares the plan of no_grad.
            admits, find = partial(_under_no_grad, admits), partial(_under_no_grad, find)
        with self.lock:
            try:
                if admits(batch, (differentiating, self.model.training), self._key):
                    return session.attempt(find, batch, partial(self._run, batch.tensors))
            except TraceError:
                # Generating text calls the model with a cache that grows, which no plan could follow.
                if differentiating or not batch.kinds or session.budget is not None:
                    raise
                self._stateful.add(batch.kinds)
        return self._plain(batch)

    def _key(self, batch: Batch) -> Key:
        differentiating = torch.is_grad_enabled()
        return batch.signature, differentiating, 0 if differentiating and self.model.training else self._gradient_bytes

    def _plain(self, batch: Batch) -> Any:
        self.plan = None
        returned = self.model.forward(*batch.args, **batch.kwargs)
        if self.session.budget is not None:
            self.session.pools.enter(lease := Lease(self.session.plain_bytes))
            autograd.hold_until_backward(take_apart(returned)[0], lease)
        return returned

    def _new_entry(self, trace: ForwardTrace) -> Forward:
        variant = self._variant(trace, self.expected(trace))
        return Forward(trace, variant.planned, {variant.used: variant})

    def expected(self, trace: ForwardTrace) -> int:
        """The outputs that are likely to get a gradient. A wrong guess costs one more forward."""
        if not trace.seeds:
            return 0
        used = self._used.get((self.model.training, *trace.differentiable)) if self._used else None
        if used is None:
            used = (trace.scalars or 1) if self.model.training else 0
        return used & ~sum(trace.failures) if trace.failures else used

    def remember(self, trace: ForwardTrace, training: bool, used: int) -> None:
        self._used[training, *trace.differentiable] = used

    def _variant(self, trace: ForwardTrace, used: int) -> Variant:
        made = segments(trace, used)
        handed = {each.owner: each.ref for each in made.handovers} | made.cloned
        gradients = sum(ref.nbytes for owner, ref in handed.items() if isinstance(trace.owners[owner], Tensor))
        self._gradient_bytes = max(self._gradient_bytes, gradients)
        held = trace.held(self.model)
        if self._gradient_bytes > gradients:
            held["model:other_gradients"] = "gradient", self._gradient_bytes - gradients
        if made.program.outputs:
            # Autograd holds the clones beside the gradients that it adds them to.
            held["model:gradients"] = "gradient", gradients + sum(ref.nbytes for ref in made.cloned.values())
            held["results"] = "activation", sum(ref.nbytes for ref in made.results)
        planned = self.session.plan(made.program, made.eager, held)
        names = {name for step in planned.plan.steps if step.segment == BACKWARD for name in step.reads}
        rereads = frozenset(storage for storage, name in planned.names.items() if storage.external and name in names)
        rereads |= {ref.storage for ref in made.cloned.values()}
        nbytes = sum(s.nbytes for s in (*(ref.storage for ref in (*trace.inputs, *made.results)), *trace.mutated))
        again = [position for position, ref in enumerate(trace.inputs) if ref.storage in rereads]
        return Variant(used, planned, made.results, made.handovers, made.cloned, rereads, again, nbytes)

    def bind(self, entry: Forward, used: int) -> tuple[Variant, Runner, Lease | None]:
        if used not in entry.variants:
            self.session.make_room()
            entry.variants[used] = self._variant(entry.trace, used)
            return_free_memory()
        variant = entry.variants[used]
        entry.planned, self.plan = variant.planned, variant.planned.plan
        if not entry.runners and entry.trace.lacks_data:
            raise TraceError("The model is on the meta device, so it has no weights to run with. Load them first.")
        if variant.planned.swapped:
            self.session.swap_out({storage: storage.tensor for storage in variant.planned.swapped})
        lease = Lease(variant.nbytes) if used else None
        return variant, self.session.runner(entry, lease), lease

    def _run(self, inputs: Sequence[Tensor], entry: Forward) -> Any:
        trace = entry.trace
        tensors = Invocation(self, entry, inputs).start()
        trace.guard.commit()
        if trace.passes:
            outputs = iter(tensors)
            tensors = [next(outputs) if p is None else inputs[p] if isinstance(p, int) else p for p in trace.passed]
        return trace.results.fill(tensors)


def _under_no_grad(function: Callable[..., Any], *args: Any) -> Any:
    with torch.inference_mode(False), torch.no_grad():
        return function(*args)
