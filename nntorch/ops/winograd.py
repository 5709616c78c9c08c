"""3x3 convolution by Winograd's F(4x4, 3x3), which takes a quarter of the multiplications.

Each 6x6 patch of the input and each filter is mapped to 36 numbers whose products, summed over the channels, map back
to 4x4 outputs. All four steps are matrix products.
"""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from nntorch.ops.pointwise import copy
from nntorch.ops.table import Axis, Builder, Thunks, kernel
from nntorch.program import Call, Ref

_OUT, _PATCH = 4, 6
_CELLS = _PATCH**2
#: With infinity, the points at which the polynomials are evaluated. These round less than the usual 0, 1, -1, 2, -2.
_POINTS = (0.0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
#: Below these, the transforms cost more than the products save.
_MIN_CHANNELS, _MIN_PATCHES, _MIN_PRODUCTS = 48, 96, 1 << 29
#: The transformed filters are four times the weight, so they are made for this many of the 36 cells at a time.
_GROUP = 6


@cache
def _transforms(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """For flattened patches (36 x 36), filters (36 x 9) and outputs (36 x 16)."""

    def evaluation(terms: int) -> Tensor:
        rows = [[point**power for power in range(terms)] for point in _POINTS] + [[0.0] * (terms - 1) + [1.0]]
        return torch.tensor(rows, dtype=torch.float64, device="cpu")

    sides = (evaluation(_PATCH).inverse().t().contiguous(), evaluation(3), evaluation(_OUT))
    patches, filters, outputs = (torch.kron(side, side).to(dtype) for side in sides)
    return patches, filters, outputs


def _grid(y: Tensor | Ref) -> tuple[int, int]:
    return -(-y.shape[2] // _OUT), -(-y.shape[3] // _OUT)


def applies(x: Ref, weight: Ref, y: Ref, stride: list[int], padding: list[int], dilation: list[int]) -> bool:
    if x.device.type != "cpu" or x.dtype != torch.float32 or weight.shape[1:] != (x.shape[1], 3, 3):
        return False
    patches = y.shape[0] * _grid(y)[0] * _grid(y)[1]
    plain = {*stride, *dilation} == {1} and max(padding) <= 2 and weight.contiguous
    wide = min(weight.shape[:2]) >= _MIN_CHANNELS
    filled = patches * _OUT**2 <= 1.5 * y.numel / y.shape[1]
    return plain and wide and filled and patches >= _MIN_PATCHES and y.numel * x.shape[1] * 9 >= _MIN_PRODUCTS


def _part(spare: Tensor, *shape: int) -> Tensor:
    return spare.view(-1)[: torch.Size(shape).numel()].view(shape)


def _windows(image: Tensor, side: int) -> Tensor:
    """[row in window, column in window, sample, row, column, channel] of a channels-last image."""
    return image.unfold(1, side, _OUT).unfold(2, side, _OUT).permute(4, 5, 0, 1, 2, 3)


def _spread(
    image: Tensor, padding: Iterable[int], grid: tuple[int, int], transform: Tensor, to: Tensor, via: Tensor
) -> Thunks:
    """Put the transforms of the image's windows at the start of `to`, as [cell, patch, channel]."""
    count, channels, height, width = image.shape
    side, (top, left) = round(transform.shape[1] ** 0.5), padding
    source = image.permute(0, 2, 3, 1)
    framed = (count, *(_OUT * (size - 1) + side for size in grid), channels)
    if framed != source.shape:
        frame = _part(to, *framed)
        borders = (frame[:, :top], frame[:, top + height :], frame[:, :, :left], frame[:, :, left + width :])
        yield from (border.zero_ for border in borders if border.numel())
        yield partial(frame[:, top : top + height, left : left + width].copy_, source)
        source = frame
    windows = _part(via, side, side, count, *grid, channels)
    yield partial(windows.copy_, _windows(source, side))
    yield partial(torch.mm, transform, windows.view(side**2, -1), out=_part(to, _CELLS, windows[0, 0].numel()))


def _sample_axis(call: Call) -> Iterable[Axis]:
    names = ("x", "y") if "y" in call.args else ("x",)
    yield Axis(dict.fromkeys(names, 0), [None if "y" in call.args else 0, *[0] * (len(call.outs) - 1)])


def _flops(call: Call) -> float:
    y = call.args.get("y") or call.out
    patches, inputs, outputs = y.shape[0] * _grid(y)[0] * _grid(y)[1], call["x"].shape[1], y.shape[1]
    return 2 * _CELLS * patches * (inputs * outputs + 36 * inputs + 16 * outputs)


_FACTS: dict[str, Any] = {
    "axes": _sample_axis,
    "flops": _flops,
    "scratch": lambda call: (call.args.get("weight") or call.out).nbytes * _GROUP // 9,
    "heavy": True,
    "passes_per_tile": 12,
    "any_layout": True,
    "wants_channels_last": lambda call: True,
}


@kernel(**_FACTS)
def winograd(
    y: Tensor, a: Tensor, b: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, padding: list[int], flip: bool
) -> Thunks:
    """With `flip`, the filters are turned over and transposed, which gives the gradient of the input."""
    (count, channels, height, width), grid = y.shape, _grid(y)
    patches, (to_cells, to_filters, to_outputs) = count * grid[0] * grid[1], _transforms(y.dtype)
    yield from _spread(x, padding, grid, to_cells, a, b)
    cells, products = _part(a, _CELLS, patches, x.shape[1]), _part(b, _CELLS, patches, channels)
    groups = [
        *zip(*(t.split(_GROUP) for t in (to_filters.flip(1) if flip else to_filters, cells, products)), strict=True)
    ]

    def multiply() -> None:
        taps, filters = weight.reshape(-1, 9).t(), weight.new_empty(_GROUP, *weight.shape[:2])
        for transform, left, out in groups:
            torch.mm(transform, taps, out=filters.view(_GROUP, -1))
            torch.bmm(left, filters if flip else filters.mT, out=out)

    yield multiply
    outputs = _part(a, _OUT, _OUT, count, *grid, channels)
    yield partial(torch.mm, to_outputs.t(), products.view(_CELLS, -1), out=outputs.view(_OUT**2, -1))
    image = y.permute(0, 2, 3, 1)
    frame = _part(b, count, _OUT * grid[0], _OUT * grid[1], channels) if height % _OUT or width % _OUT else image
    yield partial(_windows(frame, _OUT).copy_, outputs)
    if frame is not image:
        yield partial(image.copy_, frame[:, :height, :width])
    if bias is not None:
        yield partial(image.add_, bias)


def _weight_grad(
    taps: Tensor, a: Tensor, b: Tensor, c: Tensor, x: Tensor, y: Tensor, padding: list[int], add: bool = False
) -> Thunks:
    grid, (to_cells, to_filters, to_outputs) = _grid(y), _transforms(y.dtype)
    patches, total = len(y) * grid[0] * grid[1], taps.view(9, -1)
    yield from _spread(x, padding, grid, to_cells, a, c)
    yield from _spread(y, (0, 0), grid, to_outputs, b, c)
    factors = _part(b, _CELLS, patches, y.shape[1]).mT, _part(a, _CELLS, patches, x.shape[1])
    groups = [*zip(*(tensor.split(_GROUP) for tensor in (to_filters, *factors)), strict=True)]

    def multiply() -> None:
        filters = taps.new_empty(_GROUP, *taps.shape[1:])
        for index, (transform, left, right) in enumerate(groups):
            total.addmm_(
                transform.t(), torch.bmm(left, right, out=filters).view(_GROUP, -1), beta=int(add or index > 0)
            )

    yield multiply


@kernel(**_FACTS, accumulate=partial(_weight_grad, add=True))
def winograd_weight_grad(*outs: Tensor, **args: Any) -> Thunks:
    """The gradient as [tap, output channel, input channel]."""
    return _weight_grad(*outs, **args)  # type: ignore[arg-type]


def _spares(x: Ref, y: Ref, count: int) -> list[Ref]:
    each = _CELLS * _grid(y)[0] * _grid(y)[1] * max(x.shape[1], y.shape[1])
    return [Ref.new((x.shape[0], each), x.dtype, x.device) for _ in range(count)]


def forward(build: Builder, y: Ref, x: Ref, weight: Ref, bias: Ref | None, padding: list[int]) -> None:
    build.call(winograd, y, *_spares(x, y, 2), x=x, weight=weight, bias=bias, padding=padding, flip=False)


def input_grad(build: Builder, dx: Ref, dy: Ref, weight: Ref, padding: list[int]) -> None:
    rest = [2 - each for each in padding]
    build.call(winograd, dx, *_spares(dy, dx, 2), x=dy, weight=weight, bias=None, padding=rest, flip=True)


def weight_grad(build: Builder, dweight: Ref, x: Ref, dy: Ref, padding: list[int]) -> None:
    taps = Ref.new((9, *dweight.shape[:2]), dweight.dtype, dweight.device)
    build.call(winograd_weight_grad, taps, *_spares(x, dy, 3), x=x, y=dy, padding=padding)
    build.call(copy, dweight, source=taps.view(3, 3, *dweight.shape[:2]).permute((2, 3, 0, 1)))
