"""Frozen weights stored as integers, with one scale for each row."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

#: A matrix product converts this many of the weight's elements at a time.
TILE_ELEMENTS = 2**19


@dataclass(frozen=True)
class Quantized:
    """The weight `integers * scale`, to be used in the floating type `dtype`."""

    integers: Tensor
    #: Shaped (rows, 1, ...).
    scale: Tensor
    dtype: torch.dtype

    @classmethod
    def of(cls, weight: Tensor, storage: torch.dtype) -> "Quantized":
        largest = weight.abs().amax(dim=tuple(range(1, weight.ndim)), keepdim=True)
        scale = torch.where(largest > 0, largest / torch.iinfo(storage).max, 1.0)
        return cls((weight / scale).round_().to(storage), scale, weight.dtype)

    def dense(self) -> Tensor:
        return (self.integers.to(self.scale.dtype) * self.scale).to(self.dtype)

    def rows(self, indices: Tensor) -> Tensor:
        return Quantized(F.embedding(indices, self.integers), F.embedding(indices, self.scale), self.dtype).dense()

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = _Linear.apply(x, self)
        return y if bias is None else y + bias

    def tiles(self) -> Iterator[Tensor]:
        rows = max(1, TILE_ELEMENTS // self.integers.shape[1])
        for integers, scale in zip(self.integers.split(rows), self.scale.split(rows), strict=True):
            yield Quantized(integers, scale, self.dtype).dense()


class _Linear(torch.autograd.Function):
    """x @ weight.T. Autograd would keep every converted tile until the backward pass; this converts them again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Quantized) -> Tensor:
        ctx.weight = weight
        return torch.cat([F.linear(x, tile) for tile in weight.tiles()], dim=-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        total, start = None, 0
        for tile in ctx.weight.tiles():
            part = grad.narrow(-1, start, len(tile)) @ tile
            total, start = part if total is None else total + part, start + len(tile)
        return total, None
