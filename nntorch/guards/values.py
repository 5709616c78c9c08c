"""Comparing Python values, and finding the traced tensors inside them."""

import dataclasses
import gc
import weakref
from collections import deque
from collections.abc import Container
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor


class _Missing:
    def __repr__(self) -> str:
        return "unset"


MISSING: Any = _Missing()


class Deferred:
    """A number that the forward read from a tensor, and that has another value after every run."""

    __slots__ = ()

    def current(self) -> Any:
        raise NotImplementedError

    def is_ready(self) -> bool:
        """Whether it has its value by the time the forward returns."""
        raise NotImplementedError


def is_deferred(value: object) -> bool:
    return issubclass(type(value), Deferred)


def resolved(value: Any) -> Any:
    return value.current() if is_deferred(value) else value


_NUMBERS = (float, complex, np.generic)
_ATOMS = (int, str, bytes, range, type(None), _Missing, torch.dtype, torch.device, torch.layout, np.dtype, *_NUMBERS)


def is_atom(value: object) -> bool:
    # Not isinstance: it asks for `__class__`, which wakes lazy proxies.
    return issubclass(type(value), _ATOMS)


def is_frozen(value: Any) -> bool:
    """True when nothing inside `value` can change."""
    return is_atom(value) or (issubclass(type(value), tuple | frozenset) and all(map(is_frozen, value)))


def same(old: Any, new: Any, depth: int = 8) -> bool:
    """True when code that reads `new` in place of `old` does the same. 1, 1.0 and True all differ."""
    if old is new:
        return True
    kind = type(old)
    if kind is not type(new) or depth == 0:
        return False
    if issubclass(kind, _NUMBERS):
        return np.asarray(old).tobytes() == np.asarray(new).tobytes()  # NaN equals NaN, and 0.0 is not -0.0.
    if issubclass(kind, (*_ATOMS, set, frozenset, MethodType, BuiltinMethodType)):
        return bool(old == new)
    if issubclass(kind, np.ndarray):
        return (old.shape, old.dtype) == (new.shape, new.dtype) and old.tobytes() == new.tobytes()
    if issubclass(kind, dict):
        return same(list(old.items()), list(new.items()), depth - 1)
    if issubclass(kind, tuple | list | deque):
        return len(old) == len(new) and all(same(a, b, depth - 1) for a, b in zip(old, new, strict=True))
    if kind is SimpleNamespace or (dataclasses.is_dataclass(kind) and hasattr(old, "__dict__")):
        return not callable(old) and same(vars(old), vars(new), depth - 1)
    return False


def tensors_in(value: object, known: Container[int] = ()) -> list[torch.Tensor]:
    """The tensors that `value` holds, however deep. Objects whose id is in `known` are not entered."""
    return _instances_in(value, torch.Tensor, known)


def deferred_in(value: object, known: Container[int] = ()) -> list[Deferred]:
    return _instances_in(value, Deferred, known)


def _instances_in(value: object, wanted: type, known: Container[int]) -> list[Any]:
    found = []
    seen, stack = set(), [value]
    while stack:
        item: Any = stack.pop()
        kind = type(item)
        if id(item) in seen or is_atom(item) or issubclass(kind, type | ModuleType | CodeType | FrameType):
            continue
        seen.add(id(item))
        if issubclass(kind, wanted):
            found.append(item)
        elif id(item) in known or issubclass(kind, torch.Tensor | Deferred):
            continue
        elif kind is weakref.ref:
            stack.append(item())
        elif kind is FunctionType:
            stack += [item.__closure__, item.__defaults__]
        else:
            stack += gc.get_referents(item)
    return found


def is_traced(value: object) -> bool:
    return issubclass(type(value), FakeTensor)


def traced_in(value: object, known: Container[int] = ()) -> list[torch.Tensor]:
    return list(filter(is_traced, tensors_in(value, known)))
