"""The two things a graph is made of: named tensors, and ops that read and write them."""

import math
import re
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from planner.errors import GraphError

Role = Literal["weight", "buffer", "optimizer_state", "input", "constant", "activation", "gradient", "scratch"]
Phase = Literal["forward", "calc_gradient", "calc_derivative", "apply_gradient"]

#: Roles whose values exist before the step begins and outlive it.
PERSISTENT: frozenset[Role] = frozenset({"weight", "buffer", "optimizer_state", "input", "constant"})
GRAD = ":grad"


@cache
def itemsize(dtype: str) -> int:
    """Bytes per element of a type named as in torch or numpy, such as "float32" or "float8_e4m3fn"."""
    if dtype == "bool":
        return 1
    if bits := re.fullmatch(r"(?:b?float|u?int|complex)(8|16|32|64|128)(?:_\w+)?", dtype):
        return int(bits[1]) // 8
    raise GraphError(f"{dtype!r} is not an element type; use a name such as 'float32', 'int64' or 'bool'.")


@dataclass(frozen=True, slots=True)
class Placement:
    """A tensor sits at `offset` in the arena during steps [start, stop)."""

    offset: int
    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class Tensor:
    """A named tensor. In a plan, one that is recomputed or swapped has several placements."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    role: Role = "activation"
    #: The tensor that this one is a view of, and where in it the view begins, in bytes.
    base: str | None = None
    base_offset: int = 0
    #: In elements; None means row-major.
    strides: tuple[int, ...] | None = None
    #: A trainable weight, or an input whose gradient is wanted.
    requires_grad: bool = False
    #: The caller owns the memory: it counts towards the peak but has no place in the arena.
    external: bool = False
    #: External, and kept in the swap file. Ops that touch it count those bytes in their `scratch`.
    swapped: bool = False
    node: str = ""
    placements: tuple[Placement, ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * itemsize(self.dtype)


@dataclass(frozen=True, slots=True)
class Op:
    """One kernel call, or one loop of calls over tiles.

    Ops mean what they would mean if run in the order of declaration: a tensor in `mutates` gets a new version,
    and later readers see that one. The planner may run them in any order that gives the same values.
    """

    name: str
    reads: tuple[str, ...] = ()
    #: Tensors that this op creates. Each tensor has one creator.
    writes: tuple[str, ...] = ()
    #: Existing tensors that it changes.
    mutates: tuple[str, ...] = ()
    #: Pairs (written, read) that may share memory when the read tensor dies here.
    in_place: tuple[tuple[str, str], ...] = ()
    #: Tensors that it goes on using after it returns. Each stays in its place until the next op that mutates it.
    in_flight: tuple[str, ...] = field(default=(), kw_only=True)
    #: Ops that must run first although no tensor says so.
    after: tuple[str, ...] = ()
    #: Random draws keep their order, and are never dropped or repeated.
    random: bool = False
    #: It matters beyond its tensors (a check, a message), so it is never dropped or repeated.
    effect: bool = False
    #: Segments run in ascending order, and the caller may take control between two.
    segment: int = 0
    #: Estimated seconds.
    cost: float = 0.0
    #: Bytes that the kernel takes outside the arena while it runs.
    scratch: int = 0
    #: How many tiles it runs in, and the tensors that exist only a tile at a time inside it.
    tiles: int = 1
    tiled: tuple[str, ...] = ()
    kernel: str = ""
    node: str = ""
    phase: Phase = "forward"
    #: "file:line" of the user's code.
    source: str = ""
    #: Set by the planner on the steps that it adds. A recomputation keeps the name of its op.
    added: Literal["recompute", "swap_out", "swap_in"] | None = None
