"""What a layer declares about a weight: its shape, its first values, and its layout in nntrainer's files."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from nntorch.layers.part import WHOLE, Part
from nntorch.layers.properties import convert

#: The most elements in one weight, or in one sample of an input or output.
MAX_ELEMENTS = 2**34
#: A part of a weight is drawn about so many elements at a time. torch draws normal numbers in runs of 16.
_CHUNK, _RUN = 2**18, 16


def _uniform(tensor: Tensor, limit_squared: float) -> Tensor:
    return tensor.uniform_(-math.sqrt(limit_squared), math.sqrt(limit_squared))


#: Each fills a tensor, given its fan-in and fan-out.
INITIALIZERS: dict[str, Callable[[Tensor, int, int], Tensor]] = {
    "zeros": lambda w, fan_in, fan_out: w.zero_(),
    "ones": lambda w, fan_in, fan_out: w.fill_(1),
    "none": lambda w, fan_in, fan_out: w.zero_(),
    "lecun_normal": lambda w, fan_in, fan_out: w.normal_(0, math.sqrt(1 / fan_in)),
    "xavier_normal": lambda w, fan_in, fan_out: w.normal_(0, math.sqrt(2 / (fan_in + fan_out))),
    "he_normal": lambda w, fan_in, fan_out: w.normal_(0, math.sqrt(2 / fan_in)),
    "lecun_uniform": lambda w, fan_in, fan_out: _uniform(w, 1 / fan_in),
    "xavier_uniform": lambda w, fan_in, fan_out: _uniform(w, 6 / (fan_in + fan_out)),
    "he_uniform": lambda w, fan_in, fan_out: _uniform(w, 6 / fan_in),
}


def _initializer(value: Any) -> str:
    return convert(Literal[tuple(INITIALIZERS)], value)


Initializer = Annotated[str, _initializer]


@dataclass(frozen=True)
class Weight:
    """One weight of a layer, shaped as torch's kernels want it."""

    shape: tuple[int, ...]
    #: A name from INITIALIZERS, or the value of every element.
    initializer: str | float = "xavier_uniform"
    #: "frozen" never gets a gradient. "state" is a buffer that the layer's forward may update in place.
    kind: Literal["trained", "frozen", "state"] = "trained"
    #: Adds 0.5 * l2 * sum(w**2) to the loss.
    l2: float = 0.0
    #: Adds decay * w to the gradient, and nothing to the loss.
    decay: float = 0.0
    #: It stays float32 whatever the node's `weight_dtype`.
    full_precision: bool = False
    #: nntrainer's files hold it with the first two axes swapped.
    transposed: bool = False
    #: Where each equal block of axis 0 goes in nntrainer's files.
    blocks: tuple[int, ...] = (0,)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))

    @property
    def file_shape(self) -> tuple[int, ...]:
        return (self.shape[1], self.shape[0], *self.shape[2:]) if self.transposed else self.shape

    def to_file(self, tensor: Tensor) -> Tensor:
        tensor = _reorder(tensor, [self.blocks.index(place) for place in range(len(self.blocks))])
        return tensor.transpose(0, 1) if self.transposed else tensor

    def from_file(self, flat: Tensor) -> Tensor:
        tensor = flat.view(self.file_shape)
        return _reorder(tensor.transpose(0, 1) if self.transposed else tensor, list(self.blocks))

    def create(self, device: torch.device, part: Part = WHOLE) -> Tensor:
        """The first values. A part has those that it would have in the whole, which never exists."""
        tensor = torch.empty(part.shape_of(self.shape), device=device)
        if tensor.is_meta:
            return tensor
        if not isinstance(self.initializer, str):
            return tensor.fill_(self.initializer)
        shape, size = self.file_shape or (1,), math.prod(self.shape)
        # nntrainer's matrices are [in, out] and its filters [out, in, ...].
        fans = (shape[0], shape[-1]) if len(shape) <= 2 else (size // shape[0], size // shape[1])
        if part.count == 1:
            return INITIALIZERS[self.initializer](tensor, *fans)
        rows = torch.arange(self.shape[0], device=device)
        own = rows if part.axis else part.of(rows)
        for start, stop in pairwise(_chunk_edges(self.shape[0], size // self.shape[0])):
            chunk = INITIALIZERS[self.initializer](tensor.new_empty(stop - start, *self.shape[1:]), *fans)
            inside = (start <= own) & (own < stop)
            tensor[inside] = part.of(chunk) if part.axis else chunk[own[inside] - start]
        return tensor


def _chunk_edges(rows: int, width: int) -> list[int]:
    """Each chunk but the last has whole runs, and the last is at least as long as the others."""
    step = _RUN // math.gcd(_RUN, width)
    step *= max(1, _CHUNK // (step * width))
    return [*range(0, max(rows - step + 1, 1), step), rows]


def _reorder(tensor: Tensor, order: list[int]) -> Tensor:
    if len(order) == 1:
        return tensor
    blocks = tensor.chunk(len(order))
    return torch.cat([blocks[index] for index in order])
