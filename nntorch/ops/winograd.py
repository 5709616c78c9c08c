"""3x3 convolution by Winograd's F(4x4, 3x3), which takes a quarter of the multiplications.

Each 6x6 patch of the input and each filter is mapped to 36 numbers whose products, summed over the channels, map back
to 4x4 outputs. All four steps are matrix products.
"""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from nntorch.ops.table import Axis, Builder, Thunks, kernel
from nntorch.program import Call, Ref

_OUT, _PATCH = 4, 6
_CELLS = _PATCH**2
#: With infinity, the points at which the polynomials are evaluated. These round less than the usual 0, 1, -1, 2, -2.
_POINTS = (0.0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
#: Below these, the transforms cost more than the products save.
_MIN_CHANNELS, _MIN_PATCHES, _MIN_PRODUCTS = 48, 96, 1 << 29
#: The transformed filters are four times the weight, and exist whole.
_MAX_WEIGHT_BYTES = 12 << 20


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
    wide = min(weight.shape[:2]) >= _MIN_CHANNELS and weight.nbytes <= _MAX_WEIGHT_BYTES
    filled = patches * _OUT**2 <= 1.5 * y.numel / y.shape[1]
    return (
        plain
        and wide
        and filled
        and patches >= max(_MIN_PATCHES, min(weight.shape[:2]) / 2)
        and y.numel * x.shape[1] * 9 >= _MIN_PRODUCTS
    )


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
    "heavy": True,
    "any_layout": True,
    "wants_channels_last": lambda _: True,
}


@kernel(flops=lambda call: 30 * call.out.numel)
def _filters(out: Tensor, weight: Tensor, flip: bool) -> Thunks:
    transform = _transforms(out.dtype)[1]
    yield partial(torch.mm, transform.flip(1) if flip else transform, weight.view(-1, 9).t(), out=out.view(_CELLS, -1))


@kernel(flops=lambda call: 30 * call["cells"].numel)
def _filters_grad(out: Tensor, taps: Tensor, cells: Tensor) -> Thunks:
    yield partial(torch.mm, _transforms(out.dtype)[1].t(), cells.view(_CELLS, -1), out=taps.view(9, -1))
    yield partial(out.copy_, taps.permute(2, 3, 0, 1))


@kernel(**_FACTS)
def winograd(
    y: Tensor, a: Tensor, b: Tensor, x: Tensor, filters: Tensor, bias: Tensor | None, padding: list[int]
) -> Thunks:
    (count, channels, height, width), grid = y.shape, _grid(y)
    patches, (to_cells, _, to_outputs) = count * grid[0] * grid[1], _transforms(y.dtype)
    yield from _spread(x, padding, grid, to_cells, a, b)
    products, outputs = _part(b, _CELLS, patches, channels), _part(a, _OUT, _OUT, count, *grid, channels)
    yield partial(torch.bmm, _part(a, _CELLS, patches, x.shape[1]), filters, out=products)
    yield partial(torch.mm, to_outputs.t(), products.view(_CELLS, -1), out=outputs.view(_OUT**2, -1))
    image = y.permute(0, 2, 3, 1)
    frame = _part(b, count, _OUT * grid[0], _OUT * grid[1], channels) if height % _OUT or width % _OUT else image
    yield partial(_windows(frame, _OUT).copy_, outputs)
    if frame is not image:
        yield partial(image.copy_, frame[:, :height, :width])
    if bias is not None:
        yield partial(image.add_, bias)


def _weight_grad(
    cells: Tensor, a: Tensor, b: Tensor, c: Tensor, x: Tensor, y: Tensor, padding: list[int], add: bool = False
) -> Thunks:
    grid, (to_cells, _, to_outputs) = _grid(y), _transforms(y.dtype)
    patches = len(y) * grid[0] * grid[1]
    yield from _spread(x, padding, grid, to_cells, a, c)
    yield from _spread(y, (0, 0), grid, to_outputs, b, c)
    left, right = _part(b, _CELLS, patches, y.shape[1]), _part(a, _CELLS, patches, x.shape[1])
    yield partial(cells.baddbmm_, left.transpose(1, 2), right, beta=int(add))


@kernel(**_FACTS, accumulate=partial(_weight_grad, add=True))
def winograd_weight_grad(
    cells: Tensor, a: Tensor, b: Tensor, c: Tensor, x: Tensor, y: Tensor, padding: list[int]
) -> Thunks:
    return _weight_grad(cells, a, b, c, x, y, padding)


def _spares(x: Ref, y: Ref, count: int) -> list[Ref]:
    each = _CELLS * _grid(y)[0] * _grid(y)[1] * max(x.shape[1], y.shape[1])
    return [Ref.new((x.shape[0], each), x.dtype, x.device) for _ in range(count)]


def _cells(weight: Ref) -> Ref:
    return Ref.new((_CELLS, *weight.shape[:2]), weight.dtype, weight.device)


def forward(build: Builder, y: Ref, x: Ref, weight: Ref, bias: Ref | None, padding: list[int]) -> None:
    filters = build.call(_filters, _cells(weight), weight=weight, flip=False)
    build.call(winograd, y, *_spares(x, y, 2), x=x, filters=filters.permute((0, 2, 1)), bias=bias, padding=padding)


def input_grad(build: Builder, dx: Ref, dy: Ref, weight: Ref, padding: list[int]) -> None:
    """It is the convolution of the output's gradient with the filters turned over."""
    filters = build.call(_filters, _cells(weight), weight=weight, flip=True)
    build.call(winograd, dx, *_spares(dy, dx, 2), x=dy, filters=filters, bias=None, padding=[2 - p for p in padding])


def weight_grad(build: Builder, dweight: Ref, x: Ref, dy: Ref, padding: list[int]) -> None:
    cells = build.call(winograd_weight_grad, _cells(dweight), *_spares(x, dy, 3), x=x, y=dy, padding=padding)
    taps = Ref.new((3, 3, *dweight.shape[:2]), dweight.dtype, dweight.device)
    build.call(_filters_grad, dweight, taps, cells=cells)
