"""Convolution, with its two gradients as calls of their own.

torch's kernels allocate their results, so these run in tiles and copy. A 1x1 convolution over channels-last tensors
is a matrix product, which writes into the arena itself.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nntorch.native.channels import depthwise, depthwise_filters
from nntorch.native.launch import borrowing, shares
from nntorch.ops import winograd
from nntorch.ops.generic import describe
from nntorch.ops.matmul import multiply
from nntorch.ops.reductions import total
from nntorch.ops.table import VECTOR, Axis, Builder, Thunk, Thunks, aten, compilable, has_rows, kernel, lowering, rows
from nntorch.program import Call, Ref


class Window(NamedTuple):
    stride: list[int]
    padding: list[int]
    dilation: list[int]


def _operands(call: Call) -> tuple[Ref, Ref, Ref]:
    """The input, the weight and the output of the convolution, whichever of them this call computes."""
    x, weight, y = (call.args.get(name) or call.out for name in ("x", "weight", "y"))
    return x, weight, y


def _axes(call: Call) -> Iterable[Axis]:
    x, weight, y = _operands(call)
    result = next(name for name in ("x", "weight", "y") if name not in call.args)
    cuts: list[dict[str, int]] = [{"x": 0, "y": 0}]
    if x.shape[1] == weight.shape[1]:
        cuts += [{"weight": 0, "bias": 0, "y": 1}, {"x": 1, "weight": 1}]
    elif weight.shape[1] == 1 and x.shape[1] == y.shape[1]:
        cuts += [{"x": 1, "weight": 0, "bias": 0, "y": 1}]
    for cut in cuts:
        args = {name: dim for name, dim in cut.items() if call.args.get(name) is not None}
        yield Axis(args, [cut.get(result)], once=("bias",) if result == "y" and "y" not in cut else ())


def _flops(call: Call) -> float:
    _, weight, y = _operands(call)
    # With few channels in a group, the kernels cannot fill their vectors.
    each = 2 if "weight" in call.args else 3
    return each * y.numel * math.prod(weight.shape[2:]) * max(weight.shape[1], 4)


def _is_matmul(x: Any, weight: Any, y: Any, window: Window) -> bool:
    """For tensors or refs alike. cuDNN is left its 1x1 convolutions, since it may use another precision."""
    unit = {*weight.shape[2:], *window.stride} == {1} and not any(window.padding) and x.shape[1] == weight.shape[1]
    return unit and x.device.type == "cpu" and has_rows(x) and has_rows(y)


def _is_depthwise(x: Any, weight: Any, y: Any) -> bool:
    own_filters = x.ndim == 4 and weight.shape[1] == 1 and x.shape[1] == y.shape[1]
    return own_filters and compilable(x, weight, y) and has_rows(x) and has_rows(y)


def _depthwise(
    out: Tensor, image: Tensor, weight: Tensor, bias: Tensor | None, window: Window, backward: bool
) -> Thunks:
    spare = weight.new_empty(weight[0].numel() + 1, len(weight))
    taps, shift = spare[1:].view(*weight.shape[2:], -1), None if bias is None else spare[0]
    thunks: list[Thunk] = [partial(taps.copy_, weight[:, 0].permute(1, 2, 0))]
    thunks += [] if bias is None else [partial(spare[0].copy_, bias)]
    return borrowing(spare, [*thunks, depthwise(out, image, taps, shift, window, backward, shares(out.numel() * 4))])


def _skips_narrow_pixels(x: Any, weight: Any, window: Window) -> bool:
    """oneDNN's channels-last weight gradient of a strided 1x1 kernel overruns a buffer if channels fill no vector."""
    strided = {*weight.shape[2:]} == {1} and {*window.stride} != {1} and not any(window.padding)
    return strided and x.device.type == "cpu" and weight.shape[1] < 2 * VECTOR


def _scratch(call: Call) -> int:
    x, weight, y = _operands(call)
    if _is_matmul(x, weight, y, call["window"]):
        return 0
    if _is_depthwise(x, weight, y):
        return (torch.get_num_threads() + 1) * weight.nbytes
    copied = sum(ref.nbytes for ref in (x, y) if ref is call.out or ref.strides[1] != 1 or not ref.dense)
    copied += x.nbytes + y.nbytes if x is call.out and x.shape[1] < VECTOR else 0
    copied += x.nbytes if weight is call.out and _skips_narrow_pixels(x, weight, call["window"]) else 0
    # Other types take torch's own kernel on the CPU, which unfolds the input.
    unfolds = x.device.type == "cpu" and x.dtype != torch.float32
    unfolded = y.numel // y.shape[1] * math.prod(weight.shape[1:]) * x.dtype.itemsize if unfolds else 0
    return copied + unfolded + 3 * weight.nbytes


def _wants_channels_last(call: Call) -> bool:
    return _operands(call)[0].ndim == 4


def _matrix(weight: Tensor) -> Tensor:
    return weight.view(weight.shape[:2])


def _arrange(image: Tensor) -> Tensor:
    return image.to(memory_format=torch.channels_last) if image.ndim == 4 else image


def _backward(y: Tensor, x: Tensor, weight: Tensor, window: Window, which: int) -> Tensor:
    groups, wanted = x.shape[1] // weight.shape[1], [index == which for index in range(3)]
    no_padding = [0] * len(window.stride)
    return aten.convolution_backward.default(y, x, weight, None, *window, False, no_padding, groups, wanted)[which]


