"""Trace a model's forward as segment 0, and the backward from all of its outputs as segment 1."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from nntorch.errors import TraceError
from nntorch.guards.values import is_traced
from nntorch.program import Call, Ref
from nntorch.trace.autograd import derived_from, reaching
from nntorch.trace.batch import Batch, Shape, take_apart
from nntorch.trace.tracing import Owner, Trace, Tracing, guarded_trace

BACKWARD = 1


@dataclass
class ForwardTrace(Trace):
    """There is a seed for each output that has a gradient. Sets of those outputs are bits, in the order of `seeds`."""

    #: For each tensor of `results`: None if the program computes it, or else the weight or input that it is.
    passed: list[Owner | None] = field(default_factory=list)
    #: The position among the program's outputs of each seed's.
    differentiable: list[int] = field(default_factory=list)
    #: The outputs whose gradients each backward call works on, and those that lead to each of `owners`.
    serves: dict[Call, int] = field(default_factory=dict)
    reached: list[int] = field(default_factory=list)
    #: Every set of outputs that have a part of the graph in common.
    overlaps: set[int] = field(default_factory=set)
    #: For each output that others are computed from, those others.
    derived: dict[int, int] = field(default_factory=dict)
    #: Why the backward of an output cannot be traced, by its bit. That matters only if a gradient comes.
    failures: dict[int, tuple[type[Exception], str]] = field(default_factory=dict)

    @cached_property
    def only_weights(self) -> bool:
        """Whether no input gets a gradient."""
        return all(isinstance(owner, Tensor) for owner in self.owners)

    @cached_property
    def scalars(self) -> int:
        return sum(1 << position for position, seed in enumerate(self.seeds) if not seed.ndim)

    @cached_property
    def passes(self) -> bool:
        return any(source is not None for source in self.passed)


def trace_forward(model: nn.Module, batch: Batch, frugal: bool) -> ForwardTrace:
    shape = batch.shape

    def body(tracing: Tracing) -> ForwardTrace:
        recorder = tracing.recorder
        with tracing.recording():
            args, kwargs = shape.fill(tracing.inputs)
            returned = recorder.scopes.as_root(lambda: model.forward(*args, **kwargs))
            _refuse_changed_arguments((args, kwargs), shape, tracing.inputs)
            tensors, results = take_apart(returned)
            positions = {id(tensor): position for position, tensor in enumerate(tracing.inputs)}
            passed = [positions.get(id(tensor)) if is_traced(tensor) else tensor for tensor in tensors]
            computed = [tensor for tensor, source in zip(tensors, passed, strict=True) if source is None]
            outputs = [recorder.ref(tensor) for tensor in computed]
            differentiable = [position for position, tensor in enumerate(computed) if tensor.grad_fn is not None]
            roots = [computed[position] for position in differentiable]
            seeds = [recorder.seed(root) for root in roots]
            reach, failures = reaching(roots), dict[int, tuple[type[Exception], str]]()
            weights = [node.variable for node in reach if hasattr(node, "variable") and not is_traced(node.variable)]
            gradients = _backward(tracing, roots, seeds, weights, failures) if roots else {}

        leaves = {id(node.variable): bits for node, bits in reach.items() if hasattr(node, "variable")}
        owners = (tracing.inputs[o] if isinstance(o, int) else tracing.stand_ins.get(o, o) for o in gradients)
        trace = ForwardTrace(
            *tracing.parts(outputs, results, gradients),
            seeds=list(map(recorder.ref, seeds)),
            passed=passed,
            differentiable=differentiable,
            serves={call: reach.get(node, -1) for call, node in recorder.nodes.items()},
            reached=[leaves[id(owner)] for owner in owners],
            overlaps={bits for node, bits in reach.items() if not hasattr(node, "variable")},
            derived=derived_from(roots, reach),
            failures=failures,
        )
        facts = [id(source) if isinstance(source, Tensor) else source for source in passed], differentiable
        trace.fingerprint += repr(facts).encode()
        return trace

    return guarded_trace(model, batch, (), body, frugal)


def _backward(
    tracing: Tracing,
    roots: Sequence[Tensor],
    seeds: Sequence[Tensor],
    weights: Sequence[Tensor],
    failures: dict[int, tuple[type[Exception], str]],
) -> dict[Owner, Ref]:
    """An output that the loss leaves alone need not have a backward, so those that have none are left out."""

    def attempt(positions: Sequence[int]) -> dict[Owner, Ref]:
        return tracing.gradients([roots[p] for p in positions], [seeds[p] for p in positions], weights, BACKWARD)

    everything, forward_calls = range(len(roots)), len(tracing.recorder.calls)
    try:
        return attempt(everything)
    except TraceError:
        raise
    except RuntimeError:
        for position in everything:
            try:
                attempt([position])
            except RuntimeError as error:
                failures[1 << position] = type(error), str(error)
    tracing.recorder.rewind(forward_calls)
    working = [position for position in everything if 1 << position not in failures]
    return attempt(working) if working else {}


def _refuse_changed_arguments(arguments: Any, shape: Shape, inputs: Sequence[Tensor]) -> None:
    tensors, now = take_apart(arguments)
    if now != shape or any(tensor is not given for tensor, given in zip(tensors, inputs, strict=True)):
        raise TraceError(
            "The forward changes a list, dict or object that it gets as an argument, which a plan would not repeat. "
            "Have it work on a copy, and return what the caller needs."
        )
