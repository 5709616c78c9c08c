"""What a layer declares about a weight: its shape, its first values, and its layout in nntrainer's files."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from nntorch.layers.properties import convert

#: The most elements in one weight, or in one sample of an input or output.
MAX_ELEMENTS = 2**34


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

    def create(self, device: torch.device) -> Tensor:
        tensor = torch.empty(self.shape, device=device)
        if tensor.is_meta:
            return tensor
        if not isinstance(self.initializer, str):
            return tensor.fill_(self.initializer)
        shape = self.file_shape or (1,)
        # nntrainer's matrices are [in, out] and its filters [out, in, ...].
        fans = (shape[0], shape[-1]) if len(shape) <= 2 else (tensor.numel() // shape[0], tensor.numel() // shape[1])
        return INITIALIZERS[self.initializer](tensor, *fans)


def _reorder(tensor: Tensor, order: list[int]) -> Tensor:
    if len(order) == 1:
        return tensor
    blocks = tensor.chunk(len(order))
    return torch.cat([blocks[index] for index in order])
