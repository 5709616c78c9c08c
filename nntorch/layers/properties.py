"""Properties are dataclass fields. This module checks their values, given as Python values or as INI text."""

import dataclasses
import difflib
import logging
import math
import numbers
import re
import types
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import torch

log = logging.getLogger("nntorch")
T = TypeVar("T")

#: The largest value of a size property such as `unit`, and the longest axis.
MAX_SIZE = 100_000_000
#: The most nodes in a network after unrolling, and so the most outputs of a node.
MAX_NODES = 200_000
#: Field metadata for what the library sets itself.
INTERNAL = {"internal": True}
DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "qint8": torch.int8,
    "qint16": torch.int16,
}


class PropertyError(ValueError):
    """A property is unknown, missing or has a bad value. The caller adds the node or the section."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence with the closest of `known`, or with all of them if there are few."""
    names = list(known)
    if close := difflib.get_close_matches(str(word), names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Known: {', '.join(names[:80]) or 'none'}{', ...' if len(names) > 80 else ''}."


def whole(value: Any, low: int = -MAX_SIZE, high: int = MAX_SIZE) -> int:
    if isinstance(value, str) and (match := re.fullmatch(r"([-+]?\d{1,30})(?:\.(\d*))?", value.strip())):
        if (match[2] or "").strip("0"):
            log.warning("Reading %s as the whole number %s, as nntrainer does.", value, match[1])
        value = int(match[1])
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise ValueError(f"a whole number from {low:,} to {high:,}")
    return int(value)


def real(value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not (math.isfinite(number) and low <= number <= high):
        bounds = f" from {low:g} to {high:g}" if high < math.inf else f" of at least {low:g}" if low > -math.inf else ""
        raise ValueError(f"a number{bounds}, written like 0.5 or 1e-3")
    return number


def items(value: Any) -> list[Any]:
    """The members of a list given as a sequence, as one value, or as text with commas."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _boolean(value: Any) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError("true or false")
    return str(value).lower() == "true"


def _pair(value: Any) -> tuple[int, ...]:
    sizes = (value, value) if isinstance(value, numbers.Integral) else items(value)
    if len(sizes) != 2:
        raise ValueError("two sizes, such as 3,3")
    return tuple(whole(size, 1) for size in sizes)


def shape(value: Any, low: int = 1) -> tuple[int, ...]:
    """A shape without the batch. Text such as "2:4:4" is nntrainer's: it fills three axes from the right."""
    if not isinstance(value, str):
        return tuple(whole(size, low) for size in items(value))
    if not re.fullmatch(r"-?\d+(:-?\d+){0,3}", text := value.replace(" ", "")):
        raise ValueError("a shape of one to four sizes, such as 3:32:32")
    return tuple(whole(size, low) for size in ("1", "1", *text.split(":"))[-3:])


def dtype_name(value: Any) -> str:
    name = next((name for name, dtype in DTYPES.items() if dtype is value), str(value).lower())
    if name not in DTYPES:
        raise ValueError(f"one of {', '.join(DTYPES).upper()}; 4-bit, unsigned and block formats are not supported")
    return name


Count = Annotated[int, partial(whole, low=1)]
Index = Annotated[int, partial(whole, low=0)]
Rate = Annotated[float, partial(real, low=0, high=1)]
NonNegative = Annotated[float, partial(real, low=0)]
Positive = Annotated[float, partial(real, low=1e-38)]
Pair = Annotated[tuple[int, int], _pair]
Shape = Annotated[tuple[int, ...], shape]
DType = Annotated[str, dtype_name]

_PLAIN: dict[Any, Callable[[Any], Any]] = {int: whole, float: real, bool: _boolean, str: str}


def convert(hint: Any, value: Any) -> Any:
    """`value` as the type `hint`. A ValueError says what was needed."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return arguments[1](value)
    if origin in (Union, types.UnionType):
        return None if value is None and type(None) in arguments else convert(arguments[0], value)
    if origin is Literal:
        for choice in arguments:
            if str(choice).lower() == str(value).lower():
                return choice
        raise ValueError(f"one of {', '.join(map(str, arguments))}")
    if origin is tuple:
        return tuple(convert(arguments[0], item) for item in items(value))
    return _PLAIN[hint](value) if hint in _PLAIN else value


def per_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """`functools.cache`, typed so that it takes the class of a frozen dataclass."""
    return cache(function)


@per_class
def hints(cls: Any) -> dict[str, Any]:
    """The properties of a dataclass, with their types."""
    known = get_type_hints(cls, include_extras=True)
    return {field.name: known[field.name] for field in dataclasses.fields(cls) if not field.metadata.get("internal")}


@per_class
def defaults(cls: Any) -> dict[str, Any]:
    """The default of each property that has one."""
    made = {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(cls)
    }
    return {key: made[key] for key in hints(cls) if made[key] is not dataclasses.MISSING}


def values(instance: Any) -> dict[str, Any]:
    return {key: getattr(instance, key) for key in hints(type(instance))}


def changed(instance: Any) -> dict[str, Any]:
    """The properties that differ from their defaults."""
    usual = defaults(type(instance))
    return {key: value for key, value in values(instance).items() if key not in usual or usual[key] != value}


def check(cls: Any, given: Mapping[str, Any], also_known: Iterable[str] = ()) -> dict[str, Any]:
    """Convert some of the properties of the dataclass `cls`."""
    known, checked = hints(cls), {}
    for key, value in given.items():
        if key not in known:
            raise PropertyError(f"there is no property {key!r}. {suggest(key, [*known, *also_known])}")
        try:
            checked[key] = convert(known[key], value)
        except ValueError as needed:
            raise PropertyError(f"{key} is {value!r}, but must be {needed}.") from None
    return checked


def construct(cls: type[T], given: Mapping[str, Any], also_known: Iterable[str] = ()) -> T:
    """An instance of the dataclass `cls` from all of its properties."""
    checked = check(cls, given, also_known)
    if missing := sorted(hints(cls).keys() - defaults(cls).keys() - checked.keys()):
        raise PropertyError(f"{' and '.join(missing)} must be given.")
    return cls(**checked)
