"""Sums, means and softmax."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nntorch.ops.pointwise import DIV
from nntorch.ops.table import FULL_PRECISION, Axis, Builder, Thunks, aligned_axes, aten, copies, kernel, lowering
from nntorch.program import Call, Ref


def _total_axes(call: Call) -> Iterable[Axis]:
    for dim in range(call["x"].ndim):
        kept = dim if call["keepdim"] else dim - sum(summed < dim for summed in call["dims"])
        yield Axis({"x": dim}, [None if dim in call["dims"] else kept])


def _conversion(call: Call) -> int:
    return 0 if call["x"].dtype == call.out.dtype else call["x"].numel * call.out.dtype.itemsize


@kernel(axes=_total_axes, scratch=_conversion, any_layout=True)
def total(out: Tensor, x: Tensor, dims: tuple[int, ...], keepdim: bool) -> Thunks:
    yield partial(torch.sum, x, dims, keepdim, dtype=out.dtype, out=out)


def _dims(x: Ref, dim: Sequence[int] | None) -> tuple[int, ...]:
    return tuple(sorted(each % x.ndim for each in dim) if dim and x.ndim else range(x.ndim))


@lowering(aten.sum.default, aten.sum.dim_IntList)
def _sum(build: Builder, out: Ref, self: Ref, dim: list[int] | None = None, keepdim: bool = False, **_: Any) -> None:
    build.call(total, out, x=self, dims=_dims(self, dim), keepdim=keepdim)


@lowering(aten.mean.default, aten.mean.dim)
def _mean(build: Builder, out: Ref, self: Ref, dim: list[int] | None = None, keepdim: bool = False, **_: Any) -> bool:
    if out.dtype not in FULL_PRECISION:
        return False
    dims = _dims(self, dim)
    summed = build.call(total, out.like(), x=self, dims=dims, keepdim=keepdim)
    build.call(DIV, out, self=summed, other=math.prod(self.shape[each] for each in dims))
    return True


def _other_dims(call: Call) -> Iterable[Axis]:
    return aligned_axes(call, (dim for dim in range(call.out.ndim) if dim != call["dim"] % call.out.ndim))


def _rowwise(call: Call) -> Iterable[str]:
    """The CPU kernels finish reading a row before they write it."""
    last = call.out.ndim and call["dim"] % call.out.ndim == call.out.ndim - 1
    return call.args if last and call.out.device.type == "cpu" and call.out.dtype in FULL_PRECISION else ()


def into_contiguous(out: Tensor, op: Any, *args: Any, name: str = "out") -> Thunks:
    """For `out=` kernels that take a contiguous result for granted."""
    yield partial(op, *args, **{name: out}) if out.is_contiguous() else lambda: out.copy_(op(*args))


def _softmax_kernel(op: Any, function: Any, flops: int, result: str = "out") -> None:
    @kernel(op, axes=_other_dims, overwrites=_rowwise, scratch=copies, flops=lambda call: flops * call.out.numel)
    def bind(out: Tensor, **args: Any) -> Thunks:
        return into_contiguous(out, function, *args.values(), name=result)


_softmax_kernel(aten._softmax.default, torch._softmax, 70)
_softmax_kernel(aten._log_softmax.default, torch._log_softmax, 70)
_softmax_kernel(aten._softmax_backward_data.default, torch._softmax_backward_data, 10, "grad_input")
_softmax_kernel(aten._log_softmax_backward_data.default, torch._log_softmax_backward_data, 70)


@kernel(axes=_other_dims, overwrites=_rowwise, scratch=copies, flops=lambda call: 80 * call.out.numel)
def safe_softmax(out: Tensor, x: Tensor, dim: int) -> Thunks:
    """Softmax that gives zeros for a row that is masked throughout."""
    (softmax,) = into_contiguous(out, torch._softmax, x, dim, False)

    def run() -> None:
        masked = x.amax(dim, keepdim=True).isneginf()
        softmax()
        if not out.is_cpu or masked.any():
            out.masked_fill_(masked, 0)

    yield run


@lowering(aten._safe_softmax.default)
def _safe_softmax(build: Builder, out: Ref, self: Ref, dim: int, dtype: torch.dtype | None) -> bool:
    if self.dtype == out.dtype and out.numel:
        build.call(safe_softmax, out, x=self, dim=dim)
        return True
    return False
