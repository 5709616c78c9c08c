"""A plan takes each input for memory of its own. This looks after the batches for which that is not so."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nntorch.errors import TraceError
from nntorch.program import Program, Ref


class Aliases:
    def __init__(self, program: Program) -> None:
        changes = [(ref.storage, call.origin.phase) for call in program.calls for ref in call.mutated]
        self._written = {storage for storage, phase in changes if storage.external and phase != "apply_gradient"}
        own = {ref.storage for call in program.calls for ref in call.inputs if ref.storage.tensor is not None}
        addresses = {storage: _address(storage.tensor) for storage in own if storage.tensor is not None}
        self._own = set(addresses.values())
        self._own_changed = {addresses[storage] for storage, _ in changes if storage in own}
        self._own_written = {addresses[storage] for storage in self._written & own}

    def separated(self, refs: Sequence[Ref], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The inputs, with a copy in place of any that an early update would change under the backward."""
        if not (self._written or self._own_changed):
            return tensors
        for ref, tensor in zip(refs, tensors, strict=True) if self._written else ():
            written = ref.storage in self._written and tensor.numel()
            if written and (_address(tensor) in self._own or sum(_overlap(tensor, other) for other in tensors) > 1):
                raise _refusal("an input in place that shares memory with another input, a weight or a buffer")
        if self._own_changed.isdisjoint(map(_address, tensors)):
            return tensors
        if not self._own_written.isdisjoint(_address(tensor) for tensor in tensors if tensor.numel()):
            raise _refusal("a buffer or a weight in place that shares memory with an input")
        return [_copy(tensor) if _address(tensor) in self._own_changed else tensor for tensor in tensors]


def _refusal(what: str) -> TraceError:
    return TraceError(f"The step writes to {what}. Nothing has changed; pass a `.clone()` of that input.")


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _stop(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _overlap(first: Tensor, second: Tensor) -> bool:
    return second.numel() > 0 and first.data_ptr() < _stop(second) and second.data_ptr() < _stop(first)


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, which `clone` keeps only where there are no gaps."""
    blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return blank.set_(tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride())
