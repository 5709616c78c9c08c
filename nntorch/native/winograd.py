"""The transforms of Winograd's convolution: a small constant matrix applied to both sides of each window of an image.

Images are [sample, channel, row, column] with adjacent channels. Cells are [cell, window, channel].
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from nntorch.native.emit import Code, Pointer, Value
from nntorch.native.launch import launch

Matrix = tuple[tuple[float, ...], ...]
#: Windows are this far apart.
STEP = 4


def spread(
    cells: Tensor, image: Tensor, matrix: Matrix, grid: tuple[int, int], padding: Sequence[int]
) -> Callable[[], None]:
    """Each window of the padded image becomes `matrix @ window @ matrix.T`."""
    return _launch(cells, image, None, matrix, grid, padding, True)


def collect(
    image: Tensor, cells: Tensor, matrix: Matrix, grid: tuple[int, int], bias: Tensor | None
) -> Callable[[], None]:
    """The other way: each window of the image is set to `matrix @ cells @ matrix.T + bias`."""
    return _launch(cells, image, bias, matrix, grid, (0, 0), False)


def _launch(
    cells: Tensor,
    image: Tensor,
    bias: Tensor | None,
    matrix: Matrix,
    grid: tuple[int, int],
    padding: Sequence[int],
    reads_image: bool,
) -> Callable[[], None]:
    sample, channel, row, column = image.stride()
    assert channel == 1 and (bias is None or bias.is_contiguous())
    numbers = (*image.shape[1:], sample, row, column, *grid, *padding, *cells.stride()[:2], bias is not None)
    tensors = (cells, image, cells if bias is None else bias)
    return launch(_transform, len(image) * grid[0], tensors, numbers, matrix, reads_image)


def _applied(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    results = []
    for row in matrix:
        (weight, first), *rest = ((weight, value) for weight, value in zip(row, values, strict=True) if weight)
        total = first if weight == 1 else first * weight
        for weight, value in rest:
            total = total + value if weight == 1 else value.fma(weight, total)
        results.append(total)
    return results


def _transform(
    code: Code,
    matrix: Matrix,
    reads_image: bool,
    task: Value,
    scratch: Pointer,
    cells: Pointer,
    image: Pointer,
    bias: Pointer,
    *numbers: Value,
) -> None:
    """A task is one row of windows."""
    channels, height, width, sample, row, column, down, across, top, left, per_cell, per_window, biased = numbers
    with code.loop(across) as window, code.loop(channels, code.lanes) as channel:
        first_row, first_column = task % down * STEP - top, window * STEP - left
        corner = image + (task // down * sample + first_row * row + first_column * column + channel)
        own = cells + ((task * across + window) * per_window + channel)
        mask = code.first_lanes(channels - channel)

        def pixel(i: int, j: int) -> tuple[Pointer, Value]:
            inside = (first_row >= -i) & (first_row + i < height) & (first_column >= -j) & (first_column + j < width)
            # Lanes that are off do not fault, but they are slow at an address that would.
            return image.unless(inside, corner + (row * i + column * j)), inside.select(mask, 0)

        def cell(i: int, j: int) -> tuple[Pointer, Value]:
            return own + per_cell * (i * max(len(matrix), len(matrix[0])) + j), mask

        source, target, side = *((pixel, cell) if reads_image else (cell, pixel)), range(len(matrix[0]))
        halves = [_applied(matrix, [Pointer.load(*source(i, j)) for j in side]) for i in side]
        shift = None if reads_image else (bias + channel).load((biased > 0).select(mask, 0))
        for j, values in enumerate(zip(*halves, strict=True)):
            for i, value in enumerate(_applied(matrix, values)):
                place, lanes = target(i, j)
                place.store(value if shift is None else value + shift, lanes)
