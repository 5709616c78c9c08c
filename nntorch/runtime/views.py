"""Real tensors for refs."""

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from nntorch.ops.table import Thunk
from nntorch.program import Call, Ref, Storage, map_refs, refs_in


def window(base: Tensor, ref: Ref, start: int = 0) -> Tensor:
    """The tensor that `ref` describes, in a storage that begins `start` bytes into that of `base`."""
    offset = start // ref.dtype.itemsize + ref.offset
    if base.dtype == ref.dtype and not (base.requires_grad or base.is_conj() or base.is_neg()):
        return flagged(base.as_strided(ref.shape, ref.strides, offset), ref)
    blank = torch.empty(0, dtype=ref.dtype, device=base.device)
    return flagged(blank.set_(base.untyped_storage(), offset, ref.shape, ref.strides), ref)


def flagged(tensor: Tensor, ref: Ref) -> Tensor:
    tensor = tensor.conj() if ref.conj else tensor
    return torch._neg_view(tensor) if ref.neg else tensor


def own_start(tensor: Tensor) -> int:
    """A late storage begins at its tensor's first element, wherever that lies in a larger one."""
    return int(tensor.storage_offset()) * tensor.element_size()


def bind(call: Call, resolve: Callable[[Ref], Any]) -> Iterable[Thunk]:
    outs = (map_refs(ref, resolve) for ref in call.outs)
    return call.kernel.bind(*outs, **{name: map_refs(value, resolve) for name, value in call.args.items()})


def late_thunk(call: Call, fixed: Mapping[Ref, Any], late: Mapping[Storage, Tensor]) -> Thunk:
    """Binds and runs a call, some of whose tensors are others at every step. All else is resolved beforehand."""
    finder = partial(_finder, fixed=fixed, late=late)
    # The late ones have a place in it too, since some kernels pass their arguments on in order.
    ready = {name: map_refs(value, fixed.get) for name, value in call.args.items()}
    waiting = [(name, finder(value)) for name, value in call.args.items() if _is_late(value, fixed)]
    outs, bind_kernel = list(map(finder, call.outs)), call.kernel.bind

    def run() -> None:
        args = ready.copy()
        for name, find in waiting:
            args[name] = find()
        for thunk in bind_kernel(*map(operator.call, outs), **args):
            thunk()

    return run


def _is_late(value: object, fixed: Mapping[Ref, Any]) -> bool:
    return any(ref not in fixed for ref in refs_in(value))


def _finder(value: Any, fixed: Mapping[Ref, Any], late: Mapping[Storage, Tensor]) -> Callable[[], Any]:
    """Not a closure, which by calling itself would keep the arena alive until garbage is collected."""
    if not _is_late(value, fixed):
        return repeat(map_refs(value, fixed.get)).__next__
    if isinstance(value, Ref):
        return _late_tensor(value, late)
    items = [_finder(item, fixed, late) for item in value]
    return lambda: list(map(operator.call, items))


def _late_tensor(ref: Ref, late: Mapping[Storage, Tensor]) -> Callable[[], Tensor]:
    storage, shape, strides, offset, dtype, conj, neg = ref
    simple = not (conj or neg or dtype.is_complex)

    def find() -> Tensor:
        tensor = late[storage]
        if simple and tensor.dtype is dtype and not (tensor.requires_grad or tensor.is_neg()):
            return tensor.as_strided(shape, strides, tensor.storage_offset() + offset if offset else None)
        return window(tensor, ref, own_start(tensor))

    return find
