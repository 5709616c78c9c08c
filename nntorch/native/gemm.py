"""Matrix products, blocked for the caches and the registers as in Goto's method.

A task computes one block of the result. It copies a block of the right matrix into panels that stay in the second-level
cache, and passes six rows of the left one over them at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from llvmlite import ir
from torch import Tensor

from nntorch.native.emit import Code, Pointer, Value, Variable
from nntorch.native.launch import borrowing, lanes, launch

#: A tile of this many rows and `_vectors` vectors fills the registers, with room for its operands.
_ROWS = 6
#: The most terms of a sum, and vectors of a row, that a block of the right matrix holds.
_DEPTH, _WIDTH = 256, 32
#: A left matrix whose columns are contiguous is copied in strips of this many rows.
_STRIP = 48
#: What copying an element costs, in multiplications. Below `_PARALLEL_FROM` of those, one thread is quicker.
_COPY_COST, _PARALLEL_FROM = 12, 1 << 18
#: Threads share out the terms if these are so many times the result's longer side, and their parts have few elements.
_TALL, _MAX_PARTS = 3, 1 << 18


def _vectors(vector_bytes: int) -> int:
    """There are 32 registers of 64 bytes, or 16 of 32."""
    return 4 if vector_bytes == 64 else 2


def _ceil(size: int, step: int) -> int:
    return -(-size // step)


def product(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> Callable[[], None] | None:
    """A call that sets out = left @ right + bias, or None if the operands do not suit. `bias` may be `out`."""
    tensors = (out, left, right, out if bias is None else bias.expand(out.shape))
    if any(t.dtype != out.dtype or t.is_neg() or not (t.is_cpu and t.numel()) for t in tensors):
        return None
    threads, k = torch.get_num_threads(), left.shape[-1]
    tall = k >= _TALL * max(out.shape[-2:]) and threads * out.numel() <= _MAX_PARTS
    if tall and threads > 1 and out.numel() * k >= 16 * _PARALLEL_FROM and 1 not in (left.stride(-1), right.stride(-2)):
        return _by_terms(out, left, right, bias, threads)
    return _launch(tensors, bias is not None, threads, 1)


def _by_terms(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None, threads: int) -> Callable[[], None] | None:
    """A weight's gradient over many pixels. Each thread sums those that it has in its cache."""
    wide = out.shape[-1] >= out.shape[-2]
    parts = out.new_empty(threads, *out.shape) if wide else out.new_empty(threads, *out.mT.shape).mT
    summing = _launch((parts[0], left, right, parts[0]), False, 1, threads)

    def finish() -> None:
        total = parts[0] if bias is None else parts[0].add_(bias)
        torch.add(total, parts[1] if threads == 2 else parts[1:].sum(0), out=out)

    return summing and partial(_run_all, list(borrowing(parts, [summing, finish])))


def _run_all(thunks: Sequence[Callable[[], object]]) -> None:
    for thunk in thunks:
        thunk()


def _launch(tensors: tuple[Tensor, ...], biased: bool, threads: int, slices: int) -> Callable[[], None] | None:
    """Each of `slices` runs of the terms has a result of its own, which follows the one before it in memory."""
    out, left, right, bias = tensors
    sizes, strides = (*out.shape, left.shape[-1]), tuple(tensor.stride() for tensor in tensors)
    found = _arranged(sizes, strides, lanes(out.dtype), out.itemsize, threads, slices)
    if found is None:
        return None
    transposed, tasks, numbers = found
    return launch(_gemm, tasks, (out, right, left, bias) if transposed else tensors, (biased, *numbers))


