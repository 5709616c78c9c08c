"""Within one unit, turn each tree of pointwise calls into a call whose intermediates stay in registers."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from nntorch.native.elementwise import Term, evaluate
from nntorch.native.formulas import FORMULAS
from nntorch.native.launch import lanes
from nntorch.ops.pointwise import ELEMENTWISE, elementwise_axes
from nntorch.ops.table import VECTOR, Axis, Thunks, kernel
from nntorch.program import Call, Ref, Storage

#: With fewer elements, a call would never earn the time that compiling takes.
_FUSE_FROM = 1 << 15
#: More would not fit in the registers.
_MAX_CALLS = 16


@kernel(**ELEMENTWISE, compiles=True)
def fused(out: Tensor, constants: tuple[float, ...], terms: tuple[Term, ...], **operands: Tensor) -> Thunks:
    yield evaluate(out, list(operands.values()), constants, terms)


def _name(call: Call) -> str:
    return call.kernel.name.removeprefix("aten.").partition(".")[0]


def fusable(call: Call) -> bool:
    formula = FORMULAS.get(_name(call))
    if formula is None or call.kernel.axes is not elementwise_axes:
        return False
    out = call.out
    if out.device.type != "cpu" or not lanes(out.dtype) or out.numel < _FUSE_FROM or _innermost(out) is None:
        return False
    if formula.approximate and out.dtype != torch.float32:
        return False

    def suits(name: str, value: Any) -> bool:
        if name in formula.choices:
            return not isinstance(value, Ref) and value in formula.choices[name]
        if not isinstance(value, Ref):
            return value is None or (isinstance(value, int | float) and abs(value) <= torch.finfo(out.dtype).max)
        dim = _innermost(out)
        assert dim is not None
        in_step = value.ndim < -dim or value.shape[dim] == 1 or value.strides[dim] <= 1
        plain = value.device == out.device and not (value.neg or value.storage.opaque)
        # Formulas pass over a bound that is NaN, and torch does not.
        return in_step and plain and value.dtype in (out.dtype, torch.bool) and name != "min"

    return all(suits(name, value) for name, value in call.args.items())


def _innermost(out: Ref) -> int | None:
    """Counted from the end. None if its elements would not fill a vector."""
    return next((dim for dim in range(-out.ndim, 0) if out.strides[dim] == 1 and out.shape[dim] >= VECTOR), None)


def fuse(calls: Sequence[Call], axes: Sequence[Axis], local: Collection[Storage]) -> tuple[list[Call], list[Axis]]:
    """`axes` has the axis of each call, or none at all. `local` storages are used by no other calls."""
    readers: dict[Storage, list[tuple[int, Ref]]] = {}
    for position, call in enumerate(calls):
        for ref in call.inputs:
            readers.setdefault(ref.storage, []).append((position, ref))
    mutated = {ref.storage for call in calls for ref in call.mutated}
    roots: dict[int, int] = {}
    trees: dict[int, list[int]] = {}

    def root_for(position: int, call: Call) -> int:
        """A call that joins a later one runs later, so nothing that it reads may change meanwhile."""
        if call.out.storage not in local or any(ref.storage in mutated for ref in call.inputs):
            return position
        found = {roots.get(at) if ref == call.out else None for at, ref in readers.get(call.out.storage, ())}
        root, *others = found or {None}
        if others or root is None or len(trees[root]) == _MAX_CALLS or axes[root].outs != axes[position].outs:
            return position
        alike = (calls[root].out.shape, calls[root].out.dtype) == (call.out.shape, call.out.dtype)
        return root if alike and _innermost(calls[root].out) == _innermost(call.out) else position

    for position, call in reversed([*enumerate(calls)]):
        if fusable(call):
            roots[position] = root_for(position, call)
            trees.setdefault(roots[position], []).insert(0, position)

    pairs = [(call, axes[position] if axes else Axis({}, [None])) for position, call in enumerate(calls)]
    kept = [
        _as_one([pairs[member] for member in trees[position]]) if _gains(calls, trees.get(position, ())) else pair
        for position, pair in enumerate(pairs)
        if roots.get(position, position) == position
    ]
    return [call for call, _ in kept], [axis for _, axis in kept] if axes else []


def _gains(calls: Sequence[Call], tree: Sequence[int]) -> bool:
    """On a lone op, torch is as quick unless it calls a library for the function, or broadcasts in short runs."""
    if len(tree) != 1:
        return bool(tree)
    call = calls[tree[0]]
    return FORMULAS[_name(call)].approximate or any(1 < ref.numel < call.out.numel for ref in call.inputs)


def _as_one(members: Sequence[tuple[Call, Axis]]) -> tuple[Call, Axis]:
    results = [call.out for call, _ in members]
    operands: dict[Ref, int | None] = {}
    constants: list[tuple[Call, str]] = []
    for call, axis in members:
        for name, value in call.args.items():
            if isinstance(value, Ref):
                operands |= {} if value in results else {value: axis.args.get(name)}
            elif value is not None and name not in FORMULAS[_name(call)].choices:
                constants.append((call, name))
    numbers = {value: number for number, value in enumerate([*operands, *constants, *results])}

    def term(call: Call) -> Term:
        choices = FORMULAS[_name(call)].choices
        given = {name: value for name, value in call.args.items() if value is not None and name not in choices}
        values = ((name, numbers[value if isinstance(value, Ref) else (call, name)]) for name, value in given.items())
        return Term(_name(call), tuple(values), tuple((name, call[name]) for name in choices if name in call.args))

    last, axis = members[-1]
    named = {f"operand{number}": ref for number, ref in enumerate(operands)}
    args = {"constants": tuple(call[name] for call, name in constants), "terms": tuple(term(c) for c, _ in members)}
    sliced = {name: dim for name, ref in named.items() if (dim := operands[ref]) is not None}
    return Call(fused, args | named, last.outs, last.origin), Axis(sliced, axis.outs)
