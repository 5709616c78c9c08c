"""Answer a forward that asks for a tensor's value, as in `if mask.all():`.

A truth value or an integer is computed from the real batch, and the plan gets a check that it is the same at every
step. A float, or anything that is bound to change, is refused.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from nntorch.errors import TraceError
from nntorch.guards.frames import refusal
from nntorch.ops.table import Thunks, kernel
from nntorch.program import Call, Ref, Storage
from nntorch.runtime.evaluate import evaluate

if TYPE_CHECKING:
    from nntorch.trace.recorder import Recorder

_REMEDY = "Compute both sides and choose with torch.where, or return the tensor beside the loss and read it there."


class OtherBranch(TraceError):
    """A value differs from the one that the plan was made for."""


@kernel(effect=True)
def expect(value: Tensor, expected: Any, source: str) -> Thunks:
    def run() -> None:
        if (found := value.tolist()) != expected:
            what = f"branches on a tensor value that was {expected} when planned and is now {found}; no weight changed"
            raise OtherBranch(*refusal(source, f"the step {what}.", _REMEDY).args)

    yield run


def read(recorder: "Recorder", ref: Ref, as_list: bool = False) -> Any:
    cone, leaves = _cone(recorder.calls, ref.storage)
    if (certain := _certain(cone)) is not None and not (as_list and ref.ndim):
        return certain
    varying = [storage for storage in leaves if storage.role != "constant"]
    drawn = any(call.kernel.random(call) for call in cone)
    if (varying or drawn) and (ref.dtype.is_floating_point or ref.dtype.is_complex):
        recorder.refuse("reads a float out of a tensor, and a plan would freeze it", _REMEDY)
    if drawn and not varying:
        recorder.refuse("branches on a random draw", _REMEDY)
    if any(ref.storage in varying and not ref.dtype.is_floating_point for call in cone for ref in call.mutated):
        recorder.refuse("reads a counter that changes at every step", _REMEDY)
    if any(storage.late and storage not in recorder.batch for storage in varying):
        recorder.refuse("branches on the value of a gradient", "Choose with torch.where, or do it after the backward.")
    if varying and not recorder.has_values:
        recorder.refuse("branches on a tensor value, and tensors on the meta device have none", _REMEDY)
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        found = evaluate(cone, ref, recorder.batch)
        value = found.tolist()
        answer = value if as_list else found.item()
    if varying:
        origin = recorder.scopes.origin()
        recorder.emit(Call(expect, {"value": ref, "expected": value, "source": origin.source}, (), origin))
    return answer


def _cone(calls: list[Call], storage: Storage) -> tuple[list[Call], set[Storage]]:
    """The calls that the storage's present contents depend on, and the external storages that they read."""
    needed, cone, drawn = {storage}, [], False
    for call in reversed(calls):
        # A draw depends on the draws before it.
        if any(ref.storage in needed for ref in call.results + call.mutated) or (drawn and call.kernel.random(call)):
            needed.update(ref.storage for ref in call.inputs)
            drawn |= call.kernel.random(call)
            cone.append(call)
    return cone[::-1], {storage for storage in needed if storage.external}


def _certain(cone: list[Call]) -> bool | None:
    """`torch.rand([]) < rate` needs no draw to decide where the rate is 0 or 1."""
    if len(cone) < 2 or cone[-2].kernel.name != "aten.rand" or not isinstance(cone[-1].args.get("other"), int | float):
        return None
    name, bound = cone[-1].kernel.name, cone[-1]["other"]
    if name in ("aten.lt.Scalar", "aten.ge.Scalar") and not 0 < bound < 1:
        return (bound >= 1) == (name == "aten.lt.Scalar")
    return None
