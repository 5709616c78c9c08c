"""Thousands of pointer comparisons in one pass that never enters the interpreter's loop."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain, repeat
from typing import Any

from nntorch.guards.values import MISSING


class Bulk:
    """Says quickly that nothing moved since `seal`. A "no" only means that the facts must be asked one by one."""

    def __init__(self) -> None:
        self.checks: list[Callable[[], bool]] = []
        self._spaces: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._owners: list[object] = []
        self._attributes: list[str] = []
        self._typed: list[object] = []
        self._calls: list[Callable[[], object]] = []
        self._views: list[Iterable[object]] = []
        self._growing: list[dict[str, Any]] = []
        self._sized: list[Sized] = []
        self._sizes: list[int] = []
        self._pointers: list[object] = []

    def add_key(self, space: dict[str, Any], key: str) -> None:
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
        self._sized.append(container)
        if len(container):
            self._views += views

    def add_growth(self, space: dict[str, Any]) -> None:
        """Notice new keys. They go last, so the last key shows one even if another key was deleted."""
        self._sized.append(space)
        if space:
            self._growing.append(space)

    def seal(self) -> None:
        self._sizes = list(map(len, self._sized))
        self._pointers = list(self._read())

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
                list(map(len, self._sized)) == self._sizes
                and all(map(operator.is_, self._read(), self._pointers))
                and all(map(operator.call, self.checks))
            )
        except (AttributeError, ValueError):  # A slot was deleted, or a cell emptied.
            return False