@lru_cache(maxsize=1024)
def _arranged(
    sizes: tuple[int, ...],
    strides: tuple[tuple[int, ...], ...],
    lanes: int,
    itemsize: int,
    threads: int,
    slices: int,
) -> tuple[bool, int, tuple[int, ...]] | None:
    """Whether to compute the transpose, whose rows are contiguous instead; the tasks; and the kernel's numbers."""
    batch, m, n, k = (1, *sizes)[-4:]
    out, left, right, bias = ((0, *each)[-3:] for each in strides)
    transposed = out[2] != 1
    if transposed:
        m, n, (out, left, right, bias) = n, m, ((s[0], s[2], s[1]) for s in (out, right, left, bias))
    if not lanes or out[2] != 1 or bias[2] > 1 or 1 not in right[1:] or m < 2:
        return None
    panel, threads = lanes * _vectors(lanes * itemsize), threads if batch * m * n * k >= _PARALLEL_FROM else 1
    rows, columns = _blocks(batch, m, n, panel, lanes, threads)
    down, across = _ceil(m, rows), _ceil(n, columns)
    depth = _ceil(k, _ceil(k, _DEPTH))
    numbers = (m, n, k, rows, columns, depth, batch, down, across, slices, *out, *left, *right, *bias)
    return transposed, slices * batch * down * across, numbers


def _blocks(batch: int, m: int, n: int, panel: int, lanes: int, threads: int) -> tuple[int, int]:
    """The rows and columns of a task that keep the threads evenly busy with the least copying."""

    def cost(block: tuple[int, int]) -> int:
        rows, columns = block
        rounds = _ceil(batch * _ceil(m, rows) * _ceil(n, columns), threads)
        return rounds * (rows * columns + _COPY_COST * (rows + columns))

    fewest = _ceil(n, _WIDTH * lanes)
    heights = {_ceil(_ceil(m, parts), _ROWS) * _ROWS for parts in range(1, threads + 1)}
    widths = {_ceil(_ceil(n, parts), panel) * panel for parts in range(fewest, fewest + threads)}
    return min(((rows, columns) for rows in sorted(heights) for columns in sorted(widths)), key=cost)


@dataclass(frozen=True)
class _Matrix:
    start: Pointer
    down: Value
    across: Value

    def at(self, row: Value | int, column: Value | int) -> "_Matrix":
        return _Matrix(self.start + (self.down * row + self.across * column), self.down, self.across)

    def unless(self, condition: Value, other: "_Matrix") -> "_Matrix":
        down, across = condition.select(other.down, self.down), condition.select(other.across, self.across)
        return _Matrix(self.start.unless(condition, other.start), down, across)


