"""3x3 convolution by Winograd's F(4x4, 3x3), which takes a quarter of the multiplications.

Each 6x6 patch of the input and each filter is mapped to 36 numbers whose products, summed over the channels, map back
to 4x4 outputs.
"""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nntorch.native.launch import borrowing, lanes
from nntorch.native.winograd import STEP, Matrix, collect, spread
from nntorch.ops.matmul import multiply
from nntorch.ops.pointwise import copy
from nntorch.ops.table import Axis, Builder, Thunks, kernel
from nntorch.program import Call, Ref

_OUT, _PATCH = STEP, STEP + 2
_CELLS = _PATCH**2
#: With infinity, the points at which the polynomials are evaluated. These round less than the usual 0, 1, -1, 2, -2.
_POINTS = (0.0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
#: Below these, the transforms cost more than the products save.
_MIN_CHANNELS, _MIN_PATCHES, _MIN_PRODUCTS = 48, 32, 1 << 26
#: The transformed filters are four times the weight, so they are made for this many of the 36 cells at a time.
_GROUP = 6
#: Cells are set this many numbers further apart, or all 36 of a patch could fall into one set of the cache.
_STAGGER = 16


def _evaluation(terms: int) -> np.ndarray:
    return np.array([[point**power for power in range(terms)] for point in _POINTS] + [[0.0] * (terms - 1) + [1.0]])


def _matrix(array: np.ndarray) -> Matrix:
    return tuple(map(tuple, array.round(14).tolist()))


_TO_CELLS = _matrix(np.linalg.inv(_evaluation(_PATCH)).T)
_FROM_OUTPUTS, _TO_OUTPUTS = _matrix(_evaluation(_OUT)), _matrix(_evaluation(_OUT).T)


@cache
def _to_filters(dtype: torch.dtype) -> Tensor:
    """For flattened filters: 36 x 9."""
    return torch.from_numpy(np.kron(_evaluation(3), _evaluation(3))).to(dtype)


def _grid(y: Tensor | Ref) -> tuple[int, int]:
    return -(-y.shape[2] // _OUT), -(-y.shape[3] // _OUT)


def applies(x: Ref, weight: Ref, y: Ref, stride: list[int], padding: list[int], dilation: list[int]) -> bool:
    if x.device.type != "cpu" or not lanes(x.dtype) or weight.shape[1:] != (x.shape[1], 3, 3):
        return False
    patches = y.shape[0] * _grid(y)[0] * _grid(y)[1]
    plain = {*stride, *dilation} == {1} and max(padding) <= 2 and weight.contiguous
    wide = min(weight.shape[:2]) >= _MIN_CHANNELS
    filled = patches * _OUT**2 <= 1.5 * y.numel / y.shape[1]
    return plain and wide and filled and patches >= _MIN_PATCHES and y.numel * x.shape[1] * 9 >= _MIN_PRODUCTS


def _cells(spare: Tensor, patches: int, channels: int) -> Tensor:
    return spare.view(-1).as_strided((_CELLS, patches, channels), (patches * channels + _STAGGER, channels, 1))


def _channels_last(image: Tensor) -> Tensor:
    return image.new_empty(image.movedim(1, -1).shape).movedim(-1, 1)


def _spread(cells: Tensor, image: Tensor, *transform: Any) -> Thunks:
    if image.stride(1) == 1 and not image.is_neg():
        return [spread(cells, image, *transform)]
    spare = _channels_last(image)
    return borrowing(spare, [partial(spare.copy_, image), spread(cells, spare, *transform)])


def _collect(image: Tensor, cells: Tensor, grid: tuple[int, int], bias: Tensor | None) -> Thunks:
    if bias is not None and (bias.is_neg() or not bias.is_contiguous()):
        return [*_collect(image, cells, grid, None), partial(image.add_, bias[:, None, None])]
    if image.stride(1) == 1:
        return [collect(image, cells, _TO_OUTPUTS, grid, bias)]
    spare = _channels_last(image)
    return borrowing(spare, [collect(spare, cells, _TO_OUTPUTS, grid, bias), partial(image.copy_, spare)])


def _sample_axis(call: Call) -> Iterable[Axis]:
    names = ("x", "y") if "y" in call.args else ("x",)
    yield Axis(dict.fromkeys(names, 0), [None if "y" in call.args else 0, *[0] * (len(call.outs) - 1)])


def _flops(call: Call) -> float:
    y = call.args.get("y") or call.out
    patches, inputs, outputs = y.shape[0] * _grid(y)[0] * _grid(y)[1], call["x"].shape[1], y.shape[1]
    return 2 * _CELLS * patches * (inputs * outputs + 16 * (inputs + outputs))


def _scratch(call: Call) -> int:
    images = (call["x"], call.args.get("y") or call.out)
    rearranged = (ref.numel * ref.dtype.itemsize for ref in images if ref.strides[1] != 1)
    return max([(call.args.get("weight") or call.out).nbytes * _GROUP // 9, *rearranged])


_FACTS: dict[str, Any] = {
    "axes": _sample_axis,
    "flops": _flops,
    "scratch": _scratch,
    "compiles": True,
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
    grid, to_filters = _grid(y), _to_filters(y.dtype).flip(1) if flip else _to_filters(y.dtype)
    patches, filters = len(y) * grid[0] * grid[1], weight.new_empty(_GROUP, *weight.shape[:2])
    cells, products = _cells(a, patches, x.shape[1]), _cells(b, patches, y.shape[1])

    def groups() -> Thunks:
        for transform, left, out in zip(*(t.split(_GROUP) for t in (to_filters, cells, products)), strict=True):
            yield multiply(filters.flatten(1), transform, weight.view(-1, 9).t())
            yield multiply(out, left, filters if flip else filters.mT)

    yield from _spread(cells, x, _TO_CELLS, grid, padding)
    yield from borrowing(filters, groups())
    yield from _collect(y, products, grid, bias)


def _weight_grad(
    taps: Tensor, a: Tensor, b: Tensor, x: Tensor, y: Tensor, padding: list[int], add: bool = False
) -> Thunks:
    grid, total = _grid(y), taps.view(9, -1)
    patches, filters = len(y) * grid[0] * grid[1], taps.new_empty(_GROUP, *taps.shape[1:])
    cells, products = _cells(a, patches, x.shape[1]), _cells(b, patches, y.shape[1])

    def groups() -> Thunks:
        parts = (tensor.split(_GROUP) for tensor in (_to_filters(y.dtype), products.mT, cells))
        for index, (transform, left, right) in enumerate(zip(*parts, strict=True)):
            yield multiply(filters, left, right)
            yield multiply(total, transform.t(), filters.flatten(1), total if add or index else None)

    yield from _spread(cells, x, _TO_CELLS, grid, padding)
    yield from _spread(products, y, _FROM_OUTPUTS, grid, (0, 0))
    yield from borrowing(filters, groups())


@kernel(**_FACTS, accumulate=partial(_weight_grad, add=True))
def winograd_weight_grad(*outs: Tensor, **args: Any) -> Thunks:
    """The gradient as [tap, output channel, input channel]."""
    return _weight_grad(*outs, **args)  # type: ignore[arg-type]


def _spares(x: Ref, y: Ref) -> list[Ref]:
    """For the cells of both images."""
    sizes = (_CELLS * (_grid(y)[0] * _grid(y)[1] * image.shape[1] + _STAGGER) for image in (x, y))
    return [Ref.new((x.shape[0], size), x.dtype, x.device) for size in sizes]


def forward(build: Builder, y: Ref, x: Ref, weight: Ref, bias: Ref | None, padding: list[int]) -> None:
    build.call(winograd, y, *_spares(x, y), x=x, weight=weight, bias=bias, padding=padding, flip=False)


def input_grad(build: Builder, dx: Ref, dy: Ref, weight: Ref, padding: list[int]) -> None:
    rest = [2 - each for each in padding]
    build.call(winograd, dx, *_spares(dy, dx), x=dy, weight=weight, bias=None, padding=rest, flip=True)


def weight_grad(build: Builder, dweight: Ref, x: Ref, dy: Ref, padding: list[int]) -> None:
    taps = Ref.new((9, *dweight.shape[:2]), dweight.dtype, dweight.device)
    build.call(winograd_weight_grad, taps, *_spares(x, dy), x=x, y=dy, padding=padding)
    build.call(copy, dweight, source=taps.view(3, 3, *dweight.shape[:2]).permute((2, 3, 0, 1)))
