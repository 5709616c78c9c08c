"""Activations and dropout."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from nntorch.layers.base import Example, Layer, Pointwise, register_layer
from nntorch.layers.part import WHOLE, Part
from nntorch.layers.properties import Rate, convert

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "leaky_relu": F.leaky_relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softmax": partial(torch.softmax, dim=-1),
    "swish": F.silu,
    "gelu": F.gelu,
    "tanh_gelu": partial(F.gelu, approximate="tanh"),
    "sigmoid_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "elu": F.elu,
    "selu": F.selu,
    "softplus": F.softplus,
    "mish": F.mish,
    "none": lambda x: x,
}


def _activation(value: Any) -> str:
    return convert(Literal[tuple(ACTIVATIONS)], value)


ActivationName = Annotated[str, _activation]


@register_layer("activation")
class Activation(Layer):
    """y = activation(x). `softmax` runs over the last axis."""

    activation: ActivationName

    examples = tuple(Example((3, 4), activation=name) for name in ACTIVATIONS)

    def forward(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](x)

    def along(self, axis: int, *inputs: Tensor) -> Literal["apart", "mixed"]:
        return "mixed" if self.activation == "softmax" and axis == inputs[0].ndim - 1 else "apart"


@register_layer("dropout")
class Dropout(Pointwise):
    """In training, zeroes each value with probability `dropout_rate` and divides the rest by 1 - rate."""

    dropout_rate: Rate = 0.0

    examples = (Example((3, 4), dropout_rate=0.3),)

    def forward(self, x: Tensor, *, training: bool, part: Part = WHOLE) -> Tensor:
        return part.dropout(x, self.dropout_rate, training)
