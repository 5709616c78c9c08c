"""Ops that put tensors side by side, or into a frame of zeros."""

from collections.abc import Iterable
from functools import partial

from torch import Tensor

from nntorch.ops.table import Axis, Builder, Thunks, aten, kernel, lowering
from nntorch.program import Call, Ref


def _other_dims(call: Call) -> Iterable[Axis]:
    return (Axis({"parts": dim}, [dim]) for dim in range(call.out.ndim) if dim != call["dim"])


@kernel(axes=_other_dims, any_layout=True)
def concatenate(out: Tensor, parts: list[Tensor | int], dim: int) -> Thunks:
    """A part that is a number stands for that many zeros along `dim`."""
    start = 0
    for part in parts:
        length = part if isinstance(part, int) else part.shape[dim]
        if length:
            target = out.narrow(dim, start, length)
            yield target.zero_ if isinstance(part, int) else partial(target.copy_, part)
        start += length


@lowering(aten.cat.default)
def _cat(build: Builder, out: Ref, tensors: list[Ref], dim: int) -> None:
    build.call(concatenate, out, parts=[ref for ref in tensors if ref.numel], dim=dim % out.ndim)


@lowering(aten.stack.default)
def _stack(build: Builder, out: Ref, tensors: list[Ref], dim: int) -> None:
    _cat(build, out, [ref.unsqueeze(dim % out.ndim) for ref in tensors], dim)


def _frame(build: Builder, out: Ref, part: Ref, dim: int, start: int) -> None:
    build.call(concatenate, out, parts=[start, part, out.shape[dim] - start - part.shape[dim]], dim=dim)


@lowering(aten.slice_backward.default)
def _slice_grad(build: Builder, out: Ref, grad_output: Ref, dim: int, start: int, step: int, **_: object) -> bool:
    if step != 1:
        return False
    _frame(build, out, grad_output, dim % out.ndim, slice(start, None).indices(out.shape[dim])[0])
    return True


@lowering(aten.select_backward.default)
def _select_grad(build: Builder, out: Ref, grad_output: Ref, dim: int, index: int, **_: object) -> None:
    _frame(build, out, grad_output.unsqueeze(dim % out.ndim), dim % out.ndim, index % out.shape[dim])
