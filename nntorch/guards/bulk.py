"""Thousands of pointer comparisons in one pass that never enters the interpreter's loop."""

import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Sized
from itertools import chain, repeat
from typing import Any

import torch

from nntorch.guards.values import MISSING

#: Python 3.11 counts the changes to each dict. Later ones do not, and torch's imitation of the count skips some.
_HAS_VERSIONS = sys.version_info < (3, 12)
_version: Callable[[Any], int] = torch._C._dynamo.guards.dict_version


class Bulk:
    """Says quickly that nothing moved since `seal`. A "no" only means that the facts must be asked one by one.

    A dict that nothing has written to needs no look at its keys. `restless` has the ids of those that get one anyway,
    because keys that do not matter change all the time, as in the globals of a script.
    """

    def __init__(self, restless: Container[int]) -> None:
        self.checks: list[Callable[[], bool]] = []
        self._restless = restless
        self._versioned: dict[int, Any] = {}
        self._versions: list[int] = []
        self._spaces: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._owners: list[object] = []
        self._attributes: list[str] = []
        self._typed: list[object] = []
        self._calls: list[Callable[[], object]] = []
        self._views: list[Iterable[object]] = []
        self._growing: list[dict[str, Any]] = []
        self._empty: list[Sized] = []
        self._sized: list[Sized] = []
        self._sizes: list[int] = []
        self._pointers: list[object] = []

    def add_key(self, space: dict[str, Any], key: str) -> None:
        if not self._by_version(space):
            self._spaces.append(space)
            self._keys.append(key)

    def add_attribute(self, owner: object, name: str) -> None:
        self._owners.append(owner)
        self._attributes.append(name)

    def add_type(self, owner: object) -> None:
        self._typed.append(owner)

    def add_call(self, getter: Callable[[], object]) -> None:
        self._calls.append(getter)

    def add_items(self, container: Sized, views: list[Iterable[object]]) -> None:
        """`views` are live: iterating over them gives the container's content at that time."""
        if self._add_size(container):
            self._views += views

    def add_growth(self, space: dict[str, Any]) -> None:
        """Notice new keys. They go last, so the last key shows one even if another key was deleted."""
        if self._add_size(space):
            self._growing.append(space)

    def _add_size(self, container: Sized) -> bool:
        """Returns whether the content has to be looked at too."""
        if type(container) in (dict, OrderedDict, list, set) and not container:
            self._empty.append(container)
        elif not self._by_version(container):
            self._sized.append(container)
            return len(container) > 0
        return False

    def _by_version(self, container: object) -> bool:
        if _HAS_VERSIONS and type(container) is dict and id(container) not in self._restless:
            self._versioned[id(container)] = container
        return id(container) in self._versioned

    def seal(self) -> None:
        self._versions = list(map(_version, self._versioned.values()))
        self._sizes = list(map(len, self._sized))
        self._pointers = list(self._read())

    def written(self) -> set[int]:
        """The ids of the dicts that are known to have been written to."""
        pairs = zip(self._versioned.items(), self._versions, strict=True)
        return {key for (key, space), version in pairs if _version(space) != version}

    def _read(self) -> Iterator[object]:
        return chain(
            map(operator.call, self._calls),
            map(dict.get, self._spaces, self._keys, repeat(MISSING)),
            map(getattr, self._owners, self._attributes),
            map(type, self._typed),
            map(next, map(dict.__reversed__, self._growing)),
            *self._views,
        )

    def unmoved(self) -> bool:
        try:
            return (
                list(map(_version, self._versioned.values())) == self._versions
                and not any(self._empty)
                and list(map(len, self._sized)) == self._sizes
                and all(map(operator.is_, self._read(), self._pointers))
                and all(map(operator.call, self.checks))
            )
        except (AttributeError, ValueError):  # A slot was deleted, or a cell emptied.
            return False
