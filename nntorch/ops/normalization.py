"""Normalization. Batch norm is taken apart into sums and pointwise ops.

The sums can be gathered tile by tile and still cover the whole batch, the pointwise part is cheap to repeat, and the
running statistics are updated by a call of their own that is never repeated.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nntorch.native.channels import centred_sums
from nntorch.native.launch import borrowing, shares
from nntorch.ops.generic import allocations, describe, run_and_copy
from nntorch.ops.pointwise import ADDCMUL, MUL, copy
from nntorch.ops.table import (
    FULL_PRECISION,
    Axis,
    Builder,
    Thunks,
    aligned_axes,
    aten,
    compilable,
    has_rows,
    kernel,
    lowering,
    rows,
)
from nntorch.program import Call, Ref

#: A sum of so few terms is accurate as it is, and so many running sums fit the first-level cache.
_SHORT_SUM, _SIDE_BY_SIDE = 256, 3072
#: With fewer elements, compiling a kernel would never pay.
_COMPILE_FROM = 1 << 15


def _image_axes(call: Call) -> Iterable[Axis]:
    for dim in range(call["x"].ndim):
        vectors = {"mean": 0, "invstd": 0} if dim == 1 else {}
        yield Axis({"x": dim, "dy": dim} | vectors, [0 if dim == 1 else None] * 2)


def _channel_axis(call: Call) -> Iterable[Axis]:
    return aligned_axes(call, [0], ndim=1)


def _in_one_pass(*images: Any) -> bool:
    return math.prod(images[0].shape) >= _COMPILE_FROM and compilable(*images) and all(map(has_rows, images))


def _parts(x: Tensor) -> Tensor:
    """Two sums for each thread and channel. In float64, they lose nothing that float32 could show."""
    return x.new_empty(shares(x.numel()), 2, x.shape[1], dtype=torch.float64)


def _gapped(call: Call) -> int:
    images = [call[name] for name in ("x", "dy") if name in call.args]
    return 0 if _in_one_pass(*images) else sum(ref.nbytes for ref in call.inputs if not ref.dense)


def _dense(image: Tensor) -> Tensor:
    """The CPU kernels are vectorized only for dense images, and only if the two that they get are laid out alike."""
    return image.movedim(1, -1).reshape(-1, image.shape[1]).contiguous() if image.stride(1) == 1 else image.contiguous()


def _folds(image: Tensor) -> int:
    """How many pixels to sum side by side, as if they were more channels.

    For channels-last images the CPU kernel keeps one running float per channel. Over a flat background its roundings
    all go one way, and leave a mean that is wrong in the third digit.
    """
    if not image.is_cpu or image.stride(1) != 1:
        return 1
    pixels = image.numel() // image.shape[1]
    most = min(pixels // _SHORT_SUM, _SIDE_BY_SIDE // image.shape[1])
    return next((folds for folds in range(most, 1, -1) if pixels % folds == 0), 1)


def _pool_moments(total: Tensor, part: Tensor, out: Tensor) -> None:
    """The moments of two sets together. Sums of squares would lose a variance that is small beside its mean."""
    count, mean, variance = out
    share, shift = part[0] / count.add_(part[0]), part[1] - mean
    step = share * shift
    mean.add_(step)
    variance.addcmul_(step, shift).lerp_(part[2], share)


def _moments_axes(call: Call) -> Iterable[Axis]:
    return (Axis({"x": dim}, [1 if dim == 1 else None], combine=_pool_moments) for dim in range(call["x"].ndim))


@kernel(axes=_moments_axes, scratch=_gapped, any_layout=True, compiles=True)
def moments(out: Tensor, x: Tensor) -> Thunks:
    """A row each for the channels' count, mean and biased variance."""
    count, mean, variance = out
    yield partial(count.fill_, x.numel() // x.shape[1])
    if _in_one_pass(x):
        # Sums around the first pixel keep a variance that is small beside its mean.
        parts, first, both = _parts(x), rows(x)[0], out[1:]
        summing = [parts.zero_, centred_sums(parts, rows(x), first, rows(x), first)]
        yield from borrowing(parts, [*summing, lambda: torch.sum(parts, 0, out=both).div_(count)])
        yield lambda: (variance.addcmul_(mean, mean, value=-1), mean.add_(first))
    else:
        yield partial(_folded_moments, mean, variance, x, _folds(x))


def _folded_moments(mean: Tensor, variance: Tensor, x: Tensor, folds: int) -> None:
    image = _dense(x).view(-1, folds * x.shape[1]) if folds > 1 else _dense(x)
    means, variances = torch.batch_norm_update_stats(image, None, None, 0.0)
    if folds > 1:
        # The variance of the whole is the mean of the variances plus the variance of the means.
        means, between = torch.batch_norm_update_stats(means.view(folds, -1), None, None, 0.0)
        variances = between.add_(variances.view(folds, -1).sum(0), alpha=1 / folds)
    mean.copy_(means)
    variance.copy_(variances)


@kernel(axes=_channel_axis)
def statistics(mean: Tensor, invstd: Tensor, batch: Tensor, eps: float) -> Thunks:
    _, own_mean, variance = batch
    yield partial(mean.copy_, own_mean)
    yield lambda: invstd.copy_((variance + eps).rsqrt_())


@kernel(axes=_channel_axis, mutates=lambda call: ("mean", "variance"), unversioned=True)
def update_running(mean: Tensor, variance: Tensor, batch: Tensor, count: int, momentum: float) -> Thunks:
    (_, own_mean, own_variance), mean, variance = batch, mean.data, variance.data

    def run() -> None:
        mean.mul_(1 - momentum).add_(own_mean, alpha=momentum)
        variance.mul_(1 - momentum).add_(own_variance, alpha=momentum * count / (count - 1))

    yield run


@kernel(axes=_channel_axis)
def affine(
    scale: Tensor, shift: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Thunks:
    """The normalization as x * scale + shift. Later calls read these, so the weights can be updated early."""

    def run() -> None:
        torch.mul(invstd, 1 if weight is None else weight, out=scale)
        torch.mul(mean, scale, out=shift).neg_().add_(0 if bias is None else bias)

    yield run


@kernel(axes=_image_axes, scratch=_gapped, any_layout=True, compiles=True)
def gradient_sums(dweight: Tensor, dbias: Tensor, dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor) -> Thunks:
    def run() -> None:
        dense = _dense(x)
        grad = dy.movedim(1, -1).reshape(dense.shape) if x.stride(1) == 1 else dy
        sums = aten.native_batch_norm_backward.default(
            grad.contiguous(), dense, invstd, None, None, mean.contiguous(), invstd, True, 0.0, [False, True, True]
        )
        dweight.copy_(sums[1])
        dbias.copy_(sums[2])

    def finish() -> None:
        plain, products = parts.sum(0)
        dbias.copy_(plain)
        dweight.copy_(products).mul_(invstd)

    if _in_one_pass(x, dy) and mean.is_contiguous():
        parts = _parts(x)
        yield from borrowing(parts, [parts.zero_, centred_sums(parts, rows(dy), None, rows(x), mean), finish])
    else:
        yield run


@kernel(axes=_channel_axis)
def gradient_affine(
    slope: Tensor,
    level: Tensor,
    dweight: Tensor,
    dbias: Tensor,
    mean: Tensor,
    invstd: Tensor,
    scale: Tensor,
    count: int,
) -> Thunks:
    """The input's gradient as dy * scale + x * slope + level."""

    def run() -> None:
        share = scale / -count
        torch.mul(dweight, invstd, out=slope).mul_(share)
        torch.mul(dbias, share, out=level).addcmul_(slope, mean, value=-1)

    yield run


def _per_channel(vector: Ref, image: Ref) -> Ref:
    return vector.view(vector.numel, *[1] * (image.ndim - 2))


def _lowers(x: Ref, *vectors: Ref | None) -> bool:
    alike = all(vector is None or vector.dtype == x.dtype for vector in vectors)
    return alike and x.dtype in FULL_PRECISION and x.numel > x.shape[1]


@lowering(aten.native_batch_norm.default)
def _batch_norm(
    build: Builder,
    out: Ref,
    mean: Ref,
    invstd: Ref,
    *,
    input: Ref,
    running_mean: Ref | None,
    running_var: Ref | None,
    training: bool,
    momentum: float,
    eps: float,
    **weights: Ref | None,
) -> bool:
    if not _lowers(input, running_mean, running_var, *weights.values()):
        return False
    vector, key = Ref.new(input.shape[1:2], input.dtype, input.device), mean.storage
    if training:
        batch = build.call(moments, Ref.new((3, vector.numel), torch.float64, input.device), x=input)
        build.call(statistics, mean, invstd, batch=batch, eps=eps)
        if running_mean is not None:
            running, count = {"mean": running_mean, "variance": running_var}, input.numel // vector.numel
            build.call(update_running, **running, batch=batch, count=count, momentum=momentum)
    else:
        assert running_mean and running_var
        saved, mean, invstd = (mean, invstd), running_mean, _running_invstd(build, running_var, eps)
        # These results are empty on the CPU.
        for result, source in zip(saved, (mean, invstd), strict=True):
            build.call(copy, result, source=source.narrow(0, 0, result.numel))
    scale, shift = vector.like(), vector.like()
    build.call(affine, scale, shift, mean=mean, invstd=invstd, **weights)
    build.call(ADDCMUL, out, self=_per_channel(shift, input), tensor1=input, tensor2=_per_channel(scale, input))
    build.saved[key] = mean, invstd
    return True


@lowering(aten.cudnn_batch_norm.default)
def _cudnn_batch_norm(
    build: Builder, *outs: Ref, exponential_average_factor: float, epsilon: float, **args: Any
) -> Any:
    return _batch_norm(build, *outs[:3], momentum=exponential_average_factor, eps=epsilon, **args)


@kernel(axes=_channel_axis)
def _inverse_std(out: Tensor, variance: Tensor, eps: float) -> Thunks:
    yield lambda: torch.add(variance, eps, out=out).rsqrt_()


def _running_invstd(build: Builder, variance: Ref, eps: float) -> Ref:
    return build.call(_inverse_std, variance.like(), variance=variance, eps=eps)


@lowering(aten.native_batch_norm_backward.default)
def _batch_norm_backward(
    build: Builder, *outs: Ref | None, grad_out: Ref, input: Ref, save_mean: Ref | None, train: bool, **args: Any
) -> bool:
    if save_mean is None or save_mean.storage not in build.saved:
        return False
    mean, invstd = build.saved[save_mean.storage]
    if not train:
        # torch reads the running statistics again, and a later forward in train mode may have changed them.
        mean, invstd = args["running_mean"], _running_invstd(build, args["running_var"], args["eps"])
    scale = build.call(MUL, invstd.like(), self=invstd, other=args["weight"]) if args["weight"] else invstd
    dx, dweight, dbias = (out if wanted else None for out, wanted in zip(outs, args["output_mask"], strict=True))
    sums = {"dweight": dweight or mean.like(), "dbias": dbias or mean.like()}
    build.call(gradient_sums, *sums.values(), dy=grad_out, x=input, mean=mean, invstd=invstd)
    if dx is not None and not train:
        build.call(MUL, dx, self=grad_out, other=_per_channel(scale, input))
    elif dx is not None:
        slope, level, count = mean.like(), mean.like(), input.numel // mean.numel
        build.call(gradient_affine, slope, level, **sums, mean=mean, invstd=invstd, scale=scale, count=count)
        rest = build.call(
            ADDCMUL, dx.like(), self=_per_channel(level, input), tensor1=input, tensor2=_per_channel(slope, input)
        )
        build.call(ADDCMUL, dx, self=rest, tensor1=grad_out, tensor2=_per_channel(scale, input))
    return True


@lowering(aten.cudnn_batch_norm_backward.default)
def _cudnn_batch_norm_backward(build: Builder, *outs: Ref, grad_output: Ref, **args: Any) -> Any:
    return _batch_norm_backward(build, *outs, grad_out=grad_output, train=True, output_mask=[True] * 3, **args)


def _running_statistics(call: Call) -> Iterable[str]:
    """The schemas of these ops do not say that they update them."""
    return ("running_mean", "running_var") if call.args.get("training", True) else ()


_RUNNING: dict[str, Any] = {"mutates": _running_statistics, "unversioned": True}
describe("native_batch_norm", "batch_norm_update_stats", **_RUNNING, any_layout=True)
describe("cudnn_batch_norm", **_RUNNING, any_layout=True, opaque=(3,))
describe("miopen_batch_norm", **_RUNNING)
describe("native_batch_norm_backward", any_layout=True)


def _token_axes(call: Call) -> Iterable[Axis]:
    backward = "grad_out" in call.args
    for dim in range(call["input"].ndim - len(call["normalized_shape"])):
        names = ("grad_out", "input", "mean", "rstd") if backward else ("input",)
        yield Axis(dict.fromkeys(names, dim), [dim, None, None] if backward else [dim] * 3)


def _sample_axis(call: Call) -> Iterable[Axis]:
    backward = "grad_out" in call.args
    names = ("grad_out", "input", "mean", "rstd") if backward else ("input",)
    yield Axis(dict.fromkeys(names, 0), [0, None, None] if backward else [0] * 3, length="N")


describe("native_layer_norm", axes=_token_axes, overwrites=lambda call: ["input"])
describe("native_group_norm", "native_group_norm_backward", axes=_sample_axis)


@kernel(
    aten.native_layer_norm_backward.default,
    axes=_token_axes,
    overwrites=lambda call: ["grad_out", "input"],
    scratch=allocations,
)
def _layer_norm_backward(*outs: Tensor | None, **args: Any) -> Thunks:
    """torch reads the statistics as if they were contiguous, which those of a tile of tokens are not."""
    for name in ("mean", "rstd"):
        if not args[name].is_contiguous():
            gathered = torch.empty(args[name].shape, dtype=args[name].dtype, device=args[name].device)
            yield partial(gathered.copy_, args[name])
            args[name] = gathered
    yield from run_and_copy(aten.native_layer_norm_backward.default, *outs, **args)
