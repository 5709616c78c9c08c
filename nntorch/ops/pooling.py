"""Pooling and resampling, which treat every sample and channel alone."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nntorch.ops.generic import describe
from nntorch.ops.pointwise import copy
from nntorch.ops.table import VECTOR, Axis, Builder, Thunks, aligned_axes, aten, kernel, lowering
from nntorch.program import Call, Ref

#: Below this many bytes, narrowing the indices costs more in calls than it saves.
_NARROW_FROM = 1 << 18


def _plane_axes(call: Call) -> Iterable[Axis]:
    return aligned_axes(call, range(call.out.ndim - 2))


def _rearranged(call: Call) -> int:
    """The kernels copy what is not laid out like the larger image."""
    tensors = call.inputs + call.results
    channels_last = max(tensors, key=lambda ref: ref.numel).strides[-3] == 1
    return sum(ref.nbytes for ref in tensors if not ref.dense or (ref.strides[-3] == 1) != channels_last)


_FACTS: dict[str, Any] = {"axes": _plane_axes, "scratch": _rearranged, "any_layout": True}


def _arranged(op: Any, like: Tensor, outs: dict[str, Tensor], *args: Any) -> Thunks:
    """CUDA's kernels restride a result that is not laid out like `like`, so they only ever get one that is."""
    layout = torch.channels_last if like.ndim == 4 and like.stride(1) == 1 else torch.contiguous_format
    if like.is_cpu or all(tensor.is_contiguous(memory_format=layout) for tensor in (like, *outs.values())):
        yield partial(op, *args, **outs)
        return

    def run() -> None:
        results = op.overloadpacket(*args)
        for out, result in zip(outs.values(), results if len(outs) > 1 else [results], strict=True):
            out.copy_(result)

    yield run


def _few_channels(x: Ref) -> bool:
    """The CPU kernel is vectorized across channels only, and these do not fill a vector."""
    return x.device.type == "cpu" and x.ndim == 4 and x.strides[1] == 1 and x.shape[1] < VECTOR <= x.shape[0]


def _max_pool_scratch(call: Call) -> int:
    return sum(ref.nbytes for ref in call.inputs + call.results) if _few_channels(call["x"]) else _rearranged(call)


@kernel(**_FACTS | {"scratch": _max_pool_scratch}, flops=lambda call: 100 * call["x"].numel)
def max_pool(out: Tensor, indices: Tensor, x: Tensor, window: tuple[Any, ...]) -> Thunks:
    if not _few_channels(Ref.constant(x)):
        return _arranged(aten.max_pool2d_with_indices.out, x, {"out": out, "indices": indices}, x, *window)
    pixels_first = x.permute(2, 3, 0, 1)

    def run() -> None:
        one_sample = pixels_first.contiguous().view(1, *x.shape[2:], -1).permute(0, 3, 1, 2)
        for target, result in zip(
            (out, indices), aten.max_pool2d_with_indices.default(one_sample, *window), strict=True
        ):
            target.copy_(result.view(out.shape))

    return [run]


@kernel(**_FACTS, flops=lambda call: 30 * call.out.numel)
def max_pool_grad(out: Tensor, dy: Tensor, indices: Tensor, window: tuple[Any, ...]) -> Thunks:
    # Only the shape and layout of the input are read, so the result stands in for it and it need not be kept.
    op = aten.max_pool2d_with_indices_backward.grad_input
    return _arranged(op, out, {"grad_input": out}, dy, out, *window, indices)


@kernel(**_FACTS)
def average_pool(out: Tensor, x: Tensor, window: tuple[Any, ...]) -> Thunks:
    return _arranged(aten.avg_pool2d.out, x, {"out": out}, x, *window)


@kernel(**_FACTS)
def average_pool_grad(out: Tensor, dy: Tensor, window: tuple[Any, ...]) -> Thunks:
    return _arranged(aten.avg_pool2d_backward.grad_input, out, {"grad_input": out}, dy, out, *window)


@lowering(aten.max_pool2d_with_indices.default)
def _max_pool(build: Builder, out: Ref, indices: Ref, self: Ref, **window: Any) -> None:
    build.call(max_pool, out, indices, x=self, window=tuple(window.values()))
    if indices.nbytes >= _NARROW_FROM:
        plane = self.shape[-2] * self.shape[-1]
        narrow = next(d for d in (torch.uint8, torch.int16, torch.int32, torch.int64) if plane <= torch.iinfo(d).max)
        build.saved[indices] = build.call(copy, indices.like(narrow), source=indices)


@lowering(aten.max_pool2d_with_indices_backward.default)
def _max_pool_grad(build: Builder, out: Ref, grad_output: Ref, self: Ref, indices: Ref, **window: Any) -> None:
    if indices in build.saved:
        indices = build.call(copy, indices.like(), source=build.saved[indices])
    build.call(max_pool_grad, out, dy=grad_output, indices=indices, window=tuple(window.values()))


@lowering(aten.avg_pool2d.default)
def _average_pool(build: Builder, out: Ref, self: Ref, **window: Any) -> None:
    build.call(average_pool, out, x=self, window=tuple(window.values()))


@lowering(aten.avg_pool2d_backward.default)
def _average_pool_grad(build: Builder, out: Ref, grad_output: Ref, self: Ref, **window: Any) -> None:
    build.call(average_pool_grad, out, dy=grad_output, window=tuple(window.values()))


describe(
    "_adaptive_avg_pool2d",
    "_adaptive_avg_pool2d_backward",
    "upsample_nearest2d",
    "upsample_bilinear2d",
    axes=_plane_axes,
    any_layout=True,
)
describe("upsample_nearest2d_backward", "upsample_bilinear2d_backward", any_layout=True)
