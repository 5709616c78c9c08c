"""Kernels that treat each channel on its own, for images whose channels are adjacent."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from nntorch.native.emit import Code, Pointer, Value, Variable
from nntorch.native.launch import launch

#: So many vectors of channels are worked on at once, which hides the latency of their sums.
_VECTORS = 4
#: Sums stay in registers over so many rows.
_ROWS = 32


class _Block:
    """Some vectors of adjacent channels, the last of which may be short."""

    def __init__(self, code: Code, first: Value, left: Value, count: int) -> None:
        self._code, self._offsets = code, [first + vector * code.lanes for vector in range(count)]
        self._masks = [*[None] * (count - 1), code.first_lanes(left - (count - 1) * code.lanes)]

    def load(self, pixel: Pointer) -> list[Value]:
        return [(pixel + at).load(mask).to_real() for at, mask in zip(self._offsets, self._masks, strict=True)]

    def store(self, pixel: Pointer, values: Sequence[Value]) -> None:
        for at, mask, value in zip(self._offsets, self._masks, values, strict=True):
            (pixel + at).store(value, mask)

    def sums(self) -> list[Variable]:
        return [Variable(self._code.vector(0)) for _ in self._offsets]

    def add(self, pixel: Pointer, sums: Sequence[Variable]) -> None:
        self.store(pixel, [old + total.value for old, total in zip(self.load(pixel), sums, strict=True)])


def _blocks(code: Code, channels: Value) -> Iterator[_Block]:
    """The body of a `for` over this is written once for each size of block, and runs once for each block."""
    with code.loop(channels, _VECTORS * code.lanes) as first:
        needed = ((channels - first + (code.lanes - 1)) // code.lanes).min(_VECTORS)
        for count in range(1, _VECTORS + 1):
            with code.when(needed.equals(count)):
                yield _Block(code, first, channels - first, count)


def _accumulate(sums: Sequence[Variable], left: Sequence[Value], right: Sequence[Value]) -> None:
    for total, one, other in zip(sums, left, right, strict=True):
        total.value = one.fma(other, total.value)


@contextmanager
def _share(code: Code, task: Value, tasks: Value, count: Value, step: int = 1) -> Iterator[tuple[Value, Value]]:
    """Loop over this task's part of range(count), giving the index and the end of the part."""
    start, stop = count * task // tasks, count * (task + 1) // tasks
    with code.loop(stop - start, step) as index:
        yield start + index, stop


def centred_sums(parts: Tensor, a: Tensor, a_centre: Tensor | None, b: Tensor, b_centre: Tensor) -> Callable[[], None]:
    """Add the column sums of `a - a_centre`, and of that times `b - b_centre`, to `parts`: [task, 2, column]."""
    tensors = (parts, a, b_centre if a_centre is None else a_centre, b, b_centre)
    return launch(
        _centred_sums, len(parts), tensors, (len(parts), *a.shape, a.stride(0), b.stride(0)), a_centre is None
    )


def _centred_sums(
    code: Code,
    as_it_is: bool,
    task: Value,
    scratch: Pointer,
    parts: Pointer,
    a: Pointer,
    a_centre: Pointer,
    b: Pointer,
    b_centre: Pointer,
    *numbers: Value,
) -> None:
    tasks, rows, channels, a_stride, b_stride = numbers
    with _share(code, task, tasks, rows, _ROWS) as (top, stop):
        for block in _blocks(code, channels):
            plain, products, centres = block.sums(), block.sums(), (block.load(a_centre), block.load(b_centre))
            with code.loop((stop - top).min(_ROWS)) as row:
                left, right = block.load(a + (top + row) * a_stride), block.load(b + (top + row) * b_stride)
                left = left if as_it_is else list(map(Value.__sub__, left, centres[0]))
                _accumulate(products, left, list(map(Value.__sub__, right, centres[1])))
                for total, value in zip(plain, left, strict=True):
                    total.value += value
            block.add(parts + task * 2 * channels, plain)
            block.add(parts + (task * 2 + 1) * channels, products)


class _Image:
    """[sample, channel, row, column]"""

    def __init__(self, start: Pointer, numbers: Iterator[Value]) -> None:
        self._start = start
        self.height, self.width, self._sample, self._row, self._column = (next(numbers) for _ in range(5))

    @staticmethod
    def numbers(image: Tensor) -> tuple[int, ...]:
        return *image.shape[2:], image.stride(0), *image.stride()[2:]

    def at(self, sample: Value, row: Value, column: Value) -> Pointer:
        return self._start + (sample * self._sample + row * self._row + column * self._column)


