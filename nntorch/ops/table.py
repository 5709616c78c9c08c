"""The one table that describes each op: its kernel, what it may overwrite, its axes, its scratch and its work."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch

from nntorch.native.launch import lanes
from nntorch.program import Call, Origin, Ref

aten = torch.ops.aten
#: One bound piece of work.
Thunk = Callable[[], object]
Thunks = Iterable[Thunk]
#: The types in which partial sums are as good as one long sum, and for which ops are taken apart.
FULL_PRECISION = (torch.float32, torch.float64)
#: The floats in a CPU vector register, at the least.
VECTOR = 8


@dataclass(frozen=True)
class Axis:
    """A way to run a call in slices."""

    #: The dimension at which each argument is sliced. The others are passed whole.
    args: Mapping[str, int]
    #: The dimension at which each result is sliced. None: every slice gives a partial result.
    outs: Sequence[int | None]
    #: Folds a partial result into the total: `combine(total, partial, out=total)`.
    combine: Callable[..., object] = torch.add
    #: Arguments that only the first slice gets, such as a bias that must be added once.
    once: tuple[str, ...] = ()
    #: Arguments that are told the first index of the slice, and its length.
    first: str | None = None
    length: str | None = None


def _nothing(call: Call) -> tuple[()]:
    return ()


def _zero(call: Call) -> int:
    return 0


def _never(call: Call) -> bool:
    return False


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    #: `bind(*outs, **args)` gets real tensors once, and yields the thunks that a step runs.
    bind: Callable[..., Thunks] = field(repr=False)
    axes: Callable[[Call], Iterable[Axis]] = _nothing
    #: Arguments whose memory the first result may take, if they are laid out alike.
    overwrites: Callable[[Call], Iterable[str]] = _nothing
    mutates: Callable[[Call], Iterable[str]] = _nothing
    #: As torch's own op does, it hides its mutations from autograd, whose graphs that saved them stay valid.
    unversioned: bool = False
    #: Bytes that it allocates while it runs.
    scratch: Callable[[Call], int] = _zero
    #: Arithmetic beyond one pass over memory, in the floating-point operations that a matrix product does meanwhile.
    flops: Callable[[Call], float] = _zero
    random: Callable[[Call], bool] = _never
    #: It checks something, so it runs exactly once, and before any update.
    effect: bool = False
    #: Its time goes into arithmetic, so it is not repeated lightly.
    heavy: bool = False
    #: What an operand that is not sliced costs at every tile, in passes over it. Products rearrange theirs.
    passes_per_tile: int = 1
    #: Tiles only slow it down, so it is not given streamed inputs unless memory is short.
    best_whole: bool = False
    #: It runs as well on channels-last tensors, and `wants_channels_last` if it runs better on them.
    any_layout: bool = False
    wants_channels_last: Callable[[Call], bool] = _never
    #: Like `bind`, but adds to the results, which saves the partial result of a slice.
    accumulate: Callable[..., Thunks] | None = field(default=None, repr=False)
    #: Binding it may compile code for the CPU, which there is no memory for during a step.
    compiles: bool = False
    #: Positions of the results that are `Storage.opaque`.
    opaque: tuple[int, ...] = ()


KERNELS: dict[object, Kernel] = {}
LOWERINGS: dict[str, Callable[..., bool | None]] = {}


def op_name(op: object) -> str:
    return str(op).removesuffix(".default")


def kernel(op: object = None, **facts: Any) -> Callable[[Callable[..., Thunks]], Kernel]:
    """Make a bind function the kernel of an ATen op or, with no op, a primitive that rewrites can call."""

    def register(bind: Callable[..., Thunks]) -> Kernel:
        made = Kernel(bind.__name__ if op is None else op_name(op), bind, **facts)
        if op is not None:
            KERNELS[op] = made
        return made

    return register


def lowering(*ops: object) -> Callable[[Callable[..., bool | None]], Callable[..., bool | None]]:
    """Register `lower(builder, *outs, **args)`, which restates an op in cheaper calls or returns False to decline."""

    def register(lower: Callable[..., bool | None]) -> Callable[..., bool | None]:
        LOWERINGS.update(dict.fromkeys(map(op_name, ops), lower))
        return lower

    return register


@dataclass
class Builder:
    """Collects the calls that replace others."""

    calls: list[Call] = field(default_factory=list)
    origin: Origin = field(default_factory=Origin)
    #: What the lowering of a forward op leaves for that of its backward.
    saved: dict[object, Any] = field(default_factory=dict)

    def call(self, kernel: Kernel, /, *outs: Ref | None, **args: Any) -> Ref:
        """Append a call and return its first result, if it has one."""
        self.calls.append(Call(kernel, args, outs, self.origin))
        return outs[0] if outs else None  # type: ignore[return-value]


def broadcast_dim(ref: object, ndim: int, dim: int) -> int | None:
    """Which dimension of `ref` lines up with `dim` of a result of `ndim` dimensions, unless it is broadcast there."""
    if isinstance(ref, Ref) and (own := dim - ndim + ref.ndim) >= 0 and ref.shape[own] > 1:
        return own
    return None


def aligned_axes(call: Call, dims: Iterable[int], ndim: int | None = None) -> Iterable[Axis]:
    """Axes on which all arguments and results line up as in broadcasting."""
    ndim = call.out.ndim if ndim is None else ndim
    for dim in dims:
        own = {name: broadcast_dim(value, ndim, dim) for name, value in call.args.items()}
        yield Axis({name: at for name, at in own.items() if at is not None}, [dim] * len(call.outs))


def has_rows(image: Any) -> bool:
    """Whether a tensor or ref of [sample, channel, ...] is a matrix with a row of adjacent channels for each pixel."""
    shape, strides = image.shape, image.strides if isinstance(image, Ref) else image.stride()
    pixels = [(shape[dim], strides[dim]) for dim in (0, *range(2, len(shape))) if shape[dim] > 1]
    return strides[1] == 1 and all(a[1] == b[0] * b[1] for a, b in pairwise(pixels))


def rows(image: torch.Tensor) -> torch.Tensor:
    return image.movedim(1, -1).view(-1, image.shape[1])


def compilable(*operands: Any) -> bool:
    """Whether generated kernels can read these tensors or refs as they are."""
    negated = any(each.neg if isinstance(each, Ref) else each.is_neg() for each in operands)
    return operands[0].device.type == "cpu" and lanes(operands[0].dtype) > 0 and not negated


def copies(call: Call) -> int:
    """Scratch of a kernel that makes a contiguous copy of whatever is not."""
    return sum(ref.numel * ref.dtype.itemsize for ref in call.inputs + call.results if not ref.contiguous)
