"""Write LLVM's vector code with Python's operators and `with` blocks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

INDEX, LANE, ADDRESS = ir.IntType(64), ir.IntType(32), ir.PointerType()


def _element(kind: Any) -> Any:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _suffix(kind: Any) -> str:
    return (f"v{kind.count}" if isinstance(kind, ir.VectorType) else "") + _element(kind).intrinsic_name


def _operator(integer: str, real: str = "", *leading: str) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        name = integer if isinstance(_element(self.raw.type), ir.IntType) else real
        return Value(self.code, getattr(self.code.builder, name)(*leading, self.raw, self.like(other).raw))

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A number or a vector of them. Division and comparison are signed, and `>>` shifts zeros in."""

    code: "Code"
    raw: Any

    __add__ = __radd__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("sdiv")
    __mod__ = _operator("srem")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__ = _operator("icmp_signed", "fcmp_ordered", "<")
    __le__ = _operator("icmp_signed", "fcmp_ordered", "<=")
    __gt__ = _operator("icmp_signed", "fcmp_ordered", ">")
    __ge__ = _operator("icmp_signed", "fcmp_ordered", ">=")
    equals = _operator("icmp_signed", "fcmp_ordered", "==")

    def __neg__(self) -> "Value":
        return Value(self.code, self.code.builder.fneg(self.raw))

    def __rsub__(self, other: Any) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: Any) -> "Value":
        return self.like(other) / self

    def __bool__(self) -> bool:
        raise TypeError("This is only known when the kernel runs. Use `with code.when(...)` or `select`.")

    def like(self, other: Any) -> "Value":
        """A Python number as a constant of this type."""
        return other if isinstance(other, Value) else self.code.constant(other, self.raw.type)

    def select(self, yes: Any, no: Any) -> "Value":
        model = yes if isinstance(yes, Value) else no
        return Value(self.code, self.code.builder.select(self.raw, model.like(yes).raw, model.like(no).raw))

    def min(self, other: Any) -> "Value":
        return (self > other).select(other, self)

    def max(self, other: Any) -> "Value":
        return (self < other).select(other, self)

    def fma(self, factor: Any, term: Any) -> "Value":
        """self * factor + term, rounded once."""
        return self.intrinsic("fma", factor, term)

    def intrinsic(self, name: str, *others: Any) -> "Value":
        arguments = [self.raw, *(self.like(other).raw for other in others)]
        return Value(self.code, self.code.call(f"llvm.{name}.{_suffix(self.raw.type)}", self.raw.type, *arguments))

    def cast(self, how: str, element: Any) -> "Value":
        """`how` is one of LLVM's conversions, such as trunc or bitcast."""
        kind = self.raw.type
        kind = ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element
        return Value(self.code, getattr(self.code.builder, how)(self.raw, kind))

    def to_real(self) -> "Value":
        """Bools as 0 and 1, and narrower floats widened."""
        element = _element(self.raw.type)
        if isinstance(element, ir.IntType):
            return self.equals(0).select(self.code.vector(0), 1.0)
        return self if element == self.code.real else self.cast("fpext", self.code.real)

    def shuffle(self, other: "Value", lanes: Sequence[int]) -> "Value":
        """The given lanes of this vector followed by the other."""
        picks = ir.Constant(ir.VectorType(LANE, len(lanes)), list(lanes))
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, other.raw, picks))

    def splat(self) -> "Value":
        blank = ir.Constant(ir.VectorType(self.raw.type, self.code.lanes), None)
        first = Value(self.code, self.code.builder.insert_element(blank, self.raw, LANE(0)))
        return first.shuffle(first, [0] * self.code.lanes)


@dataclass(frozen=True, eq=False)
class Pointer:
    """Offsets count elements. A masked access does not touch the lanes that are off, which read as zero."""

    code: "Code"
    raw: Any
    element: Any

    def __add__(self, offset: Value | int) -> "Pointer":
        index = offset.raw if isinstance(offset, Value) else INDEX(offset)
        address = self.code.builder.gep(self.raw, [index], source_etype=self.element)
        address.type = ADDRESS
        return Pointer(self.code, address, self.element)

    def unless(self, condition: Value, other: "Pointer") -> "Pointer":
        return Pointer(self.code, self.code.builder.select(condition.raw, other.raw, self.raw), self.element)

    def item(self) -> Value:
        return Value(self.code, self.code.builder.load(self.raw, typ=self.element))

    def load(self, mask: Value | None = None) -> Value:
        kind = ir.VectorType(self.element, self.code.lanes)
        if mask is None:
            return Value(self.code, self.code.builder.load(self.raw, typ=kind, align=1))
        name = f"llvm.masked.load.{_suffix(kind)}.p0"
        return Value(self.code, self.code.call(name, kind, self.raw, LANE(1), mask.raw, ir.Constant(kind, None)))

    def store(self, value: Value, mask: Value | None = None) -> None:
        if mask is None:
            self.code.builder.store(value.raw, self.raw, align=1)
        else:
            name = f"llvm.masked.store.{_suffix(value.raw.type)}.p0"
            self.code.call(name, ir.VoidType(), value.raw, self.raw, LANE(1), mask.raw)

    def prefetch(self) -> None:
        self.code.call("llvm.prefetch.p0", ir.VoidType(), self.raw, LANE(0), LANE(3), LANE(1))


class Variable:
    """A value that a loop or a branch changes."""

    def __init__(self, initial: Value) -> None:
        code = initial.code
        with code.builder.goto_entry_block():
            address = code.builder.alloca(initial.raw.type)
        address.type = ADDRESS
        self._place = Pointer(code, address, initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._place.item()

    @value.setter
    def value(self, value: Value) -> None:
        self._place.store(value)


class Code:
    """The body of one function, whose vectors hold `lanes` numbers of type `real`."""

    def __init__(self, function: Any, real: Any, lanes: int) -> None:
        self.real, self.lanes = real, lanes
        self.builder = ir.IRBuilder(function.append_basic_block())
        body = function.append_basic_block()
        self.builder.branch(body)
        self.builder.position_at_end(body)

    def constant(self, number: Any, kind: Any = INDEX) -> Value:
        spread = isinstance(kind, ir.VectorType) and not isinstance(number, list)
        return Value(self, ir.Constant(kind, [number] * kind.count if spread else number))

    def vector(self, number: float) -> Value:
        return self.constant(float(number), ir.VectorType(self.real, self.lanes))

    def first_lanes(self, count: Value) -> Value:
        """A mask, for any count: one below zero gives no lane, and a large one all."""
        positions = self.constant(list(range(self.lanes)), ir.VectorType(LANE, self.lanes))
        return positions < count.min(self.lanes).max(0).cast("trunc", LANE).splat()

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        module = self.builder.module
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(module.globals.get(name) or ir.Function(module, signature, name), arguments)

    def when(self, condition: Value) -> AbstractContextManager[object]:
        return self.builder.if_then(condition.raw)  # type: ignore[no-any-return]

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        head, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        self.builder.cbranch(condition().raw, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(head)
        self.builder.position_at_end(end)

    @contextmanager
    def loop(self, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """for index in range(0, stop, step)"""
        index = Variable(self.constant(0))
        with self.repeat(lambda: index.value < stop):
            yield (now := index.value)
            index.value = now + step