def _window_numbers(y: Tensor, x: Tensor, taps: Tensor, tasks: int, *pairs: Sequence[int]) -> tuple[int, ...]:
    return tasks, *y.shape[:2], *taps.shape[-3:-1], *pairs[0], *pairs[1], *_Image.numbers(y), *_Image.numbers(x)


def depthwise(
    out: Tensor,
    image: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    window: Sequence[Sequence[int]],
    backward: bool,
    tasks: int,
) -> Callable[[], None]:
    """Convolve each channel with its own filter. `taps` is [row, column, channel], `window` stride, padding, dilation.

    With `backward`, `image` is the gradient of the convolution's output, and `out` that of its input.
    """
    stride, *rest = window
    numbers, tensors = (
        _window_numbers(out, image, taps, tasks, *rest),
        (out, image, taps, taps if bias is None else bias),
    )
    return launch(_depthwise, tasks, tensors, (bias is not None, *numbers), tuple(stride), backward)


def _depthwise(
    code: Code,
    stride: tuple[int, int],
    backward: bool,
    task: Value,
    scratch: Pointer,
    out_start: Pointer,
    image_start: Pointer,
    taps: Pointer,
    bias: Pointer,
    *numbers: Value,
) -> None:
    biased, tasks, samples, channels, tall, wide, top, left, down, across = numbers[:10]
    rest = iter(numbers[10:])
    out, image = _Image(out_start, rest), _Image(image_start, rest)

    @contextmanager
    def reached(own: Value, count: Value, size: Value, step: int, padding: Value, gap: Value) -> Iterator[list[Value]]:
        """Along one dimension: each tap that links this position with one of the image, and that position."""
        with code.loop(count) as tap:
            spread = own + padding - tap * gap if backward else own * step - padding + tap * gap
            position, exact = (spread // step, (spread % step).equals(0)) if backward else (spread, spread >= 0)
            with code.when(exact & (spread >= 0) & (position < size)):
                yield [tap, position]

    with _share(code, task, tasks, samples * out.height) as (line, _):
        sample, i = line // out.height, line % out.height
        for block in _blocks(code, channels):
            with code.loop(out.width) as j:
                sums = block.sums()
                with code.when(biased > 0):
                    for total, value in zip(sums, block.load(bias), strict=True):
                        total.value = value
                with (
                    reached(i, tall, image.height, stride[0], top, down) as (a, row),
                    reached(j, wide, image.width, stride[1], left, across) as (b, column),
                ):
                    weights = block.load(taps + (a * wide + b) * channels)
                    _accumulate(sums, block.load(image.at(sample, row, column)), weights)
                block.store(out.at(sample, i, j), [total.value for total in sums])


def depthwise_filters(parts: Tensor, y: Tensor, x: Tensor, window: Sequence[Sequence[int]]) -> Callable[[], None]:
    """Add the filters' gradient to `parts`: [task, row, column, channel]."""
    stride, *rest = window
    numbers = _window_numbers(y, x, parts, len(parts), *rest)
    return launch(_depthwise_filters, len(parts), (parts, y, x), (*stride, *numbers))


def _depthwise_filters(
    code: Code, task: Value, scratch: Pointer, parts: Pointer, y_start: Pointer, x_start: Pointer, *numbers: Value
) -> None:
    row_step, column_step, tasks, samples, channels, tall, wide, top, left, down, across = numbers[:11]
    rest = iter(numbers[11:])
    y, x = _Image(y_start, rest), _Image(x_start, rest)
    with _share(code, task, tasks, samples * y.height) as (line, _):
        sample, i = line // y.height, line % y.height
        for block in _blocks(code, channels):
            with code.loop(tall) as a:
                row = i * row_step - top + a * down
                with code.when((row >= 0) & (row < x.height)), code.loop(wide) as b:
                    sums = block.sums()
                    with code.loop(y.width) as j:
                        column = j * column_step - left + b * across
                        with code.when((column >= 0) & (column < x.width)):
                            _accumulate(sums, block.load(y.at(sample, i, j)), block.load(x.at(sample, row, column)))
                    block.add(parts + ((task * tall + a) * wide + b) * channels, sums)
