"""Any ATen op: run it as PyTorch would, and copy its results into the arena."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nntorch.ops.table import KERNELS, Kernel, Thunks, op_name
from nntorch.program import Call
from nntorch.trace.schema import is_random, positional_names, returns_nothing, written_names


@dataclass(slots=True)
class Box:
    """What an opaque storage is bound to: the result that its kernel last returned."""

    value: Tensor | None = None


def allocations(call: Call) -> int:
    """The results, and a contiguous copy of each argument that has gaps or overlaps."""
    gapped = (ref for ref in call.inputs if not ref.dense)
    return sum(ref.numel * ref.dtype.itemsize for ref in (*call.results, *gapped))


def flatten_results(results: Any) -> Iterator[Any]:
    if isinstance(results, tuple | list):
        for result in results:
            yield from flatten_results(result)
    else:
        yield results


def run_and_copy(op: Any, /, *outs: Tensor | Box | None, **args: Any) -> Thunks:
    positional = [args.pop(name) for name in positional_names(op)]
    boxed = any(isinstance(value, Box) for value in positional)
    if not boxed and all(out is None for out in outs):
        yield partial(op, *positional, **args)
        return

    def run() -> None:
        values = [value.value if isinstance(value, Box) else value for value in positional] if boxed else positional
        for out, result in zip(outs, flatten_results(op(*values, **args)), strict=False):
            if isinstance(out, Box):
                out.value = result
            # Tracing may have a result that nobody asked for, which the real kernel leaves out.
            elif out is not None and result is not None and out.numel():
                # view_as, since copy_ would silently broadcast a result that tracing got wrong.
                out.copy_(result if result.shape == out.shape else result.view_as(out))

    yield run


def generic(op: Any, **facts: Any) -> Kernel:
    def mutates(call: Call) -> Iterable[str]:
        return written_names(op)

    def random(call: Call) -> bool:
        # Nothing is known about other libraries' ops, so they keep their order and are never repeated.
        return (is_random(op) or op.namespace != "aten") and call.args.get("dropout_p", call.args.get("dropout")) != 0

    # An op that returns nothing and changes nothing is there to raise.
    effect = returns_nothing(op) and not written_names(op)
    defaults: dict[str, Any] = {"mutates": mutates, "scratch": allocations, "random": random, "effect": effect}
    return Kernel(op_name(op), partial(run_and_copy, op), **defaults | facts)


def describe(*names: str, **facts: Any) -> None:
    """State facts about ATen ops that keep the generic kernel."""
    for name in names:
        op = getattr(torch.ops.aten, name).default
        KERNELS[op] = generic(op, **facts)
