"""The parts of cross entropy, each of which can run on a slice of the rows or of the classes."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nntorch.ops.reductions import into_contiguous
from nntorch.ops.table import Axis, Thunks, aten, copies, kernel
from nntorch.program import Call


@kernel(effect=True)
def check_labels(target: Tensor, classes: int, ignore: int) -> Thunks:
    def run() -> None:
        wrong = ((target < 0) | (target >= classes)) & (target != ignore)
        if not target.is_cpu:
            torch._assert_async(~wrong.any(), "A target is out of bounds.")
        elif wrong.any():
            raise IndexError(f"Target {int(target[wrong][0])} is out of bounds.")

    yield run


@kernel(axes=lambda call: [Axis({"target": 0}, [0])])
def row_weights(out: Tensor, target: Tensor, weight: Tensor | None, ignore: int) -> Thunks:
    def run() -> None:
        out.copy_(target != ignore)
        if weight is not None:
            out.mul_(weight[target.clamp(0, len(weight) - 1)])

    yield run


@kernel(
    axes=lambda call: [Axis({"x": 0}, [0, 0]), Axis({"x": 1}, [None, 1], combine=torch.logaddexp)],
    flops=lambda call: 90 * call["x"].numel,
    scratch=copies,
)
def log_normalizer(out: Tensor, spare: Tensor, x: Tensor) -> Thunks:
    """logsumexp of each row, in float64 so that large logits lose nothing when it is subtracted from them."""
    (log_softmax,) = into_contiguous(spare, torch._log_softmax, x, 1, False)

    def run() -> None:
        log_softmax()
        peak = x.amax(1)
        out.copy_(peak).sub_(spare.amax(1)).masked_fill_(peak.isneginf(), -math.inf)

    yield run


def _own_columns(target: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    """Each row's target as a column of this slice, and whether it really lies in the slice."""
    columns = target[:, None] - first
    clamped = columns.clamp(0, count - 1)
    return clamped, clamped == columns


@kernel(axes=lambda call: [Axis({"x": 0, "target": 0}, [0]), Axis({"x": 1}, [None], first="first")])
def target_logit(out: Tensor, x: Tensor, target: Tensor, first: int) -> Thunks:
    def run() -> None:
        columns, mine = _own_columns(target, first, x.shape[1])
        out.copy_(x.gather(1, columns).where(mine, 0)[:, 0])

    yield run


@kernel()
def row_losses(out: Tensor, normalizer: Tensor, logit: Tensor, weights: Tensor, target: Tensor, ignore: int) -> Thunks:
    yield lambda: out.copy_(((normalizer - logit) * weights).where(target != ignore, 0))


@kernel()
def row_scales(out: Tensor, dy: Tensor, weights: Tensor, divisor: Tensor | None, target: Tensor, ignore: int) -> Thunks:
    yield lambda: out.copy_((weights * (dy if divisor is None else dy / divisor)).where(target != ignore, 0))


def _grad_axes(call: Call) -> Iterable[Axis]:
    yield Axis(dict.fromkeys(("x", "normalizer", "scales", "target"), 0), [0])
    yield Axis({"x": 1}, [1], first="first")


@kernel(axes=_grad_axes, flops=lambda call: 90 * call.out.numel, overwrites=lambda call: ["x"])
def logits_grad(out: Tensor, x: Tensor, normalizer: Tensor, scales: Tensor, target: Tensor, first: int) -> Thunks:
    """(softmax(x) - one_hot(target)) * scales."""

    def run() -> None:
        rounded = normalizer.to(x.dtype)
        factor = (rounded - normalizer).exp_().mul_(scales).to(x.dtype)
        torch.sub(x, rounded[:, None], out=out).exp_().mul_(factor[:, None])
        columns, mine = _own_columns(target, first, x.shape[1])
        out.scatter_add_(1, columns, -scales[:, None].where(mine, 0))

    yield run


@kernel(aten.nll_loss_forward.default, scratch=copies)
def _nll_loss(out: Tensor, total_weight: Tensor, **args: Any) -> Thunks:
    yield partial(aten.nll_loss_forward.output, *args.values(), output=out, total_weight=total_weight)


@kernel(aten.nll_loss_backward.default, scratch=copies)
def _nll_loss_grad(out: Tensor, **args: Any) -> Thunks:
    yield partial(aten.nll_loss_backward.grad_input, *args.values(), grad_input=out)
