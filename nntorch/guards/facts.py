"""Single statements about Python state, such as "this key of this dict holds that object".

A fact remembers a value. It can tell whether that value is still there, put a value back,
and express itself as pointer comparisons for the fast check.
"""

import reprlib
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Set
from typing import Any

from nntorch.guards.bulk import Bulk
from nntorch.guards.values import MISSING, is_frozen, same


class Fact(ABC):
    __slots__ = ("label", "value")

    def __init__(self, label: str) -> None:
        self.label = label
        self.value = self.read()

    @abstractmethod
    def read(self) -> Any: ...

    @abstractmethod
    def write(self, value: Any) -> None: ...

    @property
    def address(self) -> Hashable:
        """Equal for the facts that different runs make about one place."""
        return self.label

    def holds(self) -> bool:
        return same(self.value, self.read())

    def add_to(self, bulk: Bulk) -> None:
        """Have `bulk` notice any change from now on. Called only while the fact holds."""
        bulk.checks.append(self.holds)

    def describe(self) -> str:
        before, after = self.value, self.read()
        if is_frozen(before) and is_frozen(after):
            return f"{self.label} changed from {reprlib.repr(before)} to {reprlib.repr(after)}"
        return f"{self.label} changed"

    def _comparable_by_pointer(self, now: Any) -> bool:
        # An equal list that took the place of the remembered one has no facts about its insides.
        return now is self.value or is_frozen(now)


class Slot(Fact):
    """One key of a namespace: an attribute of an instance, a class or a Python module."""

    __slots__ = ("key", "owner", "space")

    def __init__(self, label: str, space: dict[str, Any], key: str, owner: type | None = None) -> None:
        self.space, self.key, self.owner = space, key, owner
        super().__init__(label)

    @property
    def address(self) -> Hashable:
        return id(self.space), self.key

    def read(self) -> Any:
        return dict.get(self.space, self.key, MISSING)

    def write(self, value: Any) -> None:
        if value is self.read():
            return
        # A class is written through its type, which keeps the interpreter's method cache right.
        if self.owner is not None and value is MISSING:
            type.__delattr__(self.owner, self.key)
        elif self.owner is not None:
            type.__setattr__(self.owner, self.key, value)
        elif value is MISSING:
            del self.space[self.key]
        else:
            self.space[self.key] = value

    def add_to(self, bulk: Bulk) -> None:
        if self._comparable_by_pointer(self.read()):
            bulk.add_key(self.space, self.key)
        else:
            super().add_to(bulk)


class Field(Fact):
    """An attribute that lives in no dict: one of `__slots__`, a closure cell's content, a function's defaults."""

    __slots__ = ("key", "owner")

    def __init__(self, label: str, owner: object, key: str) -> None:
        self.owner, self.key = owner, key
        super().__init__(label)

    @property
    def address(self) -> Hashable:
        return id(self.owner), self.key

    def read(self) -> Any:
        try:
            return getattr(self.owner, self.key, MISSING)
        except ValueError:  # An empty cell.
            return MISSING

    def write(self, value: Any) -> None:
        if value is not MISSING:
            object.__setattr__(self.owner, self.key, value)
        elif self.read() is not MISSING:
            object.__delattr__(self.owner, self.key)

    def add_to(self, bulk: Bulk) -> None:
        now = self.read()
        if now is not MISSING and self._comparable_by_pointer(now):
            bulk.add_attribute(self.owner, self.key)
        else:
            super().add_to(bulk)


class Class(Field):
    """The class of an object, which parametrizations and lazy modules replace."""

    __slots__ = ()

    def __init__(self, label: str, owner: object) -> None:
        super().__init__(f"the class of {label}", owner, "__class__")

    def read(self) -> Any:
        return type(self.owner)

    def add_to(self, bulk: Bulk) -> None:
        bulk.add_type(self.owner)


class TensorHooks(Field):
    """The hooks on a tensor. torch keeps None until the first is added, and an empty dict once it is removed."""

    __slots__ = ()

    def read(self) -> Any:
        return list((getattr(self.owner, self.key) or {}).items())

    def write(self, value: Any) -> None:
        hooks = getattr(self.owner, self.key)
        if hooks is not None:
            hooks.clear()
            hooks.update(value)

    def add_to(self, bulk: Bulk) -> None:
        bulk.add_attribute(self.owner, self.key)
        if (hooks := getattr(self.owner, self.key)) is not None:
            bulk.add_items(hooks, [hooks.values()])


class Items(Fact):
    """Everything in a list, deque, set or dict, in order. For a dict the value is a list of pairs."""

    __slots__ = ("base", "container")

    def __init__(self, label: str, container: Any, base: Any) -> None:
        # Going through the built-in base class runs none of a subclass's code.
        self.container, self.base = container, base
        super().__init__(label)

    @property
    def address(self) -> Hashable:
        return id(self.container)

    def read(self) -> Any:
        if self.base in (dict, OrderedDict):
            return list(self.base.items(self.container))
        return (set if self.base is set else list)(self.base.__iter__(self.container))

    def write(self, value: Any) -> None:
        self.base.clear(self.container)
        if self.base in (dict, OrderedDict):
            for key, item in value:
                self.base.__setitem__(self.container, key, item)
        else:
            (set.update if self.base is set else self.base.extend)(self.container, value)

    def members(self, value: Any) -> Iterable[Any]:
        return (part for pair in value for part in pair) if self.base in (dict, OrderedDict) else value

    def add_to(self, bulk: Bulk) -> None:
        pairs = zip(self.members(self.value), self.members(self.read()), strict=True)
        if not all(old is new or is_frozen(new) for old, new in pairs):
            super().add_to(bulk)
        elif self.base in (dict, OrderedDict):
            bulk.add_items(self.container, [self.base.keys(self.container), self.base.values(self.container)])
        else:
            bulk.add_items(self.container, [self.container])


class NoNewNames(Fact):
    """A namespace has gained no key that the forward would find, such as a `forward` patched onto an instance."""

    __slots__ = ("names", "present", "space")

    def __init__(self, label: str, space: dict[str, Any], names: Set[str] | None) -> None:
        """`names` are those that matter; None means all."""
        self.space, self.names = space, names
        self.present = frozenset(self._relevant())
        super().__init__(label)

    def _relevant(self) -> Set[str]:
        return self.space.keys() if self.names is None else self.space.keys() & self.names

    def read(self) -> Any:
        return sorted(self._relevant() - self.present)

    def write(self, value: Any) -> None:
        raise TypeError("A new name is written through a Slot.")

    def add_to(self, bulk: Bulk) -> None:
        bulk.add_growth(self.space)

    def describe(self) -> str:
        return f"{self.label}.{self.read()[0]} was added"


class Reading(Fact):
    """State behind a pair of functions: an array's content, a generator's position, one of torch's switches."""

    __slots__ = ("getter", "setter")

    def __init__(self, label: str, getter: Callable[[], Any], setter: Callable[[Any], object]) -> None:
        self.getter, self.setter = getter, setter
        super().__init__(label)

    def read(self) -> Any:
        return self.getter()

    def write(self, value: Any) -> None:
        self.setter(value)


class Switch(Reading):
    """A reading whose values are singletons."""

    __slots__ = ()

    def add_to(self, bulk: Bulk) -> None:
        bulk.add_call(self.getter)
