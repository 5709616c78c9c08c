"""The Python state that a forward can reach, remembered just before the forward gets to it.

The walk starts at the roots and follows an attribute only once a line that names it is about to run.
So a trainer that hangs off the model, or a log that the forward never opens, stays outside.
"""

import contextlib
import contextvars
import functools
import gc
import logging
import operator
import random
import sys
import threading
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import nn

from nntorch.errors import TraceError
from nntorch.guards.facts import Class, Fact, Field, Items, NoNewNames, Reading, Slot, TensorHooks
from nntorch.guards.frames import library_module
from nntorch.guards.switches import switches
from nntorch.guards.values import MISSING, is_atom, is_deferred, is_traced, traced_in

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Names that are used without appearing in any line that is followed.
_IMPLICIT = (
    *("forward", "_compiled_call_impl", "training", "_parameters", "_buffers", "_modules", *_MODULE_HOOKS),
    *("__call__", "__getattr__", "__getattribute__", "__getitem__", "__iter__", "__len__", "__bool__"),
)
_CONTAINERS = (OrderedDict, dict, list, deque, set, bytearray)
_WRAPPERS: tuple[type, ...] = (
    *(tuple, frozenset, slice, MethodType, staticmethod, classmethod, property, functools.partial, MappingProxyType),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
_MEMOIZED = type(functools.cache(len))
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


@dataclass
class Namespace:
    label: str
    space: dict[str, Any]
    owner: object
    before: dict[str, Any]
    by_name: bool = False  # Reached as an object, so that any attribute name may mean one of its keys.
    whole: bool = False  # Read by computed names, or all at once.
    slots: dict[str, Slot] = field(default_factory=dict)


class State:
    def __init__(self, roots: Iterable[object]) -> None:
        self.facts: list[Fact] = switches()
        self.generators: list[Fact] = [Reading("numpy's global generator", np.random.get_state, np.random.set_state)]
        self.iterators: dict[int, str] = {}  # By the id of the iterator, and of a generator's frame.
        self.memos: list[tuple[str, Any]] = []
        self.seen: dict[int, object] = {}
        self.loaded: set[str] = set()
        self.read: set[str] = set()  # Attributes and variables that are loaded for more than to add to them.
        self._names: set[str] = set()
        self._namespaces: dict[int, Namespace] = {}
        self._by_owner: dict[int, Namespace] = {}
        self._unexposed: list[Namespace] = []  # Of instances and classes.
        self._ran: dict[int, CodeType] = {}
        self._waiting: dict[str | int, list[Callable[[], None]]] = defaultdict(list)  # For a name, or a code's id.
        self.holders: Counter[int] = Counter()
        self._queue: deque[tuple[Any, str]] = deque()
        self.use(_IMPLICIT)
        self.use_globals(vars(nn.modules.module), [f"_global{name}" for name in _MODULE_HOOKS])
        for root in roots:
            self.visit(root, getattr(root, "__qualname__", type(root).__name__))

    def visit(self, value: object, label: str) -> None:
        self._queue.append((value, label))
        self._drain()

    def use(self, loads: Iterable[str], stores: Iterable[str] = (), reads: Iterable[str] | None = None) -> None:
        """A line is about to read or write attributes of these names."""
        self.loaded.update(loads)
        self.read.update(loads if reads is None else reads)
        for name in (*loads, *stores):
            if name not in self._names:
                self._names.add(name)
                self._release(name)

    def use_globals(self, space: dict[str, Any], loads: Iterable[str], stores: Iterable[str] = ()) -> None:
        self.loaded.update(loads)
        namespace = self._namespace(space, space.get("__name__", "globals"), None)
        for name in (*loads, *stores):
            self._follow(namespace, name)
        self._drain()

    def run(self, code: CodeType) -> None:
        """A function with this code is about to run."""
        if id(code) not in self._ran:
            self._ran[id(code)] = code
            self._release(id(code))

    def expose(self, owner: object) -> None:
        """Any attribute of `owner` may be read. An object that the forward made itself is of no concern."""
        owners = [owner, *type(owner).__mro__, *(owner.__mro__ if isinstance(owner, type) else ())]
        found = [self._namespaces.get(id(owner)), *(self._by_owner.get(id(each)) for each in owners)]
        self._expose([namespace for namespace in found if namespace is not None])

    def expose_instances(self) -> None:
        """Some attribute of some object is read, and there is no telling which."""
        namespaces, self._unexposed = self._unexposed, []
        self._expose(namespaces)

    def settle(self) -> list[Fact]:
        """After the run: the facts that it changed."""
        for namespace in list(self._namespaces.values()):
            added = namespace.space.keys() - namespace.before.keys()
            for key in added if namespace.whole else added & self._names if namespace.by_name else ():
                self._follow(namespace, key)
            for key in added & namespace.slots.keys():
                value = namespace.space[key]
                if isinstance(namespace.owner, ModuleType) and isinstance(value, ModuleType | type | FunctionType):
                    namespace.slots[key].value = value  # A lazy import, which is not the forward's doing.
        self._drop_orphans()
        changed = [fact for fact in self.facts if not fact.holds()]
        for label, memo in self.memos:
            self._queue += ((value, label) for value in memoized_values(memo))
        self._drain()
        return changed

    def absences(self) -> list[Fact]:
        """Facts that no name has appeared which the forward looked for, or would find first."""
        names = frozenset(self.loaded)
        return [
            NoNewNames(namespace.label, namespace.space, None if namespace.whole else names)
            for namespace in self._namespaces.values()
            if namespace.by_name or namespace.whole
        ]

    def _drop_orphans(self) -> None:
        """Undo writes to a container that the run then threw away, as `parametrize.cached` does with its cache."""
        rebound = [fact for fact in self.facts if isinstance(fact, Slot) and fact.read() is not fact.value]
        orphans = {id(slot.value) for slot in rebound if self.holders[id(slot.value)] == 1}
        orphans -= {id(slot.read()) for slot in rebound}
        for fact in self.facts:
            if isinstance(fact, Items) and id(fact.container) in orphans and traced_in(fact.read(), self.seen):
                fact.write(fact.value)
        for slot in filter(Slot.holds, rebound):
            slot.write(slot.value)

    def _release(self, key: str | int) -> None:
        for action in self._waiting.pop(key, ()):
            action()
        self._drain()

    def _when_named(self, name: str, action: Callable[[], None]) -> None:
        if name in self._names:
            action()
        else:
            self._waiting[name].append(action)

    def _expose(self, namespaces: list[Namespace]) -> None:
        for namespace in namespaces:
            if not namespace.whole:
                namespace.whole = True
                for key in namespace.before:
                    self._follow(namespace, key)
                self.loaded.update(namespace.before)
                self.read.update(namespace.before)
                if isinstance(namespace.owner, nn.Module):
                    self.use([*namespace.before.get("_modules", ())])
        self._drain()

    def _namespace(self, space: dict[str, Any], label: str, owner: object) -> Namespace:
        if id(space) not in self._namespaces:
            self._namespaces[id(space)] = Namespace(label, space, owner, dict.copy(space))
        return self._namespaces[id(space)]

    def _follow(self, namespace: Namespace, key: str) -> None:
        if key not in namespace.slots:
            owner = namespace.owner if isinstance(namespace.owner, type) else None
            slot = namespace.slots[key] = Slot(f"{namespace.label}.{key}", namespace.space, key, owner)
            if slot.value is not MISSING and key not in namespace.before:
                slot.value = MISSING  # The run itself added it.
            self._add(slot)

    def _add(self, fact: Fact) -> None:
        self.facts.append(fact)
        self._queue.append((fact.value, fact.label))

    def _drain(self) -> None:
        while self._queue:
            value, label = self._queue.popleft()
            self.holders[id(value)] += 1
            if (
                not (is_atom(value) or id(value) in self.seen or is_traced(value) or is_deferred(value))
                and value is not sys
            ):
                self.seen[id(value)] = value
                self._enter(value, label)

    def _enter(self, value: Any, label: str) -> None:
        kind = type(value)
        if issubclass(kind, type):
            self._enter_class(value)
        elif issubclass(kind, ModuleType):
            self._enter_namespace(vars(value), vars(value).get("__name__", label), value)
        elif kind is FunctionType:
            self._enter_function(value)
        elif kind is BuiltinMethodType:
            if not isinstance(value.__self__, ModuleType):
                self._queue.append((value.__self__, label))
        elif id(value) not in self._namespaces:
            self._enter_content(value, label)
            self._enter_instance(value, label)

    def _enter_class(self, kind: type) -> None:
        self._queue += ((base, "") for base in (*kind.__bases__, type(kind)))
        if _is_mutable(kind) and kind is not logging.Logger:  # The tracer may be listening to its methods.
            (space,) = gc.get_referents(vars(kind))  # The dict behind the read-only proxy is twice as fast to ask.
            self._enter_namespace(space, kind.__qualname__, kind)

    def _enter_namespace(self, space: dict[str, Any], label: str, owner: object) -> None:
        namespace = self._namespace(space, label, owner)
        namespace.by_name, namespace.owner = True, owner
        self._by_owner[id(owner)] = namespace
        if not issubclass(type(owner), ModuleType | FunctionType):
            self._unexposed.append(namespace)
        for key in namespace.before:
            self._when_named(key, functools.partial(self._follow, namespace, key))

    def _enter_function(self, function: FunctionType) -> None:
        code, label = function.__code__, function.__qualname__
        users = not library_module(code.co_filename)

        def expand() -> None:
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if name != "__class__" and id(cell) not in self.seen:
                    self.seen[id(cell)] = cell
                    self._add(Field(f"{name} in {label}", cell, "cell_contents"))
            for name in ("__code__", "__defaults__", "__kwdefaults__") if users else ():
                self._add(Field(f"{label}.{name}", function, name))

        if users:
            self._enter_namespace(vars(function), label, function)
        if id(code) in self._ran:
            expand()
        else:
            self._waiting[id(code)].append(expand)

    def _enter_instance(self, value: Any, label: str) -> None:
        kind = type(value)
        if _is_mutable(kind) and not issubclass(kind, torch.Tensor):
            self.facts.append(Class(label, value))
        if kind not in (torch.Tensor, nn.Parameter):
            self._queue.append((kind, ""))
        for base in filter(_is_mutable, kind.__mro__):
            for name, member in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(member, MemberDescriptorType):
                    self._when_named(name, functools.partial(self._add_field, f"{label}.{name}", value, name))
        if issubclass(kind, threading.local):
            self._enter_namespace(value.__dict__, label, value)
        elif kind.__dictoffset__ and kind is not OrderedDict:
            with contextlib.suppress(AttributeError):  # Some built-in types keep their dict to themselves.
                self._enter_namespace(object.__getattribute__(value, "__dict__"), label, value)

    def _add_field(self, label: str, owner: object, name: str) -> None:
        self._add(Field(label, owner, name))

    def _enter_content(self, value: Any, label: str) -> None:
        """Remember what an object holds other than in attributes."""
        kind = type(value)
        if base := next((base for base in _CONTAINERS if issubclass(kind, base)), None):
            self._enter_container(Items(label, value, base))
        elif issubclass(kind, _WRAPPERS):
            own = getattr(value, "__dict__", None) if kind.__dictoffset__ else None
            self._queue += ((part, label) for part in gc.get_referents(value) if part is not own)
        elif issubclass(kind, nn.UninitializedParameter | nn.UninitializedBuffer):
            raise TraceError(f"{label} is lazy and has no shape yet. Call the model once on a batch before planning.")
        elif issubclass(kind, torch.Tensor):
            for name in ("_backward_hooks", "_post_accumulate_grad_hooks") if value.requires_grad else ():
                self._add(TensorHooks(f"the hooks on {label}", value, name))
        elif issubclass(kind, np.ndarray):
            self.facts.append(Reading(label, value.copy, functools.partial(np.copyto, value)))
        elif issubclass(kind, weakref.ref):
            self._queue.append((value(), label))
        elif kind is contextvars.ContextVar:
            self._add(Reading(label, functools.partial(value.get, None), value.set))
        elif kind in (operator.attrgetter, operator.methodcaller):
            texts = [text for text in value.__reduce__()[1] if isinstance(text, str)]
            self.use([name for text in texts for name in text.split(".")])
        elif kind is _MEMOIZED:
            self.memos.append((value.__qualname__, value))
            self._queue += ((part, label) for part in (value.__wrapped__, *memoized_values(value)))
        elif issubclass(kind, torch.jit.ScriptModule):
            self._add_field(f"{label}.training", value, "training")
        elif value is torch.autograd.function.AUTOGRAD_FUNCTION_COUNTER:
            pass  # It only numbers the subclasses of autograd.Function, which a forward may define.
        elif issubclass(kind, Iterator) and not isinstance(getattr(kind, "__next__", None), FunctionType):
            self.iterators[id(value)] = label
            if kind is GeneratorType and value.gi_frame is not None:
                self.iterators[id(value.gi_frame)] = label
        else:
            self._enter_generator(value, label)

    def _enter_container(self, items: Items) -> None:
        self.facts.append(items)
        if items.base not in (dict, OrderedDict):
            self._queue += ((item, f"{items.label}[{i}]") for i, item in enumerate(items.value) if not is_atom(item))
            return
        path, _, last = items.label.rpartition(".")
        registry = last in ("_modules", "_parameters", "_buffers")
        for key, item in items.value:
            self._queue.append((key, items.label))
            if not is_atom(item):
                shown = repr(key) if is_atom(key) else "..."
                self._queue.append((item, f"{path}.{key}" if registry else f"{items.label}[{shown}]"))

    def _enter_generator(self, value: Any, label: str) -> None:
        kind = type(value)
        if issubclass(kind, np.random.Generator):
            self._queue.append((value.bit_generator, label))
        elif issubclass(kind, np.random.BitGenerator):
            self.generators.append(Reading(label, lambda: value.state, functools.partial(setattr, value, "state")))
        elif issubclass(kind, np.random.RandomState):
            self.generators.append(Reading(label, functools.partial(value.get_state, legacy=False), value.set_state))
        elif issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
            self.generators.append(Reading(label, value.getstate, value.setstate))


def memoized_values(memo: Any) -> list[object]:
    """The keys and results inside a `functools.lru_cache`, which has no public way to list them."""
    parts = [part for part in gc.get_referents(memo) if part is not vars(memo) and not callable(part)]
    return [item for part in parts for item in (part.values() if type(part) is dict else [part])]


def _is_mutable(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
