"""Table lookups. The table's gradient can be made a few rows at a time."""

from functools import partial

import torch
from torch import Tensor

from nntorch.ops.table import FULL_PRECISION, Axis, Builder, Thunks, aten, kernel, lowering
from nntorch.program import Ref


@kernel(axes=lambda call: [Axis({"indices": dim}, [dim]) for dim in range(call["indices"].ndim)])
def lookup(out: Tensor, table: Tensor, indices: Tensor) -> Thunks:
    if out.is_contiguous() and indices.is_contiguous():
        yield partial(torch.index_select, table, 0, indices.view(-1), out=out.view(-1, table.shape[1]))
    else:
        yield lambda: out.copy_(torch.embedding(table, indices))


@kernel(
    axes=lambda call: [Axis({}, [0], first="first")],
    scratch=lambda call: call["dy"].nbytes + (0 if call.out.device.type == "cpu" else call.out.nbytes),
)
def table_grad(out: Tensor, dy: Tensor, indices: Tensor, padding: int, first: int) -> Thunks:
    """Rows [first, first + len(out)) of the gradient."""
    count = len(out)

    def run() -> None:
        rows = indices - first
        mine = (rows >= 0) & (rows < count) & (indices != padding)
        if out.is_cpu and out.dtype in FULL_PRECISION:
            out.zero_().index_add_(0, rows[mine], dy[mine])
        else:
            # Selecting by a mask would wait for the device, so the other rows go to a spare one that is skipped.
            out.copy_(
                aten.embedding_dense_backward.default(dy, rows.where(mine, count), count + 1, count, False)[:count]
            )

    yield run


@lowering(aten.embedding.default)
def _embedding(build: Builder, out: Ref, weight: Ref, indices: Ref, **_: object) -> bool:
    if out.numel:
        build.call(lookup, out, table=weight, indices=indices)
    return out.numel > 0


@lowering(aten.embedding_dense_backward.default)
def _embedding_grad(
    build: Builder, out: Ref, grad_output: Ref, indices: Ref, padding_idx: int, scale_grad_by_freq: bool, **_: object
) -> bool:
    if not scale_grad_by_freq:
        build.call(table_grad, out, dy=grad_output, indices=indices, padding=padding_idx, first=0)
    return not scale_grad_by_freq
