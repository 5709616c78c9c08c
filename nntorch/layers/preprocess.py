"""The input layer and data augmentation."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from nntorch.layers.base import Example, Layer, register_layer, require_rank
from nntorch.layers.part import WHOLE, Part
from nntorch.layers.properties import NonNegative, Rate
from nntorch.layers.spatial import IMAGE


def _sample_norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=tuple(range(1, x.ndim)), keepdim=True)


def _divide_unless_zero(x: Tensor, divisor: Tensor) -> Tensor:
    return x / torch.where(divisor > 0, divisor, 1.0)


@register_layer("input")
class Input(Layer):
    """A model input.

    `normalization` maps the whole batch's range to [0, 1]. `standardization` then subtracts each sample's mean and
    divides by its L2 norm over its length.
    """

    normalization: bool = False
    standardization: bool = False

    casts_inputs = False
    couples_samples = True
    examples = (Example((3, 4)), Example((3, 4), normalization=True, standardization=True))

    def forward(self, x: Tensor) -> Tensor:
        if self.normalization:
            x = x - x.amin()
            x = _divide_unless_zero(x, x.amax())
        if self.standardization:
            x = x - x.mean(tuple(range(1, x.ndim)), keepdim=True)
            x = _divide_unless_zero(x, _sample_norm(x) / math.prod(x.shape[1:]))
        return x

    def along(self, axis: int, *inputs: Tensor) -> Literal["apart", "mixed"]:
        return "mixed" if self.normalization or self.standardization else "apart"

    def divides_batch(self, *inputs: Tensor) -> bool:
        return not self.normalization


@register_layer("preprocess_flip")
class Flip(Layer):
    """In training, mirrors each image with probability 0.5 in each of the directions."""

    flip_direction: Literal["horizontal", "vertical", "horizontal_and_vertical"] = "horizontal_and_vertical"

    examples = (Example((2, 3, 4)),)

    def forward(self, x: Tensor, *, training: bool, part: Part = WHOLE) -> Tensor:
        require_rank(x, *IMAGE)
        for direction, axis in (("horizontal", 3), ("vertical", 2)):
            if training and direction in self.flip_direction:
                chance = part.draw(torch.empty(x.shape[0], 1, 1, 1, device=x.device), Tensor.uniform_)
                x = torch.where(chance < 0.5, x.flip(axis), x)
        return x


@register_layer("preprocess_translate")
class Translate(Layer):
    """In training, shifts each image by up to `random_translate` of its height and width, reflecting at the edges."""

    random_translate: Rate = 0.0

    casts_inputs = False
    examples = (Example((2, 4, 4), random_translate=0.3),)

    def forward(self, x: Tensor, *, training: bool, part: Part = WHOLE) -> Tensor:
        require_rank(x, *IMAGE)
        if not training or not self.random_translate:
            return x
        # The grid spans 2 units, from -1 to 1.
        reach = 2 * self.random_translate
        shift = part.draw(x.new_empty(x.shape[0], 2, 1), lambda blank: blank.uniform_(-reach, reach))
        unit = torch.eye(2, dtype=x.dtype, device=x.device).expand(x.shape[0], 2, 2)
        grid = F.affine_grid(torch.cat([unit, shift], 2), list(x.shape), align_corners=False)
        return F.grid_sample(x, grid, padding_mode="reflection", align_corners=False)


@register_layer("preprocess_l2norm")
class L2Norm(Layer):
    """x / (norm(x) + epsilon) for each sample."""

    epsilon: NonNegative = 0.001

    def forward(self, x: Tensor) -> Tensor:
        return x / (_sample_norm(x) + self.epsilon)
