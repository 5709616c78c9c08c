"""Evaluate a chain of pointwise formulas in one pass over memory."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from nntorch.native.emit import Code, Pointer, Value
from nntorch.native.formulas import FORMULAS
from nntorch.native.launch import launch, shares

#: Threads get whole cache lines of the innermost dimension.
_LINE = 64


class Term(NamedTuple):
    """One op. Values are numbered: first the operands, then the constants, then the results of the terms."""

    formula: str
    values: tuple[tuple[str, int], ...]
    choices: tuple[tuple[str, object], ...]


def evaluate(
    out: Tensor, operands: Sequence[Tensor], constants: Sequence[float], terms: tuple[Term, ...]
) -> Callable[[], None]:
    """A call that sets `out` to the last term. It is quick if every tensor has stride 1 or 0 where `out` has 1."""
    tensors = (out, *(operand.expand(out.shape) for operand in operands))
    strides = tuple(tensor.stride() for tensor in tensors)
    tasks, rank, adjacent, numbers = _loops(tuple(out.shape), strides, shares(out.numel()))
    table = torch.tensor(constants, dtype=out.dtype, device="cpu")
    return launch(_evaluate, tasks, (*tensors, table), numbers, terms, rank, adjacent, len(constants))


@lru_cache(maxsize=1024)
def _loops(
    shape: tuple[int, ...], strides: tuple[tuple[int, ...], ...], tasks: int
) -> tuple[int, int, tuple[bool, ...], tuple[int, ...]]:
    """The tasks, the number of loops, which tensors move in the innermost, and each loop's size, share and strides."""
    loops: list[tuple[int, tuple[int, ...]]] = []
    for size, steps in sorted(zip(shape, zip(*strides, strict=True), strict=True), key=lambda loop: -loop[1][0]):
        if size > 1:
            continues = loops and loops[-1][1] == tuple(step * size for step in steps)
            loops.append((size * (loops.pop()[0] if continues else 1), steps))
    if not loops or loops[-1][1][0] != 1 or max(loops[-1][1]) > 1:
        loops.append((1, (1,) * len(strides)))
    grains = [*[1] * (len(loops) - 1), _LINE]
    parts = [math.ceil(size / (tasks * grain)) * grain for (size, _), grain in zip(loops, grains, strict=True)]
    split = min(range(len(loops)), key=lambda at: round(parts[at] / loops[at][0] * tasks, 1))
    numbers = [n for at, (size, steps) in enumerate(loops) for n in (size, parts[at] * (at == split), *steps)]
    return math.ceil(loops[split][0] / parts[split]), len(loops), tuple(map(bool, loops[-1][1])), tuple(numbers)


def _evaluate(
    code: Code,
    terms: tuple[Term, ...],
    rank: int,
    adjacent: tuple[bool, ...],
    count: int,
    task: Value,
    scratch: Pointer,
    *arguments: Pointer | Value,
) -> None:
    *pointers, table = (each for each in arguments if isinstance(each, Pointer))
    numbers = [each for each in arguments if isinstance(each, Value)]
    constants = [(table + position).item().splat() for position in range(count)]
    with ExitStack() as outer:
        for depth in range(rank):
            size, share, *steps = numbers[depth * (2 + len(pointers)) :][: 2 + len(pointers)]
            index, length = task * share, (share > 0).select(share.min(size - task * share), size)
            if depth < rank - 1:
                index += outer.enter_context(code.loop(length))
            pointers = [pointer + index * step for pointer, step in zip(pointers, steps, strict=True)]
        out, *sources = pointers
        steady = [None if moves else p.item().splat() for p, moves in zip(sources, adjacent[1:], strict=True)]

        def vector(at: Value, mask: Value | None) -> None:
            read = ((p + at).load(mask) if same is None else same for p, same in zip(sources, steady, strict=True))
            values = [*(value.to_real() for value in read), *constants]
            for formula, given, choices in terms:
                values.append(FORMULAS[formula].code(**{name: values[n] for name, n in given}, **dict(choices)))
            (out + at).store(values[-1], mask)

        full = length - length % code.lanes
        with code.loop(full, code.lanes) as at:
            vector(at, None)
        with code.when(full < length):
            vector(full, code.first_lanes(length - full))