_FACTS: dict[str, Any] = {
    "axes": _axes,
    "flops": _flops,
    "scratch": _scratch,
    "heavy": True,
    "passes_per_tile": 3,
    "compiles": True,
    "any_layout": True,
    "wants_channels_last": _wants_channels_last,
}


@kernel(**_FACTS)
def convolution(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Thunks:
    if _is_matmul(x, weight, y, window):
        yield multiply(rows(y), rows(x), _matrix(weight).t(), bias)
    elif _is_depthwise(x, weight, y):
        yield from _depthwise(y, x, weight, bias, window, backward=False)
    else:
        rest = (*window, False, [0] * len(window.stride), x.shape[1] // weight.shape[1])
        yield lambda: y.copy_(torch.convolution(_arrange(x), weight, bias, *rest))


@kernel(**_FACTS)
def convolution_input_grad(x: Tensor, y: Tensor, weight: Tensor, window: Window) -> Thunks:
    if _is_matmul(x, weight, y, window):
        yield multiply(rows(x), rows(y), _matrix(weight))
    elif _is_depthwise(x, weight, y):
        yield from _depthwise(x, y, weight, None, window, backward=True)
    elif x.is_cpu and x.shape[1] < VECTOR:
        # The channels-last kernel would leave most of each vector empty.
        yield lambda: x.copy_(_backward(y.contiguous(), x.new_empty(x.shape), weight, window, 0))
    else:
        # Only the shape and layout of the input are read, so the result stands in for it.
        yield lambda: x.copy_(_backward(_arrange(y), x, weight, window, 0))


def _weight_grad(weight: Tensor, y: Tensor, x: Tensor, window: Window, add: bool = False) -> Thunks:
    if _is_matmul(x, weight, y, window):
        yield multiply(_matrix(weight), rows(y).t(), rows(x), _matrix(weight) if add else None)
    elif _is_depthwise(x, weight, y):
        parts, taps = y.new_empty(shares(y.numel() * 4), *weight.shape[2:], len(weight)), weight[:, 0].permute(1, 2, 0)
        finish = taps.add_ if add else taps.copy_
        yield from borrowing(parts, [parts.zero_, depthwise_filters(parts, y, x, window), lambda: finish(parts.sum(0))])
    elif _skips_narrow_pixels(x, weight, window):
        kept = x[tuple(slice(None, None, step) for step in (1, 1, *window.stride))]
        yield from _weight_grad(weight, y, kept, window._replace(stride=[1] * len(window.stride)), add)
    else:
        store = weight.add_ if add else weight.copy_
        yield lambda: store(_backward(_arrange(y), _arrange(x), weight, window, 1))


@kernel(**_FACTS, accumulate=partial(_weight_grad, add=True))
def convolution_weight_grad(weight: Tensor, y: Tensor, x: Tensor, window: Window) -> Thunks:
    return _weight_grad(weight, y, x, window)


def _window(x: Ref, weight: Ref, args: dict[str, Any]) -> Window | None:
    if args["transposed"] or not (x.numel and weight.numel) or x.ndim != weight.ndim:
        return None
    spread = ((args[name] * (x.ndim - 2))[: x.ndim - 2] for name in Window._fields)
    return Window(*spread)


@lowering(aten.convolution.default)
def _forward(build: Builder, out: Ref, input: Ref, weight: Ref, bias: Ref | None, **args: Any) -> bool:
    window = _window(input, weight, args)
    if window and winograd.applies(input, weight, out, *window):
        winograd.forward(build, out, input, weight, bias, window.padding)
    elif window:
        build.call(convolution, out, x=input, weight=weight, bias=bias, window=window)
    return window is not None


@lowering(aten.convolution_backward.default)
def _gradients(build: Builder, *outs: Ref | None, grad_output: Ref, input: Ref, weight: Ref, **args: Any) -> bool:
    window = _window(input, weight, args)
    if window is None:
        return False
    dx, dweight, dbias = (out if wanted else None for out, wanted in zip(outs, args["output_mask"], strict=True))
    fewer_products = winograd.applies(input, weight, grad_output, *window)
    if dweight is not None and fewer_products:
        winograd.weight_grad(build, dweight, input, grad_output, window.padding)
    elif dweight is not None:
        build.call(convolution_weight_grad, dweight, y=grad_output, x=input, window=window)
    if dbias is not None:
        build.call(total, dbias, x=grad_output, dims=(0, *range(2, input.ndim)), keepdim=False)
    if dx is not None and fewer_products:
        winograd.input_grad(build, dx, grad_output, weight, window.padding)
    elif dx is not None:
        build.call(convolution_input_grad, dx, y=grad_output, weight=weight, window=window)
    return True


# What is left to these two is transposed convolution.
describe(
    "convolution",
    axes=lambda call: [Axis({"input": 0}, [0])],
    flops=lambda call: 2.2 * call["input"].numel * math.prod(call["weight"].shape[1:]),
    heavy=True,
    any_layout=True,
)
describe(
    "convolution_backward",
    axes=lambda call: [Axis({"grad_output": 0, "input": 0}, [0, None, None])],
    flops=lambda call: 4.4 * call["input"].numel * math.prod(call["weight"].shape[1:]),
    heavy=True,
    any_layout=True,
)
