"""Matrix products."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nntorch.native.compiler import target
from nntorch.native.gemm import product
from nntorch.ops.table import Axis, Builder, Thunk, Thunks, aten, broadcast_dim, kernel, lowering
from nntorch.program import Call, Ref


def _axes(call: Call) -> Iterable[Axis]:
    ndim = call.out.ndim
    rows, columns = ndim - 2, ndim - 1
    for dim, names in [*((0, ("left", "right")) for _ in range(rows)), (rows, ("left",)), (columns, ("right",))]:
        bias = broadcast_dim(call["bias"], ndim, dim)
        yield Axis(dict.fromkeys(names, dim) | ({} if bias is None else {"bias": bias}), [dim])
    yield Axis({"left": columns, "right": rows}, [None], once=("bias",))


def _scratch(call: Call) -> int:
    """BLAS needs rows or columns to be contiguous, and torch copies a matrix that has neither."""
    matrices = (call["left"], call["right"], call.out)
    odd = (ref for ref in matrices if 1 not in ref.strides[-2:] or 0 in ref.strides[-2:])
    return sum(ref.numel * ref.dtype.itemsize for ref in odd)


def multiply(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Thunk:
    """out = left @ right + bias, for matrices or batches of them. `bias` may be `out` itself."""
    # MKL has its best kernels only for Intel's processors.
    if (cpu := target()) and cpu.amd and (own := product(out, left, right, bias)):
        return own
    if bias is None:
        return partial(torch.mm if out.ndim == 2 else torch.bmm, left, right, out=out)
    return partial(torch.addmm if out.ndim == 2 else torch.baddbmm, bias, left, right, out=out)


def _accumulate(out: Tensor, left: Tensor, right: Tensor, bias: None) -> Thunks:
    yield multiply(out, left, right, out)


@kernel(
    axes=_axes,
    flops=lambda call: 2 * call.out.numel * call["left"].shape[-1],
    scratch=_scratch,
    overwrites=lambda call: ["bias"],
    accumulate=_accumulate,
    heavy=True,
    passes_per_tile=3,
    best_whole=True,
    compiles=True,
)
def matmul(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> Thunks:
    yield multiply(out, left, right, bias)


@lowering(aten.mm.default, aten.bmm.default)
def _product(build: Builder, out: Ref, self: Ref, mat2: Ref) -> None:
    build.call(matmul, out, left=self, right=mat2, bias=None)


@lowering(aten.addmm.default, aten.baddbmm.default)
def _product_with_bias(build: Builder, out: Ref, self: Ref, beta: Any = 1, alpha: Any = 1, **factors: Ref) -> bool:
    if beta != 1 or alpha != 1:
        return False
    left, right = factors.values()
    build.call(matmul, out, left=left, right=right, bias=self)
    return True
