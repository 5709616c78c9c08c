"""What `.item()` gives while tracing: a number that is read anew at every step, until something needs it fixed.

Comparing one adds a check to the plan, and printing or storing it is repeated with each step's value.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map_only

from nntorch.guards import called_builtin, unwatched
from nntorch.guards.values import Deferred
from nntorch.ops.pointwise import copy
from nntorch.ops.table import Thunks, kernel
from nntorch.program import Call, Ref
from nntorch.trace import values

if TYPE_CHECKING:
    from nntorch.trace.recorder import Recorder

#: These take a float in C, and tell only which of a few classes it is in.
_CLASSIFIERS = (math.isnan, math.isinf, math.isfinite)


@dataclass(eq=False)
class Source:
    """A tensor as it was when the forward read it."""

    ref: Ref
    convert: Callable[[Tensor], Any]
    segment: int
    #: What it held in the last run.
    value: Any = None

    def load(self, tensor: Tensor) -> None:
        self.value = self.convert(tensor)


@kernel(effect=True)
def note(tensor: Tensor, source: Source) -> Thunks:
    yield lambda: source.load(tensor)


class Reading(Deferred):
    """It passes for an instance of `kind`, but is no subclass, from which C code would take the value unnoticed."""

    __slots__ = ("_compute", "_kind", "_recorder", "sources")

    def __init__(self, recorder: Any, sources: Sequence[Source], compute: Callable[[], Any], kind: type) -> None:
        #: `recorder` is a weak proxy, so that a stored reading does not keep the trace's garbage.
        self._recorder, self.sources, self._compute, self._kind = recorder, sources, compute, kind

    @classmethod
    def of(cls, recorder: "Recorder", tensor: Tensor, convert: Callable[[Tensor], Any], kind: type) -> "Reading":
        origin, ref = recorder.scopes.origin(), recorder.ref(tensor)
        source = Source(ref.like(), convert, origin.segment)
        recorder.emit(Call(copy, {"source": ref}, (source.ref,), origin))
        recorder.emit(Call(note, {"tensor": source.ref, "source": source}, (), origin))
        return cls(recorder.proxy, [source], lambda: source.value, kind)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def current(self) -> Any:
        return self._compute()

    def is_ready(self) -> bool:
        return not any(source.segment for source in self.sources)

    def given(self, *tensors: Tensor) -> Any:
        for source, tensor in zip(self.sources, tensors, strict=True):
            source.load(tensor)
        return self._compute()

    @property
    def refs(self) -> list[Ref]:
        return [source.ref for source in self.sources]

    def derive(self, function: Callable[..., Any], *others: Any, kind: type | None = None) -> "Reading":
        operands = (self, *others)
        readings = [operand for operand in operands if type(operand) is Reading]
        sources = list(dict.fromkeys(source for reading in readings for source in reading.sources))
        if kind is None:
            kind = type(function(*(operand._kind(1) if type(operand) is Reading else operand for operand in operands)))
        return Reading(self._recorder, sources, lambda: function(*map(_current, operands)), kind)

    @unwatched
    def decided(self, question: Callable[..., Any], *others: Any) -> Any:
        answer = self.derive(question, *others, kind=bool)
        return values.decide(self._recorder, answer.refs, answer.given)

    @unwatched
    def fixed(self) -> Any:
        """The value itself, which the plan is then made for."""
        for source in self.sources:
            source.value = values.read(self._recorder, source.ref)
        return self._compute()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args, kwargs = with_fixed_readings((args, kwargs or {}))
        return func(*args, **kwargs)

    def __float__(self) -> float:
        if called_builtin() in _CLASSIFIERS:
            return self.decided(_representative)
        return float(self.fixed())

    def __bool__(self) -> bool:
        return self.decided(bool)

    def __int__(self) -> int:
        return int(self.fixed())

    def __index__(self) -> int:
        return operator.index(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __format__(self, spec: str) -> str:
        return self._recorder.messages.placeholder(self.derive(format, spec, kind=str))

    def __repr__(self) -> str:
        return self._recorder.messages.placeholder(self.derive(repr, kind=str))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._kind, name):
            raise AttributeError(f"{self._kind.__name__!r} object has no attribute {name!r}")
        return getattr(self.fixed(), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.fixed(), dtype)


def _current(value: Any) -> Any:
    return value.current() if type(value) is Reading else value


def _representative(value: float) -> float:
    return 0.0 if math.isfinite(value) else float(value)


def with_fixed_readings(nest: Any) -> Any:
    def fixed(value: Any) -> Any:
        if type(value) is slice:
            return slice(fixed(value.start), fixed(value.stop), fixed(value.step))
        return value.fixed() if type(value) is Reading else value

    return tree_map_only(lambda value: type(value) in (Reading, slice), fixed, nest)


def _add_operator(name: str, function: Callable[..., Any], compares: bool = False) -> None:
    def method(self: Reading, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            # A comparison with None or a string needs no value.
            plain = compares and all(other is None or isinstance(other, str) for other in others)
            return NotImplemented if plain else function(self.fixed(), *others)
        return self.decided(function, *others) if compares else self.derive(function, *others)

    setattr(Reading, f"__{name}__", method)


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _add_operator(_name, getattr(operator, _name), compares=True)
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    _function = getattr(operator, f"__{_name}__")
    _add_operator(_name, _function)
    _add_operator(f"r{_name}", lambda right, left, function=_function: function(left, right))
for _function in (abs, round, divmod, operator.neg, operator.pos, operator.invert, math.floor, math.ceil, math.trunc):
    _add_operator(_function.__name__, _function)
