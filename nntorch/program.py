"""A traced step, as calls that read and write strided windows onto storages.

There are no view ops: a view is only another window. That is what lets a rewrite change a storage's layout, or cut
it into tiles, by arithmetic on strides alone.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from planner.records import PERSISTENT, Phase, Role

if TYPE_CHECKING:
    from nntorch.ops.table import Kernel


@dataclass(eq=False, slots=True)
class Storage:
    """A run of bytes: in the arena, unless something else owns it."""

    nbytes: int
    device: torch.device
    role: Role = "activation"
    #: The user's tensor, or a constant, whose storage this is.
    tensor: torch.Tensor | None = None
    #: It is another tensor at every step (a large batch, a `.grad`), so calls that touch it are bound as they run.
    late: bool = False
    #: A kernel's private result, of a size or device that tracing cannot know. It is passed on untouched.
    opaque: bool = False

    @property
    def external(self) -> bool:
        return self.late or self.role in PERSISTENT


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


class Ref(NamedTuple):
    """A tensor as a window onto a storage. Strides and offset are in elements."""

    storage: Storage
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    #: torch's lazy conjugation and negation.
    conj: bool = False
    neg: bool = False

    @classmethod
    def new(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, role: Role = "activation") -> "Ref":
        return cls(Storage(math.prod(shape) * dtype.itemsize, device, role), tuple(shape), row_major(shape), 0, dtype)

    @classmethod
    def of(cls, tensor: torch.Tensor, storage: Storage) -> "Ref":
        shape, offset = tuple(tensor.shape), int(tensor.storage_offset())
        return cls(storage, shape, tensor.stride(), offset, tensor.dtype, tensor.is_conj(), tensor.is_neg())

    @classmethod
    def constant(cls, tensor: torch.Tensor) -> "Ref":
        return cls.of(tensor, Storage(tensor.untyped_storage().nbytes(), tensor.device, "constant", tensor))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Bytes that it really covers: a broadcast dimension counts once."""
        sizes = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride or not size)
        return math.prod(sizes) * self.dtype.itemsize

    @property
    def device(self) -> torch.device:
        return self.storage.device

    @property
    def layout(self) -> tuple[tuple[int, int], ...]:
        """Equal for tensors of one shape whose elements lie in the same order."""
        return tuple((size, stride if size > 1 else 0) for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def contiguous(self) -> bool:
        return self.layout == self._replace(strides=row_major(self.shape)).layout

    @property
    def dense(self) -> bool:
        """It has no gaps and no overlaps, in whatever order of dimensions."""
        return self.permute(sorted(range(self.ndim), key=lambda dim: -self.strides[dim])).contiguous

    @property
    def whole(self) -> bool:
        """It covers its storage exactly."""
        return self.offset == 0 and self.numel * self.dtype.itemsize == self.storage.nbytes and self.dense

    def like(self, dtype: torch.dtype | None = None) -> "Ref":
        """A new tensor of this shape, with its dimensions in the same order in memory."""
        fresh = Ref.new(self.shape, dtype or self.dtype, self.device)
        return fresh._replace(strides=self.strides) if self.dense else fresh

    def permute(self, dims: Sequence[int]) -> "Ref":
        return self._replace(shape=tuple(self.shape[d] for d in dims), strides=tuple(self.strides[d] for d in dims))

    def t(self) -> "Ref":
        return self.permute((1, 0))

    def narrow(self, dim: int, start: int, length: int) -> "Ref":
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return self._replace(shape=shape, offset=self.offset + start * self.strides[dim])

    def unsqueeze(self, dim: int) -> "Ref":
        shape, strides = self.shape, self.strides
        return self._replace(shape=(*shape[:dim], 1, *shape[dim:]), strides=(*strides[:dim], 1, *strides[dim:]))

    def view(self, *shape: int) -> "Ref":
        assert self.contiguous and math.prod(shape) == self.numel
        return self._replace(shape=shape, strides=row_major(shape))


class Origin(NamedTuple):
    """Where a call came from."""

    node: str = ""
    source: str = ""
    phase: Phase = "forward"
    segment: int = 0


def refs_in(value: object) -> Iterator[Ref]:
    if isinstance(value, Ref):
        yield value
    elif isinstance(value, list):
        yield from (item for item in value if isinstance(item, Ref))


def map_refs(value: Any, change: Callable[[Ref], Any]) -> Any:
    if isinstance(value, Ref):
        return change(value)
    if isinstance(value, list):
        return [change(item) if isinstance(item, Ref) else item for item in value]
    return value


@dataclass(eq=False, slots=True)
class Call:
    """One kernel with its arguments, by name. It creates the storages of `outs`, and fills them."""

    kernel: "Kernel"
    args: Mapping[str, Any]
    outs: tuple[Ref | None, ...]
    origin: Origin
    inputs: tuple[Ref, ...] = field(init=False)
    results: tuple[Ref, ...] = field(init=False)
    mutated: tuple[Ref, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.inputs = tuple(ref for value in self.args.values() for ref in refs_in(value))
        self.results = tuple(ref for ref in self.outs if ref is not None)
        self.mutated = tuple(ref for name in self.kernel.mutates(self) for ref in refs_in(self.args[name]))

    def __getitem__(self, name: str) -> Any:
        return self.args[name]

    @property
    def out(self) -> Ref:
        return self.results[0]

    @property
    def pure(self) -> bool:
        """Running it again, or not at all, changes nothing but its results."""
        return not (self.mutated or self.kernel.effect or self.kernel.random(self))

    def with_args(self, /, **changes: Any) -> "Call":
        return replace(self, args={**self.args, **changes})

    def with_refs(self, change: Callable[[Ref], Ref]) -> "Call":
        args = {name: map_refs(value, change) for name, value in self.args.items()}
        return Call(self.kernel, args, tuple(map_refs(ref, change) for ref in self.outs), self.origin)


@dataclass(frozen=True)
class Program:
    """Calls that mean what they would if run in this order."""

    calls: Sequence[Call]
    #: What the caller reads afterwards.
    outputs: tuple[Ref, ...]
    #: Names that users know, such as `fc1:weight` and `fc1:output0:grad`. The first one of a storage names it.
    names: Mapping[str, Ref]
    device: torch.device

    def with_calls(self, calls: Sequence[Call]) -> "Program":
        return replace(self, calls=calls)

    def with_refs(self, change: Callable[[Ref], Ref | None], storages: Mapping[Storage, object]) -> "Program":
        """Change every reference to `storages`. A name whose tensor changes to None is dropped."""

        def changed(ref: Ref) -> Any:
            return change(ref) if ref.storage in storages else ref

        calls = [
            call.with_refs(changed) if any(ref.storage in storages for ref in call.inputs + call.results) else call
            for call in self.calls
        ]
        names = {name: new for name, ref in self.names.items() if (new := changed(ref)) is not None}
        return Program(calls, tuple(map(changed, self.outputs)), names, self.device)


class Uses:
    """Who writes, reads and mutates each storage of a program, as positions in its calls."""

    def __init__(self, program: Program) -> None:
        self.calls = program.calls
        self.writer: dict[Storage, int] = {}
        self.readers: dict[Storage, list[int]] = {}
        self.mutators: dict[Storage, list[int]] = {}
        self.outputs = {ref.storage for ref in program.outputs}
        for index, call in enumerate(program.calls):
            self.writer.update((ref.storage, index) for ref in call.results)
            for storage in dict.fromkeys(ref.storage for ref in call.inputs):
                self.readers.setdefault(storage, []).append(index)
            for ref in call.mutated:
                self.mutators.setdefault(ref.storage, []).append(index)

    def private(self, storage: Storage) -> bool:
        """It is written once, and only calls look at it, so a rewrite may store it any way it likes."""
        return not (storage.external or storage.opaque or storage in self.mutators or storage in self.outputs)

    def readers_of(self, storage: Storage) -> list[Call]:
        return [self.calls[index] for index in self.readers.get(storage, ())]

    def next_mutation(self, storage: Storage, index: int) -> float:
        return next((later for later in self.mutators.get(storage, ()) if later > index), math.inf)
