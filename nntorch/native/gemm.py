"""Matrix products, blocked for the caches and the registers as in Goto's method.

A task computes one block of the result. It copies a block of the right matrix into panels that stay in the second-level
cache, and passes six rows of the left one over them at a time. Each sum runs in one order whatever the threads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from llvmlite import ir
from torch import Tensor

from nntorch.native.emit import Code, Pointer, Value, Variable
from nntorch.native.launch import lanes, launch

#: A tile of this many rows and `_vectors` vectors fills the registers, with room for its operands.
_ROWS = 6
#: The most terms of a sum, and vectors of a row, that a block of the right matrix holds.
_DEPTH, _WIDTH = 256, 32
#: A left matrix whose columns are contiguous is copied in strips of this many rows.
_STRIP = 48
#: What copying an element costs, in multiplications. Below `_PARALLEL_FROM` of those, one thread is quicker.
_COPY_COST, _PARALLEL_FROM = 12, 1 << 18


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
    sizes, strides = (*out.shape, left.shape[-1]), tuple(tensor.stride() for tensor in tensors)
    found = _arranged(sizes, strides, lanes(out.dtype), out.itemsize, torch.get_num_threads())
    if found is None:
        return None
    transposed, tasks, numbers = found
    tensors = (out, right, left, tensors[3]) if transposed else tensors
    return launch(_gemm, tasks, tensors, (bias is not None, *numbers))


@lru_cache(maxsize=1024)
def _arranged(
    sizes: tuple[int, ...], strides: tuple[tuple[int, ...], ...], lanes: int, itemsize: int, threads: int
) -> tuple[bool, int, tuple[int, ...]] | None:
    """Whether to compute the transpose, whose rows are contiguous instead; the tasks; and the kernel's numbers."""
    batch, m, n, k = (1, *sizes)[-4:]
    out, left, right, bias = ((0, *each)[-3:] for each in strides)
    transposed = out[2] != 1
    if transposed:
        m, n, (out, left, right, bias) = n, m, ((s[0], s[2], s[1]) for s in (out, right, left, bias))
    if not lanes or out[2] != 1 or bias[2] > 1 or 1 not in right[1:] or m < 2:
        return None
    panel = lanes * _vectors(lanes * itemsize)
    rows, columns = _blocks(batch, m, n, panel, lanes, threads if batch * m * n * k >= _PARALLEL_FROM else 1)
    down, across = _ceil(m, rows), _ceil(n, columns)
    numbers = (m, n, k, rows, columns, _ceil(k, _ceil(k, _DEPTH)), down, across, *out, *left, *right, *bias)
    return transposed, batch * down * across, numbers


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
    biased, m, n, k, rows, columns, depth, down, across, *strides = (a for a in arguments if isinstance(a, Value))
    top, first, sample = task // across % down * rows, task % across * columns, task // across // down
    out, left, right, bias = (
        _Matrix(pointer + sample * strides[3 * at], strides[3 * at + 1], strides[3 * at + 2])
        for at, pointer in enumerate(pointers)
    )
    out, left, right, bias = out.at(top, first), left.at(top, 0), right.at(0, first), bias.at(top, first)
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
