"""Real tensors for refs."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from nntorch.ops.table import Thunk
from nntorch.program import Call, Ref, map_refs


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
