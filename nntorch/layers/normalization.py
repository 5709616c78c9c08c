"""Batch and layer normalization."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from nntorch.layers.base import Example, Layer, padded_axis, register_layer, sample_axis
from nntorch.layers.part import WHOLE, Division, Part
from nntorch.layers.properties import NonNegative, Positive, Rate
from nntorch.layers.weight import Initializer, Weight


@dataclass(frozen=True, kw_only=True)
class _Normalization(Layer):
    epsilon: Positive = 0.001
    gamma_initializer: Initializer = "ones"
    beta_initializer: Initializer = "zeros"
    weight_decay: NonNegative = 0.0
    bias_decay: NonNegative = 0.0

    def affine(self, *shape: int, full_precision: bool = False) -> dict[str, Weight]:
        return {
            "gamma": Weight(shape, self.gamma_initializer, decay=self.weight_decay, full_precision=full_precision),
            "beta": Weight(shape, self.beta_initializer, decay=self.bias_decay, full_precision=full_precision),
        }


@register_layer("batch_normalization")
class BatchNormalization(_Normalization):
    """y = (x - mean) / sqrt(variance + epsilon) * gamma + beta, for each position of `axis`.

    Training uses the batch's statistics, even when the node is not trainable, and sets
    moving = momentum * moving + (1 - momentum) * batch, with the biased variance. The default axis is 1; in an INI
    file it is 3 when there is one channel.
    """

    momentum: Rate = 0.99
    axis: int | None = None
    moving_mean_initializer: Initializer = "zeros"
    moving_variance_initializer: Initializer = "ones"

    couples_samples = True
    examples = (Example((3, 4, 4)), Example((5,), momentum=0.9), Example((3, 4), axis=2))

    def _axis(self, x: Tensor) -> int:
        if self.axis is None and self.four_axes and x.shape[1] == 1:
            return 3
        return sample_axis(1 if self.axis is None else self.axis, x)

    def weights(self, *inputs: Tensor) -> dict[str, Weight]:
        size = inputs[0].shape[self._axis(inputs[0])]
        return {
            "moving_mean": Weight((size,), self.moving_mean_initializer, "state"),
            "moving_variance": Weight((size,), self.moving_variance_initializer, "state"),
            **self.affine(size, full_precision=True),
        }

    def forward(
        self,
        x: Tensor,
        *,
        moving_mean: Tensor,
        moving_variance: Tensor,
        gamma: Tensor,
        beta: Tensor,
        training: bool,
        part: Part = WHOLE,
    ) -> Tensor:
        # A part with one channel must not change the default axis.
        axis = part.axis % x.ndim or self._axis(x)
        last = 1 < axis == x.ndim - 1
        moved = x.flatten(0, -2) if last else x if axis == 1 else x.movedim(axis, 1)
        if training:
            y, mean, variance = (
                self._over_ranks(moved, gamma, beta, part) if part.of_batch else self._over_batch(moved, gamma, beta)
            )
            moving_mean.lerp_(mean.detach().to(moving_mean.dtype), 1 - self.momentum)
            moving_variance.lerp_(variance.to(moving_variance.dtype), 1 - self.momentum)
        else:
            y = F.batch_norm(moved, moving_mean, moving_variance, gamma, beta, eps=self.epsilon)
        return y.view(x.shape) if last else y if axis == 1 else y.movedim(1, axis)

    def _over_batch(self, x: Tensor, gamma: Tensor, beta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # torch's own update would use the unbiased variance.
        y, mean, inverse_deviation = torch.native_batch_norm(x, gamma, beta, None, None, True, 0.0, self.epsilon)
        return y, mean, (inverse_deviation.detach().pow(-2) - self.epsilon).clamp_min(0)

    def _over_ranks(self, x: Tensor, gamma: Tensor, beta: Tensor, part: Part) -> tuple[Tensor, Tensor, Tensor]:
        axes, channels = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
        count = x.numel() // len(gamma) // part.size * part.total
        wide = x.to(torch.promote_types(x.dtype, gamma.dtype))
        mean = part.sum(wide.sum(axes)) / count
        centred = wide - mean.view(channels)
        variance = part.sum(centred.square().sum(axes)) / count
        y = centred * (gamma * (variance + self.epsilon).rsqrt()).view(channels) + beta.view(channels)
        return y.to(x.dtype), mean, variance.detach()

    def divisions(self, *inputs: Tensor) -> Iterator[Division]:
        axis = self._axis(inputs[0])
        yield Division(axis, (axis,), dict.fromkeys(self.weights(*inputs), 0))

    def along(self, axis: int, *inputs: Tensor) -> Literal["apart", "mixed"]:
        return "mixed" if axis == self._axis(inputs[0]) else "apart"

    def with_four_axes(self, *inputs: Tensor) -> Self:
        return dataclasses.replace(self, axis=padded_axis(self._axis(inputs[0]), inputs[0]))


@register_layer("layer_normalization")
class LayerNormalization(_Normalization):
    """Normalizes each sample over `axis` (one or several), then applies gamma and beta, shaped like those axes."""

    axis: tuple[int, ...]

    examples = (Example((3, 4), axis=2), Example((2, 3, 4), axis=(1, 3)))

    def _axes(self, x: Tensor) -> list[int]:
        return sorted({sample_axis(axis, x) for axis in self.axis})

    def weights(self, *inputs: Tensor) -> dict[str, Weight]:
        return self.affine(*(inputs[0].shape[axis] for axis in self._axes(inputs[0])))

    def forward(self, x: Tensor, *, gamma: Tensor, beta: Tensor) -> Tensor:
        axes = self._axes(x)
        trailing = list(range(x.ndim - len(axes), x.ndim))
        if axes == trailing:
            return F.layer_norm(x, gamma.shape, gamma, beta, self.epsilon)
        return F.layer_norm(x.movedim(axes, trailing), gamma.shape, gamma, beta, self.epsilon).movedim(trailing, axes)

    def along(self, axis: int, *inputs: Tensor) -> Literal["apart", "mixed"]:
        return "mixed" if axis in self._axes(inputs[0]) else "apart"
