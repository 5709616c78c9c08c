"""The ways to reach a tensor's contents that no ATen op reports."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from nntorch.guards import unwatched
from nntorch.trace import values
from nntorch.trace.readings import Reading, with_fixed_readings

if TYPE_CHECKING:
    from nntorch.trace.recorder import Recorder

_EXPORTS = frozenset({Tensor.numpy, Tensor.__array__, Tensor.__dlpack__})
_WRITES = (Tensor.data.__set__, Tensor.grad.__set__)  # type: ignore[attr-defined, union-attr]
_READS = frozenset({Tensor.item, Tensor.tolist, Tensor.__float__, Tensor.__format__, Tensor.__repr__})


class Escapes(TorchFunctionMode):
    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        recorder = self.recorder
        if func in _READS and (answer := self._read(func, *args)) is not None:
            return answer
        if func in _EXPORTS:
            recorder.refuse("hands a tensor to numpy or another library", "Use torch's ops, or return the tensor.")
        if func in _WRITES:
            remedy = "Write in place, as in `with torch.no_grad(): w.copy_(...)`."
            recorder.refuse("assigns to `.data` or `.grad`", remedy)
        if func in (Tensor.backward, torch.autograd.backward):
            recorder.refuse("calls backward itself", "Return the loss; with checkpoint, pass `use_reentrant=False`.")
        if recorder.has_readings and _holds_readings((args, kwargs)):
            args, kwargs = with_fixed_readings((args, kwargs))
        return func(*args, **kwargs or {})

    @unwatched
    def _read(self, func: Any, tensor: Tensor, *spec: str) -> Any:
        recorder = self.recorder
        if func is Tensor.tolist:
            return values.read(recorder, recorder.ref(tensor), as_list=True)
        if func is Tensor.__repr__:
            return repr(recorder.reading(tensor, Tensor.clone))
        if func is Tensor.__format__:
            return format(recorder.reading(tensor, Tensor.clone), *spec)
        number = tensor.numel() == 1 and tensor.dtype != torch.bool and not tensor.dtype.is_complex
        if not number or values.is_known(recorder, recorder.ref(tensor)):
            return None
        reading = recorder.reading(tensor, Tensor.item, float if tensor.dtype.is_floating_point else int)
        return reading if func is Tensor.item else reading.__float__()


@unwatched
def _holds_readings(nest: Any) -> bool:
    return any(type(leaf) in (Reading, slice) for leaf in tree_leaves(nest))
