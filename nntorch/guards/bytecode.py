"""What a line of Python may touch, read from its bytecode."""

import dis
import inspect
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType, FrameType, MemberDescriptorType
from typing import Any

from torch import nn

UNKNOWN: Any = object()

_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME"}
_CONSTANT_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_NAMES_AS_STRINGS = {"__dict__", "attrgetter", "methodcaller"}


@dataclass(frozen=True)
class Op:
    """One instruction, with the differences between Python versions taken out."""

    name: str
    argument: Any
    effect: int  # On the depth of the stack.
    offset: int
    line: int | None
    branches: bool = False


Expression = list[Op]


@dataclass
class Line:
    loads: set[str] = field(default_factory=set)  # Attribute names, on whichever object.
    reads: set[str] = field(default_factory=set)  # Attributes and variables, unless the line only adds to them.
    stores: set[str] = field(default_factory=set)
    global_loads: set[str] = field(default_factory=set)
    global_stores: set[str] = field(default_factory=set)
    imports: list[str] = field(default_factory=list)  # With a leading dot for each level of a relative import.
    paths: list[Expression] = field(default_factory=list)  # Each `variable.attribute.attribute`.
    exposed: list[Expression] = field(default_factory=list)  # Each `x` of an `x.__dict__` that is used whole.


