"""Take the arguments or results of a step apart into tensors and the rest, and put them together again."""

import copy
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from nntorch.guards.values import resolved

_VALUES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
#: How many objects deep a tensor is looked for. A cache of keys and values for two stacks of layers takes three.
_MAX_DEPTH = 3
_NO_KINDS: frozenset[type] = frozenset()
_shape, _kind = attrgetter("shape"), attrgetter("dtype", "device", "requires_grad")

#: The shape of each tensor of a batch.
Sizes = tuple[tuple[int, ...], ...]
#: The sizes, all that does not change with them, and the strides.
Signature = tuple[Sizes, Hashable, Sizes]


@dataclass(frozen=True)
class _Slot:
    """Where a tensor goes. One that occurs twice has one slot."""

    index: int


@dataclass(frozen=True)
class _Value:
    """Equal if the forward cannot tell them apart: by type and value for plain values, or else by identity."""

    key: Hashable
    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Value) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


@dataclass(frozen=True)
class Shape:
    """A nest of containers with its tensors taken out. Objects that hold tensors as attributes count as containers."""

    spec: Any
    leaves: tuple["_Slot | _Value | _Record", ...]

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        if len(self.leaves) == 1 and type(self.leaves[0]) is _Slot and self.spec.num_nodes == 1:
            return tensors[0]

        def filled(leaf: _Slot | _Value | _Record) -> Any:
            if isinstance(leaf, _Record):
                made = copy.copy(leaf.blank.value)
                vars(made).update(leaf.attributes.fill(tensors))
                return made
            return tensors[leaf.index] if isinstance(leaf, _Slot) else resolved(leaf.value)

        return tree_unflatten(map(filled, self.leaves), self.spec)

    def kinds(self) -> frozenset[type]:
        values = (leaf.blank if isinstance(leaf, _Record) else leaf for leaf in self.leaves)
        return frozenset(type(v.value) for v in values if isinstance(v, _Value) and not isinstance(v.value, _VALUES))

    def objects(self) -> Iterator[Any]:
        """The leaves that may change without becoming other objects."""
        for leaf in self.leaves:
            if isinstance(leaf, _Record):
                yield type(leaf.blank.value)
                yield from leaf.attributes.objects()
            elif isinstance(leaf, _Value) and not isinstance(leaf.value, _VALUES):
                yield leaf.value


@dataclass(frozen=True)
class _Record:
    blank: _Value
    attributes: Shape


def _holds_tensors(value: Any, depth: int) -> bool:
    if not depth or callable(value) or isinstance(value, ModuleType) or not getattr(value, "__dict__", None):
        return False
    return any(isinstance(item, Tensor) or _holds_tensors(item, depth - 1) for item in tree_flatten(vars(value))[0])


class _Parts:
    """Not closures, which would refer to each other and so keep the tensors alive until garbage is collected."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._slots: dict[int, _Slot] = {}
        self._inside: set[int] = set()

    def shape(self, value: Any) -> Shape:
        leaves, spec = tree_flatten(value)
        return Shape(spec, tuple(map(self._leaf, leaves)))

    def _leaf(self, value: Any) -> _Slot | _Value | _Record:
        if isinstance(value, Tensor):
            if id(value) not in self._slots:
                self._slots[id(value)] = _Slot(len(self.tensors))
                self.tensors.append(value)
            return self._slots[id(value)]
        if issubclass(type(value), _VALUES):
            return _Value((type(value), repr(value)), value)  # type: ignore[arg-type]
        if id(value) not in self._inside and _holds_tensors(value, _MAX_DEPTH):
            blank = copy.copy(value)
            vars(blank).update(tree_map(lambda _: None, vars(value)))
            self._inside.add(id(value))
            attributes = self.shape(dict(vars(value)))
            self._inside.remove(id(value))
            return _Record(_Value(type(value), blank), attributes)  # type: ignore[arg-type]
        return _Value(id(value), value)


def take_apart(nest: Any) -> tuple[list[Tensor], Shape]:
    parts = _Parts()
    return parts.tensors, parts.shape(nest)


class Batch:
    """The arguments of one call. Calls with equal signatures can share a plan."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        nesting: Shape | None = None
        self.tensors: Sequence[Tensor] = args
        #: The types of the arguments that are neither tensors, plain values nor plain containers.
        self.kinds = _NO_KINDS
        # Distinct positional tensors are the common case, and tiny models cannot afford to take them apart.
        if kwargs or not all(map(isinstance, args, repeat(Tensor))) or len(set(map(id, args))) < len(args):
            self.tensors, nesting = take_apart((args, kwargs))
            self.kinds = nesting.kinds()
        self.sizes: Sizes = tuple(map(_shape, self.tensors))
        form = nesting, *map(_kind, self.tensors), *map(Tensor.is_conj, self.tensors)
        self.signature: Signature = self.sizes, form, tuple(map(Tensor.stride, self.tensors))

    @property
    def shape(self) -> Shape:
        return take_apart((self.args, self.kwargs))[1]
