"""One call of a compiled model, from its forward to its last backward."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nntorch.errors import TraceError
from nntorch.program import Ref, Storage
from nntorch.runtime.pools import Lease
from nntorch.runtime.rewind import Rewind
from nntorch.runtime.runner import Runner
from nntorch.trace import autograd
from nntorch.trace.forward import BACKWARD

if TYPE_CHECKING:
    from nntorch.compiled.engine import Engine, Forward, Variant

_FREED = (
    "Trying to backward through the graph a second time, after its saved values were freed. "
    "Specify retain_graph=True in the first backward."
)


class Invocation:
    """The arena holds what one backward needs, from the outputs that were expected to get a gradient.

    For any other backward, the forward runs again with the same draws and buffers.
    """

    def __init__(self, engine: "Engine", entry: "Forward", inputs: Sequence[Tensor]) -> None:
        trace = entry.trace
        self.engine, self.entry, self.trace, self.inputs = engine, entry, trace, inputs
        self._training = engine.model.training
        self._waiting: tuple[Variant, Runner, Lease | None] | None = None
        self._before = Rewind(trace, inputs) if trace.seeds and (trace.generators or trace.mutated) else None
        self._versions: list[int] = []
        #: What others have written in place since the forward.
        self._changed: list[Ref] = []
        self._watched: list[tuple[int, Callable[[], bool]]] = []
        #: The outputs that cannot go backward any more.
        self._spent = 0

    @property
    def finished(self) -> bool:
        return self._spent == (1 << len(self.trace.seeds)) - 1

    def start(self) -> Sequence[Tensor]:
        if not self.trace.seeds:
            return self.forward(0)
        if not torch.is_grad_enabled():  # The forward turns it on itself.
            with torch.enable_grad():
                return self.start()
        owners = self.trace.owners
        if not self.trace.only_weights:
            owners = [self.inputs[owner] if isinstance(owner, int) else owner for owner in owners]
        # If no backward could be traced there is no owner, but the node must be there to say why.
        results = _apply_node(self, *owners or [torch.empty(0, requires_grad=True)])
        for position, others in self.trace.derived.items():
            self._watched.append((others, autograd.watcher(results[self.trace.differentiable[position]])))
        return results

    def forward(self, used: int) -> list[Tensor]:
        variant, runner, _ = bound = self.engine.bind(self.entry, used)
        inputs = runner.aliases.separated(self.trace.inputs, self.inputs)
        if variant.planned.program.outputs:
            results = self._run(runner, 0, self.trace.inputs, inputs, variant.results)
        else:
            results = [_empty(ref) for ref in variant.results]
            self._run(runner, 0, [*self.trace.inputs, *variant.results], [*inputs, *results], ())
        self._waiting = bound if used else None
        return results

    def backward(self, incoming: Sequence[Tensor | None], node: Any) -> list[Tensor | None]:
        used, seeds = 0, {}
        for position, output in enumerate(self.trace.differentiable):
            if (seed := incoming[output]) is not None:
                used |= 1 << position
                ref = self.trace.seeds[position]
                laid_out = seed.stride() == ref.strides and not (seed.is_conj() or seed.is_neg())
                seeds[ref] = seed if laid_out else _empty(ref).copy_(seed)
        self._refuse_impossible(used)
        if not used:
            return [None] * len(node.next_functions)
        self._notice_changes()
        if self._waiting is None or self._waiting[0].used != used:
            self._forward_again(used)
        gradients = self._backward(seeds, node)
        # As in autograd, outputs that share no part of the graph with these can still go backward.
        for overlap in () if autograd.keeps_graph() else self.trace.overlaps:
            self._spent |= overlap if overlap & used else 0
        return gradients

    def _run(
        self, runner: Runner, segment: int, refs: Iterable[Ref], tensors: Iterable[Tensor], read: Sequence[Ref]
    ) -> list[Tensor]:
        try:
            runner.supply(refs, tensors)
            runner.run(segment)
            return runner.read(read)
        finally:
            runner.forget()
            if self.trace.seeds and (self.trace.mutated or not self._versions):
                self._versions = autograd.versions([*self.trace.counters, *self.inputs])

    def _refuse_impossible(self, used: int) -> None:
        if torch.is_grad_enabled():
            raise TraceError(
                "A plan has no second derivatives, which create_graph=True asks for. Compute that term with the model "
                "that was given to nntorch.compile, which shares the weights, or take the gradient inside the forward."
            )
        if self._watched and any(used & others and is_watched() for others, is_watched in self._watched):
            raise TraceError(
                "An output has a hook or retain_grad, but the loss uses another output that is computed from it, and "
                "that part of its gradient stays inside the plan. Register the hook inside the forward, or use the "
                "model that was given to nntorch.compile."
            )
        if used & self._spent:
            raise RuntimeError(_FREED)
        for bit, (kind, message) in self.trace.failures.items():
            if used & bit:
                raise kind(message)

    def _forward_again(self, used: int) -> None:
        self._waiting = None
        self.engine.remember(self.trace, self._training, used)
        self._require_unchanged({ref.storage for ref in self._changed} - self.trace.mutated)
        now = Rewind(self.trace, self.inputs)
        (self._before or now).restore()
        try:
            self.forward(used)
        finally:
            now.restore()

    def _backward(self, supplied: dict[Ref, Tensor], node: Any) -> list[Tensor | None]:
        assert self._waiting is not None
        (variant, runner, lease), self._waiting = self._waiting, None
        self._require_unchanged(variant.rereads)
        for position in variant.reread_inputs:
            supplied[self.trace.inputs[position]] = self.inputs[position]

        others_follow = len(self.engine.session.pools.leases) > 1
        nodes = node.next_functions if variant.handovers else ()
        gradients: list[Tensor | None] = [None] * len(self.trace.owners)
        assigned = []
        for handover in variant.handovers:
            owner, ref = self.trace.owners[handover.owner], handover.ref
            # To sum gradients, autograd would hold a second copy of them all.
            summed = isinstance(owner, Tensor) and (others_follow or owner.grad is not None)
            handover.adds = False
            if not (summed and isinstance(owner, Tensor) and _takes_directly(owner, ref, nodes[handover.owner][0])):
                supplied[ref] = gradients[handover.owner] = _empty(ref)
            elif owner.grad is None:
                supplied[ref] = _empty(ref)
                assigned.append((owner, supplied[ref]))
            else:
                supplied[ref], handover.adds = owner.grad, True
        clones = self._run(runner, BACKWARD, supplied, supplied.values(), list(variant.cloned.values()))
        for position, clone in zip(variant.cloned, clones, strict=False):
            gradients[position] = clone
        for weight, gradient in assigned:
            weight.grad = gradient
        del lease
        return gradients

    def _notice_changes(self) -> None:
        now = autograd.versions([*self.trace.counters, *self.inputs])
        if now != self._versions:
            refs = (*self.trace.counted, *self.trace.inputs)
            self._changed += (ref for ref, old, new in zip(refs, self._versions, now, strict=True) if old != new)

    def _require_unchanged(self, storages: Collection[Storage]) -> None:
        for ref in self._changed:
            if ref.storage in storages:
                name = next((name for name, named in self.trace.program.names.items() if named == ref), "a tensor")
                raise RuntimeError(
                    "One of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"{name} changed between the forward and its backward. Call backward before optimizer.step(), "
                    "and give the model a clone of an input that is going to change."
                )


def _empty(ref: Ref) -> Tensor:
    return torch.empty_strided(ref.shape, ref.strides, dtype=ref.dtype, device=ref.device)


def _takes_directly(weight: Tensor, ref: Ref, node: Any) -> bool:
    """Whether nothing can tell that the gradient went into `.grad` without passing through autograd."""
    grad = weight.grad
    alike = grad is None or (not grad.is_sparse and (grad.stride(), grad.dtype) == (ref.strides, ref.dtype))
    return alike and not autograd.has_hooks(weight) and autograd.accumulates(node)


class _Node(torch.autograd.Function):
    """The whole model as one node of autograd's graph."""

    @staticmethod
    def forward(ctx: Any, call: Invocation, *owners: Tensor) -> tuple[Tensor, ...]:
        results = call.forward(call.engine.expected(call.trace))
        ctx.call = call
        ctx.set_materialize_grads(False)
        if len(results) > len(call.trace.differentiable):
            ctx.mark_non_differentiable(*(t for at, t in enumerate(results) if at not in call.trace.differentiable))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        if (call := ctx.call) is None:
            raise RuntimeError(_FREED)
        with call.engine.lock:
            gradients = call.backward(incoming, ctx)
        if call.finished:  # The user may keep the loss, and with it this node, for good.
            ctx.call = None
        return None, *gradients


_apply_node = autograd.applier(_Node)