class Listing:
    """The instructions of one function."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.ops = [op for instruction in dis.get_instructions(code) for op in _normalize(instruction)]
        self._by_line: dict[int | None, list[int]] = defaultdict(list)
        for index, op in enumerate(self.ops):
            self._by_line[op.line].append(index)
        self._index_at = {op.offset: index for index, op in enumerate(self.ops)}
        self.lines: dict[int, Line] = {}

    def read_line(self, number: int) -> Line:
        line = self.lines[number] = Line()
        indices = self._by_line[number]
        for index in indices:
            self._read_op(index, line)
        if not _NAMES_AS_STRINGS.isdisjoint(line.loads | line.global_loads) or any(
            self.ops[index].name == "MATCH_CLASS" for index in indices
        ):
            for op in (self.ops[index] for index in indices if self.ops[index].name == "CONSTANT"):
                texts = op.argument if isinstance(op.argument, tuple) else (op.argument,)
                names = [name for text in texts if isinstance(text, str) for name in text.split(".")]
                line.loads.update(names)
                line.reads.update(names)
        return line

    def _read_op(self, index: int, line: Line) -> None:
        op = self.ops[index]
        if op.name in ("ATTRIBUTE", "GLOBAL", "LOCAL") and not self._is_added_to(index):
            line.reads.add(op.argument)
        if op.name == "ATTRIBUTE":
            line.loads.add(op.argument)
            if op.argument == "__dict__" and not self._takes_constant_key(index):
                line.exposed.append(self._expression_before(index))
        elif op.name in ("STORE_ATTR", "DELETE_ATTR"):
            line.stores.add(op.argument)
        elif op.name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            line.global_stores.add(op.argument)
        elif op.name == "IMPORT_NAME":
            line.imports.append("." * self.ops[index - 2].argument + op.argument)
        elif op.name in ("GLOBAL", "LOCAL"):
            if op.name == "GLOBAL":
                line.global_loads.add(op.argument)
            stop = index + 1
            while self.ops[stop].name == "ATTRIBUTE":
                stop += 1
            line.paths.extend(self.ops[index:end] for end in range(index + 1, stop + 1))

    def _is_added_to(self, index: int) -> bool:
        """True for the `x` of `x.append(...)` and of `x[key] = ...`."""
        following = self.ops[index + 1]
        if following.name in ("CONSTANT", "LOCAL"):
            return self.ops[index + 2].name == "STORE_SUBSCR"
        return (following.name, following.argument) == ("ATTRIBUTE", "append")

    def _takes_constant_key(self, index: int) -> bool:
        """True for `x.__dict__["key"]`, `x.__dict__.get("key")` and `"key" in x.__dict__`."""
        following = self.ops[index + 1]
        if following.name == "CONTAINS_OP":
            return self.ops[index - len(self._expression_before(index)) - 1].name == "CONSTANT"
        if following.name == "ATTRIBUTE" and following.argument == "get":
            following, index = self.ops[index + 2], index + 1
            return following.name == "CONSTANT" and self.ops[index + 2].name in ("CALL", "CONSTANT")
        return following.name == "CONSTANT" and self.ops[index + 2].name == "BINARY_SUBSCR"

    def _expression_before(self, stop: int) -> Expression:
        """The instructions that leave the top of the stack for instruction `stop`; none where they branch."""
        depth = 0
        for start in range(stop - 1, -1, -1):
            depth += self.ops[start].effect
            if self.ops[start + 1].branches or depth > 1:
                break
            if depth == 1:
                return self.ops[start:stop]
        return []

    def arguments(self, frame: FrameType) -> list[Any]:
        """The arguments of the call that `frame` is making, each UNKNOWN unless it is a plain path or constant."""
        stop = self._index_at.get(frame.f_lasti)
        if stop is None or self.ops[stop].name != "CALL":
            return []
        values = [UNKNOWN] * self.ops[stop].argument
        for position in reversed(range(len(values))):
            expression = self._expression_before(stop)
            if not expression:
                break
            values[position] = evaluate(expression, frame)
            stop -= len(expression)
        return values


def _normalize(instruction: dis.Instruction) -> list[Op]:
    name, argument = instruction.opname, instruction.argval
    where = (instruction.offset, instruction.positions.lineno if instruction.positions else None)
    if name in ("PRECALL", "EXTENDED_ARG", "NOP") and not instruction.is_jump_target:
        return []
    if "FAST" in name and isinstance(argument, tuple):  # From Python 3.13, two instructions may be fused.
        first = Op("STORE_FAST", argument[0], -1, *where) if name[0] == "S" else Op("LOCAL", argument[0], 1, *where)
        loads = not name.endswith("STORE_FAST")
        return [first, Op("LOCAL" if loads else "STORE_FAST", argument[1], 1 if loads else -1, *where)]
    effect = -argument - 1 if name == "CALL" else dis.stack_effect(instruction.opcode, instruction.arg)
    if name in _ATTRIBUTE_LOADS:
        name = "ATTRIBUTE"
    elif name in _GLOBAL_LOADS:
        name = "GLOBAL"
    elif name in _CONSTANT_LOADS:
        name = "CONSTANT"
    elif name.startswith("LOAD_FAST") or name == "LOAD_DEREF":
        name = "LOCAL"
    return [Op(name, argument, effect, *where, instruction.is_jump_target)]


def evaluate(expression: Expression, frame: FrameType) -> Any:
    """The value of a constant or of `variable.attribute...`, found without running any of the user's code."""
    if not expression or any(op.name != "ATTRIBUTE" for op in expression[1:]):
        return UNKNOWN
    root = expression[0]
    scopes = {"CONSTANT": {root.name: root.argument}, "LOCAL": frame.f_locals, "GLOBAL": frame.f_globals}
    value = scopes.get(root.name, {}).get(root.name if root.name == "CONSTANT" else root.argument, UNKNOWN)
    for op in expression[1:]:
        value = UNKNOWN if value is UNKNOWN else _stored_attribute(value, op.argument)
    return value


def _stored_attribute(owner: object, name: str) -> Any:
    if issubclass(type(owner), nn.Module) and name in vars(owner).get("_modules", ()):
        return vars(owner)["_modules"][name]
    value = inspect.getattr_static(owner, name, UNKNOWN)
    if isinstance(value, MemberDescriptorType):
        return getattr(owner, name, UNKNOWN)
    return UNKNOWN if hasattr(type(value), "__get__") else value
