"""Ops in which each element of the result depends on the same element of the arguments."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from nntorch.ops.generic import generic
from nntorch.ops.table import (
    FULL_PRECISION,
    Axis,
    Builder,
    Kernel,
    Thunks,
    aligned_axes,
    aten,
    kernel,
    lowering,
    op_name,
)
from nntorch.program import Call, Ref
from nntorch.trace.schema import out_form, positional_names, written_names

_ARITHMETIC = {"add", "sub", "mul", "div"}
#: Called as `torch.NAME(..., out=)`, which is quicker to enter than `torch.ops` and takes numbers for tensors.
_DIRECT = _ARITHMETIC | {"pow", "neg", "where", "addcmul", "clamp", "clamp_min", "sigmoid", "tanh", "exp", "rsqrt"}
#: Pointwise, although torch does not tag them so.
_UNTAGGED = {"hardswish", "leaky_relu"} | {
    f"{name}_backward"
    for name in ("hardtanh", "hardswish", "hardsigmoid", "leaky_relu", "elu", "softplus", "mish", "hardshrink")
}
#: Work per element of the ops that cost more than a pass over memory.
_FLOPS = {"tanh": 200, "mish": 300, "softplus": 200} | dict.fromkeys(
    ("exp", "log", "sigmoid", "gelu", "gelu_backward", "silu", "silu_backward", "erf", "sin", "cos", "elu", "where"), 70
)


def elementwise_axes(call: Call) -> Iterable[Axis]:
    return aligned_axes(call, range(call.out.ndim))


def _any_argument(call: Call) -> Iterable[str]:
    return call.args


ELEMENTWISE: dict[str, Any] = {"axes": elementwise_axes, "overwrites": _any_argument, "any_layout": True}


@cache
def is_pointwise(op: Any) -> bool:
    tagged = torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in _UNTAGGED
    return tagged and op.namespace == "aten" and not written_names(op) and op.overloadpacket is not aten.frexp


@cache
def pointwise(op: Any) -> Kernel:
    name, out_op = op.overloadpacket.__name__, out_form(op)

    def flops(call: Call) -> int:
        return call.out.numel * _FLOPS.get(name, 0)

    def bind_direct(out: Tensor, **args: Any) -> Thunks:
        leading = [args.pop(key) for key in positional_names(op)[:2]]
        if name in _ARITHMETIC and out.dtype in FULL_PRECISION and isinstance(leading[1], int | float):
            leading[1] = _number(leading[1], out.dtype) if leading[0].dtype == out.dtype else leading[1]
        yield partial(getattr(torch, name), *leading, **args, out=out)

    def bind_out(out: Tensor, **args: Any) -> Thunks:
        leading = [args.pop(key) for key in positional_names(op)]
        if name.startswith("gelu") and not out.is_contiguous() and any(t.is_contiguous() for t in leading):
            # oneDNN takes contiguous arguments, and then silently leaves a result with other strides unwritten.
            yield lambda: out.copy_(op(*leading, **args))
        else:
            yield partial(out_op, *leading, **args, **{written_names(out_op)[0]: out})

    if name in _DIRECT or out_op is not None:
        return Kernel(op_name(op), bind_direct if name in _DIRECT else bind_out, flops=flops, **ELEMENTWISE)
    return generic(op, flops=flops, **ELEMENTWISE)


def _number(value: float, dtype: torch.dtype) -> Tensor:
    """Wrapped once here, or torch would wrap it at every call."""
    return torch.tensor(value, dtype=dtype, device="cpu")


ADD, MUL, DIV = pointwise(aten.add.Tensor), pointwise(aten.mul.Tensor), pointwise(aten.div.Tensor)
ADDCMUL = pointwise(aten.addcmul.default)


@kernel(**ELEMENTWISE)
def copy(out: Tensor, source: Tensor) -> Thunks:
    # Converting from bytes is vectorized, and converting from bool is not.
    yield partial(out.copy_, source.view(torch.uint8) if source.dtype == torch.bool != out.dtype else source)


@kernel(**ELEMENTWISE)
def fill(out: Tensor, value: Any) -> Thunks:
    yield partial(out.fill_, value)


@kernel(any_layout=True)
def empty(out: Tensor) -> Thunks:
    yield from ()


@kernel(
    axes=lambda call: aligned_axes(call, range(call["total"].ndim), call["total"].ndim), mutates=lambda _: ["total"]
)
def add_to(total: Tensor, term: Tensor, alpha: float) -> Thunks:
    yield partial(total.add_, term, alpha=alpha)


@lowering(aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default)
def _copy(build: Builder, out: Ref, self: Ref, **options: Any) -> None:
    build.call(copy, out, source=self)


def _lower_fill(value: Any, *ops: Any) -> None:
    @lowering(*ops)
    def lower(build: Builder, out: Ref, **args: Any) -> None:
        build.call(fill, out, value=args[value] if isinstance(value, str) else value)


_lower_fill(0, aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten._efficientzerotensor.default)
_lower_fill(1, aten.ones.default, aten.ones_like.default, aten.new_ones.default)
_lower_fill("fill_value", aten.full.default, aten.full_like.default, aten.new_full.default)
_lower_fill("s", aten.scalar_tensor.default)


@lowering(
    aten.empty.memory_format,
    aten.empty_like.default,
    aten.empty_strided.default,
    aten.new_empty.default,
    aten.new_empty_strided.default,
)
def _empty(build: Builder, out: Ref, **args: Any) -> None:
    build.call(empty, out)


@lowering(aten.relu.default)
def _relu(build: Builder, out: Ref, self: Ref) -> None:
    build.call(pointwise(aten.clamp_min.default), out, self=self, min=0)


@lowering(aten.masked_fill.Scalar)
def _masked_fill(build: Builder, out: Ref, self: Ref, mask: Ref, value: Any) -> None:
    filler = build.call(fill, Ref.new((), out.dtype, out.device), value=value)
    build.call(pointwise(aten.where.self), out, condition=mask, self=filler, other=self)


@lowering(aten.mse_loss_backward.default)
def _mse_backward(build: Builder, out: Ref, grad_output: Ref, self: Ref, target: Ref, reduction: int) -> bool:
    if not (out.shape == self.shape == target.shape and out.dtype in FULL_PRECISION and out.numel):
        return False
    error = build.call(pointwise(aten.sub.Tensor), out.like(), self=self, other=target)
    scale = build.call(MUL, grad_output.like(), self=grad_output, other=2 / (out.numel if reduction == 1 else 1))
    build.call(MUL, out, self=error, other=scale)
    return True