def _gemm(code: Code, task: Value, scratch: Pointer, *arguments: Pointer | Value) -> None:
    pointers = [each for each in arguments if isinstance(each, Pointer)]
    biased, m, n, k, rows, columns, depth, *numbers = (each for each in arguments if isinstance(each, Value))
    batch, down, across, slices, *strides = numbers
    top, first, sample = task // across % down * rows, task % across * columns, task // across // down % batch
    part = task // (batch * down * across)
    skipped, k = k * part // slices, k * (part + 1) // slices - k * part // slices
    pointers[0] += part * batch * m * n
    out, left, right, bias = (
        _Matrix(pointer + sample * strides[3 * at], strides[3 * at + 1], strides[3 * at + 2])
        for at, pointer in enumerate(pointers)
    )
    out, left, right, bias = out.at(top, first), left.at(top, skipped), right.at(skipped, first), bias.at(top, first)
    rows, columns = rows.min(m - top), columns.min(n - first)
    vectors = _vectors(code.lanes * (4 if code.real == ir.FloatType() else 8))
    panel = vectors * code.lanes
    strip = _Matrix(scratch + _DEPTH * _WIDTH * code.lanes, code.constant(1), code.constant(_STRIP))
    gathers = left.down.equals(1) & (left.across > _STRIP)

    with code.loop(k, depth) as done:
        terms, before, adds = depth.min(k - done), bias.unless(done > 0, out), (done + biased) > 0
        with code.when(right.across.equals(1)):
            _copy_panels(code, scratch, right.at(done, 0), terms, columns, panel)
        with code.when((right.across < 1) | (right.across > 1)):
            _transpose_panels(code, scratch, right.at(done, 0), terms, columns, panel)
        with code.loop(rows, _STRIP) as outer:
            source, height = left.at(outer, done), (rows - outer).min(_STRIP)
            with code.when(gathers):
                _copy_panels(code, strip.start, _Matrix(source.start, left.across, left.down), terms, height, _STRIP)
            source = source.unless(gathers, strip)
            with code.loop(height, _ROWS) as row, code.loop(columns, panel) as column:
                target, start = out.at(outer + row, column), before.at(outer + row, column)
                needed = ((columns - column + (code.lanes - 1)) // code.lanes).min(vectors)
                for count in range(1, vectors + 1):
                    with code.when(needed.equals(count)):
                        # The last row stands in for those past the end, which costs less than code for each count.
                        lines = [(height - row - 1).min(line) for line in range(_ROWS)]
                        for line in lines:
                            for vector in range(count):
                                (target.at(line, 0).start + vector * code.lanes).prefetch()
                        sums = _multiply(code, source.at(row, 0), lines, scratch + column * terms, panel, terms, count)
                        _finish(code, target, start, adds, sums, lines, columns - column)


def _copy_panels(code: Code, panels: Pointer, source: _Matrix, terms: Value, columns: Value, panel: int) -> None:
    with code.loop(terms) as term, code.loop(columns, panel) as column:
        start, to = source.start + (source.down * term + column), panels + (column * terms + term * panel)
        with code.when(columns - column >= panel):
            for offset in range(0, panel, code.lanes):
                (to + offset).store((start + offset).load())
        with code.when(columns - column < panel):
            for offset in range(0, panel, code.lanes):
                (to + offset).store((start + offset).load(code.first_lanes(columns - column - offset)))


def _transpose_panels(code: Code, panels: Pointer, source: _Matrix, terms: Value, columns: Value, panel: int) -> None:
    with code.loop(columns, code.lanes) as column:
        starts = [source.at(0, (column + lane).min(columns - 1)).start for lane in range(code.lanes)]
        with code.loop(terms, code.lanes) as term:
            mask = code.first_lanes(terms - term)
            to = panels + (column // panel * panel * terms + column % panel + term * panel)
            # Past the last term, each store lands on the last, and the right one comes last.
            for lane, vector in reversed([*enumerate(_transposed([(start + term).load(mask) for start in starts]))]):
                (to + (terms - term - 1).min(lane) * panel).store(vector)


def _transposed(vectors: list[Value]) -> list[Value]:
    """Each round swaps one bit of the row's number with that of the lane's."""
    count = len(vectors)
    for bit in (1 << power for power in range(count.bit_length() - 1)):
        low = [count + (lane ^ bit) if lane & bit else lane for lane in range(count)]
        high = [count + lane if lane & bit else lane ^ bit for lane in range(count)]
        vectors = [vectors[at & ~bit].shuffle(vectors[at | bit], high if at & bit else low) for at in range(count)]
    return vectors


def _multiply(
    code: Code, left: _Matrix, lines: Sequence[Value], right: Pointer, panel: int, terms: Value, count: int
) -> list[list[Variable]]:
    sums = [[Variable(code.vector(0)) for _ in range(count)] for _ in lines]
    starts = [left.at(line, 0).start for line in lines]
    with code.loop(terms) as term:
        factors = [(right + (term * panel + vector * code.lanes)).load() for vector in range(count)]
        offset = term * left.across
        for start, line in zip(starts, sums, strict=True):
            number = (start + offset).item().splat()
            for factor, total in zip(factors, line, strict=True):
                total.value = number.fma(factor, total.value)
    return sums


def _finish(
    code: Code,
    out: _Matrix,
    before: _Matrix,
    adds: Value,
    sums: list[list[Variable]],
    lines: Sequence[Value],
    columns: Value,
) -> None:
    """Everything is read before anything is written, since a row may come up twice."""
    offsets = [vector * code.lanes for vector in range(len(sums[0]))]
    masks = [*[None] * (len(offsets) - 1), code.first_lanes(columns - offsets[-1])]
    cells = [
        (line, *cell) for line, row in zip(lines, sums, strict=True) for cell in zip(offsets, masks, row, strict=True)
    ]
    with code.when(adds & before.across.equals(1)):
        for line, offset, mask, total in cells:
            total.value += (before.at(line, 0).start + offset).load(mask)
    with code.when(adds & before.across.equals(0)):
        for line, _, _, total in cells:
            total.value += before.at(line, 0).start.item().splat()
    for line, offset, mask, total in cells:
        (out.at(line, 0).start + offset).store(total.value, mask)
