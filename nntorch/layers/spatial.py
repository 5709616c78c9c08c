"""Convolution, pooling and other layers over (batch, channel, ...) images and signals."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from nntorch.layers.base import Example, Layer, Weighted, register_layer, require_rank
from nntorch.layers.padding import Padding, fitted_sides, for_pad, sides, symmetric
from nntorch.layers.part import Division
from nntorch.layers.properties import Count, Pair, PropertyError, hints
from nntorch.layers.weight import Weight

IMAGE = ("channels", "height", "width")


def _dilated(weight: Tensor, dilation: Sequence[int]) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], dilation, strict=True)]


def _convolve(
    kernel: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Padding,
    dilation: Sequence[int],
) -> Tensor:
    added = fitted_sides(padding, x.shape[2:], _dilated(weight, dilation), stride)
    if (even := symmetric(added)) is None:
        return kernel(F.pad(x, for_pad(added)), weight, bias, stride, 0, dilation)
    return kernel(x, weight, bias, stride, even, dilation)


@dataclass(frozen=True, kw_only=True)
class _ImageFilters(Weighted):
    filters: Count
    kernel_size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Padding = "valid"

    examples = (
        Example((2, 6, 6), filters=3, kernel_size=(3, 3), padding=(1, 1)),
        Example((2, 6, 7), filters=3, kernel_size=(2, 3), stride=(2, 2), dilation=(2, 1), padding="same"),
    )


@register_layer("conv2d")
class Conv2d(_ImageFilters):
    """A convolution over (batch, channels, height, width), with a weight [filters, channels, kh, kw]."""

    def weights(self, *inputs: Tensor) -> dict[str, Weight]:
        require_rank(inputs[0], *IMAGE)
        return {"weight": self.weight(self.filters, inputs[0].shape[1], *self.kernel_size), **self.bias(self.filters)}

    def forward(self, x: Tensor, *, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return _convolve(F.conv2d, x, weight, bias, self.stride, self.padding, self.dilation)

    def divisions(self, *inputs: Tensor) -> Iterator[Division]:
        yield Division(1, (None,), {"weight": 0, "bias": 0})


@register_layer("conv2dtranspose")
class Conv2dTranspose(_ImageFilters):
    """A transposed convolution. Each axis becomes (size - 1) * stride + dilated kernel - padding long."""

    def weights(self, *inputs: Tensor) -> dict[str, Weight]:
        require_rank(inputs[0], *IMAGE)
        weight = self.weight(inputs[0].shape[1], self.filters, *self.kernel_size, transposed=True)
        return {"weight": weight, **self.bias(self.filters)}

    def forward(self, x: Tensor, *, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        cut = sides(self.padding, x.shape[2:], _dilated(weight, self.dilation), self.stride)
        even = symmetric(cut)
        y = F.conv_transpose2d(x, weight, bias, self.stride, even or 0, dilation=self.dilation)
        return y if even else F.pad(y, [-size for size in for_pad(cut)])

    def divisions(self, *inputs: Tensor) -> Iterator[Division]:
        yield Division(1, (None,), {"weight": 1, "bias": 0})


@register_layer("conv1d")
class Conv1d(Weighted):
    """A convolution over (batch, channels, length), or channels:1:length in an INI file."""

    filters: Count
    kernel_size: Count
    stride: Count = 1
    dilation: Count = 1
    padding: Padding = "valid"

    ignored_in_ini = tuple(hints(Weighted))
    examples = (
        Example((2, 9), filters=3, kernel_size=3, stride=2),
        Example((2, 9), filters=3, kernel_size=2, dilation=2, padding="causal"),
    )

    def _signal(self, x: Tensor) -> Tensor:
        signal = x.squeeze(2) if x.ndim == 4 else x
        require_rank(signal, "channels", "length")
        return signal

    def weights(self, *inputs: Tensor) -> dict[str, Weight]:
        channels = self._signal(inputs[0]).shape[1]
        return {"weight": self.weight(self.filters, channels, self.kernel_size), **self.bias(self.filters)}

    def forward(self, x: Tensor, *, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = _convolve(F.conv1d, self._signal(x), weight, bias, [self.stride], self.padding, [self.dilation])
        return y.unsqueeze(2) if x.ndim == 4 else y

    def divisions(self, *inputs: Tensor) -> Iterator[Division]:
        yield Division(1, (None,), {"weight": 0, "bias": 0})

    def four_axis_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0], 1, shape[-1])


@register_layer("pooling2d")
class Pooling2d(Layer):
    """The maximum or the average of each window. Padding never wins a maximum and is not counted in an average.

    The default stride is 1, not the window's size. The global kinds give (batch, channels, 1, 1).
    """

    pooling: Literal["max", "average", "global_max", "global_average"]
    pool_size: Pair | None = None
    stride: Pair = (1, 1)
    padding: Padding = "valid"

    examples = (
        Example((2, 6, 6), pooling="max", pool_size=(2, 2), stride=(2, 2)),
        Example((2, 5, 5), pooling="max", pool_size=(2, 2), stride=(2, 2), padding="same"),
        Example((2, 5, 5), pooling="average", pool_size=(3, 3), padding=(1, 1)),
        Example((2, 5, 5), pooling="average", pool_size=(2, 2), stride=(2, 2), padding="same"),
        Example((2, 3, 3), pooling="global_max"),
        Example((2, 3, 3), pooling="global_average"),
    )

    def __post_init__(self) -> None:
        if self.pool_size is None and not self.pooling.startswith("global"):
            raise PropertyError(f"pool_size must be given for {self.pooling} pooling.")

    def forward(self, x: Tensor) -> Tensor:
        require_rank(x, *IMAGE)
        if self.pooling.startswith("global"):
            return x.amax((2, 3), keepdim=True) if self.pooling == "global_max" else x.mean((2, 3), keepdim=True)
        window, stride = self.pool_size, self.stride
        assert window is not None
        added = fitted_sides(self.padding, x.shape[2:], window, stride)
        if any(max(both) >= size for both, size in zip(added, window, strict=True)):
            raise ValueError(f"its padding must be smaller than its window of {window}")
        even = symmetric(added)
        # torch's kernels pad by at most half a window.
        if even is not None and all(2 * size <= most for size, most in zip(even, window, strict=True)):
            if self.pooling == "max":
                return F.max_pool2d(x, window, stride, even)
            return F.avg_pool2d(x, window, stride, even, count_include_pad=False)
        if self.pooling == "max":
            return F.max_pool2d(F.pad(x, for_pad(added), value=-math.inf), window, stride)
        inside = F.avg_pool2d(F.pad(x.new_ones(1, 1, *x.shape[2:]), for_pad(added)), window, stride)
        return F.avg_pool2d(F.pad(x, for_pad(added)), window, stride) / inside

    def along(self, axis: int, *inputs: Tensor) -> Literal["apart", "mixed"]:
        return "apart" if axis == 1 else "mixed"


@register_layer("upsample2d")
class Upsample2d(Layer):
    """Scales height and width by `kernel_size`. `bilinear` uses half-pixel centres."""

    kernel_size: Pair
    upsample: Literal["nearest", "bilinear"] = "nearest"

    examples = (Example((2, 3, 3), kernel_size=(2, 3)), Example((2, 3, 3), kernel_size=(2, 2), upsample="bilinear"))

    def forward(self, x: Tensor) -> Tensor:
        require_rank(x, *IMAGE)
        size = (x.shape[2] * self.kernel_size[0], x.shape[3] * self.kernel_size[1])
        return F.interpolate(x, size, mode=self.upsample)

    def along(self, axis: int, *inputs: Tensor) -> Literal["apart", "mixed"]:
        return "apart" if axis == 1 else "mixed"


@register_layer("channel_shuffle")
class ChannelShuffle(Layer):
    """Interleaves `split_number` groups of channels."""

    split_number: Count

    examples = (Example((6, 2, 2), split_number=2),)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] % self.split_number:
            raise ValueError(f"split_number is {self.split_number}, but must divide the {x.shape[1]} channels")
        return x.unflatten(1, (self.split_number, -1)).transpose(1, 2).flatten(1, 2)

    def four_axis_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape + (1,) * (3 - len(shape))
