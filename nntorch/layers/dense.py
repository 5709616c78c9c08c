"""Dense layers, embeddings and bare weights."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Literal, Self

import torch.nn.functional as F
from torch import Tensor

from nntorch.layers.base import Example, Weighted, register_layer
from nntorch.layers.part import Division
from nntorch.layers.properties import Count, DType, Positive, Shape
from nntorch.layers.quantized import Quantized
from nntorch.layers.weight import Weight


@register_layer("fully_connected")
class FullyConnected(Weighted):
    """y = x @ weight.T + bias, on the last axis.

    With `lora_rank`, weight and bias are frozen and x @ lora_a.T @ lora_b.T * lora_alpha / lora_rank is added (the
    scale is 1 without `lora_alpha`).
    """

    unit: Count
    lora_rank: Count | None = None
    lora_alpha: Positive | None = None

    takes_quantized = True
    examples = (
        Example((5,), unit=3),
        Example((2, 5), unit=3, disable_bias=True, weight_regularizer="l2norm", weight_regularizer_constant=0.1),
        Example((5,), unit=3, lora_rank=2, lora_alpha=4),
    )

    def weights(self, *inputs: Tensor) -> dict[str, Weight]:
        width, kind = inputs[0].shape[-1], "frozen" if self.lora_rank else "trained"
        weights = {"weight": self.weight(self.unit, width, transposed=True, kind=kind)}
        weights |= self.bias(self.unit, kind=kind)
        if self.lora_rank:
            down = self.weight(self.lora_rank, width, transposed=True)
            weights["lora_a"] = dataclasses.replace(down, initializer="zeros")
            # Both factors at zero would never get a gradient, so this one ignores `weight_initializer`.
            up = self.weight(self.unit, self.lora_rank, transposed=True)
            weights["lora_b"] = dataclasses.replace(up, initializer="lecun_normal")
        return weights

    def forward(self, x: Tensor, *, weight: Tensor | Quantized, bias: Tensor | None = None, **lora: Tensor) -> Tensor:
        if x.ndim < 2:
            raise ValueError("it needs an axis of features after the batch")
        y = weight.linear(x, bias) if isinstance(weight, Quantized) else F.linear(x, weight, bias)
        if not self.lora_rank:
            return y
        scale = (self.lora_alpha or self.lora_rank) / self.lora_rank
        return y.add(F.linear(F.linear(x, lora["lora_a"]), lora["lora_b"]), alpha=scale)

    def along(self, axis: int, *inputs: Tensor) -> Literal["apart", "mixed"]:
        return "apart" if axis < inputs[0].ndim - 1 else "mixed"

    def divisions(self, *inputs: Tensor) -> Iterator[Division]:
        yield Division(-1, (None,), {"weight": 0, "bias": 0, "lora_b": 0})


@register_layer("embedding")
class Embedding(Weighted):
    """Looks up rows of a table [in_dim, out_dim]. Indices may be integers or floats.

    (batch, ...) becomes (batch, ..., out_dim); in an INI file 1:1:T becomes 1:T:out_dim.
    """

    in_dim: Count
    out_dim: Count

    casts_inputs = False
    takes_quantized = True
    examples = (Example((5,), indices={0: 7}, in_dim=7, out_dim=4),)

    def weights(self, *inputs: Tensor) -> dict[str, Weight]:
        return {"weight": self.weight(self.in_dim, self.out_dim)}

    def forward(self, x: Tensor, *, weight: Tensor | Quantized) -> Tensor:
        if self.four_axes:
            if x.shape[1:3] != (1, 1):
                raise ValueError("it needs indices of the shape 1:1:length")
            x = x.squeeze(1)
        return weight.rows(x.long()) if isinstance(weight, Quantized) else F.embedding(x.long(), weight)

    def along(self, axis: int, *inputs: Tensor) -> Literal["apart"]:
        return "apart"

    def divisions(self, *inputs: Tensor) -> Iterator[Division]:
        yield Division(-1, (None,), {"weight": 1})

    def four_axis_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (1, 1, math.prod(shape))


@register_layer("weight")
class BareWeight(Weighted):
    """Outputs its one weight, of shape `dim`, for every sample.

    It reads nothing. With `input_shape`, as nntrainer requires, it is also a model input whose values are ignored.
    `tensor_dtype` means the same as the node's `weight_dtype`.
    """

    dim: Shape
    weight_name: str = "weight"
    tensor_dtype: DType | None = None

    arity = (0, 1)
    examples = (Example(dim=(2, 3)),)

    def weights(self, *inputs: Tensor) -> dict[str, Weight]:
        return {self.weight_name: self.weight(*self.dim)}

    def forward(self, *ignored: Tensor, batch: int, **weights: Tensor) -> Tensor:
        return weights[self.weight_name].expand(batch, *self.dim)

    def with_four_axes(self, *inputs: Tensor) -> Self:
        return dataclasses.replace(self, dim=self.four_axis_shape(self.dim))
