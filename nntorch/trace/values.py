"""Answer a forward that needs a tensor's value to go on, as in `if mask.all():` or `x[mask]`.

The answer is computed from the real batch, and the plan gets a check that it is the same at every step.
Anything that is bound to change is refused.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from nntorch.errors import TraceError
from nntorch.guards.frames import refusal
from nntorch.guards.values import same
from nntorch.ops.generic import allocations, flatten_results
from nntorch.ops.table import Thunks, kernel
from nntorch.program import Call, Ref, Storage, map_refs, refs_in
from nntorch.runtime.evaluate import evaluate
from nntorch.trace.schema import positional_names

if TYPE_CHECKING:
    from nntorch.trace.recorder import Recorder

REMEDY = "Compute both sides and choose with torch.where, or return the tensor beside the loss and read it there."


class OtherBranch(TraceError):
    """A value differs from the one that the plan was made for."""


def _require(found: Any, expected: Any, source: str) -> None:
    if not same(found, expected):
        what = f"depends on a value that was {expected} when planned and is now {found}; no weight changed"
        raise OtherBranch(*refusal(source, f"the step {what}.", REMEDY).args)


@kernel(effect=True)
def expect(values: list[Tensor], question: Callable[..., Any], answer: Any, source: str) -> Thunks:
    yield lambda: _require(question(*values), answer, source)


def _outline(results: Any) -> list[Any]:
    return [tuple(result.shape) if isinstance(result, Tensor) else result for result in flatten_results(results)]


def _apply(op: Any, args: dict[str, Any]) -> Any:
    args = dict(args)
    return op(*[args.pop(name) for name in positional_names(op)], **args)


@kernel(effect=True, scratch=allocations)
def expect_shapes(*outs: Tensor | None, check: tuple[Any, list[Any], str], **args: Any) -> Thunks:
    """An op for which only values tell the shapes of the results."""
    op, outline, source = check

    def run() -> None:
        results = _apply(op, args)
        _require(_outline(results), outline, source)
        for out, result in zip(outs, flatten_results(results), strict=True):
            if out is not None:
                out.copy_(result)

    yield run


CHECKS = (expect, expect_shapes)


def read(recorder: "Recorder", ref: Ref, as_list: bool = False) -> Any:
    """The value itself. A float that training changes would never be the same again, so that is refused."""
    cone, varying = _cone(recorder.calls, [ref])
    if (certain := _certain(cone)) is not None and not (as_list and ref.ndim):
        return certain
    mutated = {ref.storage for call in cone for ref in call.mutated}
    moving = any(s.late or s in mutated or (s.tensor is not None and s.tensor.requires_grad) for s in varying)
    if (moving or _draws(cone)) and (ref.dtype.is_floating_point or ref.dtype.is_complex):
        remedy = "Compute with the tensor itself, detached. To compare or log the value, read it with `.item()`."
        recorder.refuse("computes with a float that it read out of a tensor, and a plan would freeze it", remedy)
    return decide(recorder, [ref], Tensor.tolist if as_list else Tensor.item)


def decide(recorder: "Recorder", refs: Sequence[Ref], question: Callable[..., Any]) -> Any:
    """What `question` says about the real tensors."""
    cone, varying = _cone(recorder.calls, refs)
    if _draws(cone) and not varying:
        recorder.refuse("branches on a random draw", REMEDY)
    if any(ref.storage in varying and not ref.dtype.is_floating_point for call in cone for ref in call.mutated):
        remedy = "Compute with the counter as a tensor. Batch norm reads one if `momentum=None`: give it a number."
        recorder.refuse("reads a counter that changes at every step", remedy)
    if any(storage.late and storage not in recorder.batch for storage in varying):
        recorder.refuse("branches on the value of a gradient", "Choose with torch.where, or do it after the backward.")
    with real_values(recorder, refs) as tensors:
        answer = question(*tensors)
    if varying:
        origin = recorder.scopes.origin()
        args = {"values": list(refs), "question": question, "answer": answer, "source": origin.source}
        recorder.emit(Call(expect, args, (), origin))
    return answer


def run_for_shapes(recorder: "Recorder", op: Any, args: dict[str, Any]) -> Any:
    """Record an op that fake tensors cannot run, with the shapes that its results have for the real batch."""
    refs = [ref for value in args.values() for ref in refs_in(value)]
    with real_values(recorder, refs) as tensors:
        real = dict(zip(refs, tensors, strict=True))
        results = _apply(op, {name: map_refs(value, real.__getitem__) for name, value in args.items()})
    outs = [
        Ref.of(result, Storage(0, result.device)).like() if isinstance(result, Tensor) else None
        for result in flatten_results(results)
    ]
    origin = recorder.scopes.origin()
    recorder.emit(Call(expect_shapes, args | {"check": (op, _outline(results), origin.source)}, tuple(outs), origin))
    fakes = [recorder.fake(out) if out else value for out, value in zip(outs, flatten_results(results), strict=True)]
    return type(results)(fakes) if isinstance(results, tuple | list) else fakes[0]


@contextmanager
def real_values(recorder: "Recorder", refs: Sequence[Ref]) -> Iterator[list[Tensor]]:
    """What the tensors hold at this point of the step. Inside, nothing is recorded."""
    cone, varying = _cone(recorder.calls, refs)
    if varying and not recorder.has_values:
        recorder.refuse("needs a tensor's value, and tensors on the meta device have none", REMEDY)
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield evaluate(cone, refs, recorder.batch, recorder.frugal)


def _draws(calls: Sequence[Call]) -> bool:
    return any(call.kernel.random(call) for call in calls)


def _cone(calls: list[Call], refs: Sequence[Ref]) -> tuple[list[Call], list[Storage]]:
    """The calls that the present contents depend on, and the external storages other than constants that they read."""
    needed, cone, drawn = {ref.storage for ref in refs}, [], False
    for call in reversed(calls):
        # A draw depends on the draws before it.
        draws = call.kernel.random(call) and not call.kernel.effect
        if any(ref.storage in needed for ref in call.results + call.mutated) or (drawn and draws):
            needed.update(ref.storage for ref in call.inputs)
            drawn |= draws
            cone.append(call)
    return cone[::-1], [storage for storage in needed if storage.external and storage.role != "constant"]


def _certain(cone: list[Call]) -> bool | None:
    """`torch.rand([]) < rate` needs no draw to decide where the rate is 0 or 1."""
    if len(cone) < 2 or cone[-2].kernel.name != "aten.rand" or not isinstance(cone[-1].args.get("other"), int | float):
        return None
    name, bound = cone[-1].kernel.name, cone[-1]["other"]
    if name in ("aten.lt.Scalar", "aten.ge.Scalar") and not 0 < bound < 1:
        return (bound >= 1) == (name == "aten.lt.Scalar")
    return None


def is_known(recorder: "Recorder", ref: Ref) -> bool:
    """Whether it is the same at every step."""
    cone, varying = _cone(recorder.calls, [ref])
    return not (varying or _draws(cone))
