"""What a layer needs to know to run on one rank's part of the batch or of its features."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Division:
    """A way to divide a layer among ranks: the axis at which each of its tensors is cut. None is not cut."""

    #: Of every output.
    axis: int | None
    inputs: tuple[int | None, ...]
    #: Every rank holds the whole of a weight that is not named here.
    weights: Mapping[str, int] = field(default_factory=dict)


def _same(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class Part:
    """What rank `rank` of `count` has of the `total` positions of `axis`. The first ranks get one more if need be.

    The axis may hold several `blocks`, such as a cell's gates, and each is cut in the same way.
    """

    axis: int = 0
    total: int = 1
    rank: int = 0
    count: int = 1
    blocks: int = 1
    #: The sum of a tensor over all ranks, with a derivative.
    sum: Callable[[Tensor], Tensor] = field(default=_same, compare=False, repr=False)

    @property
    def start(self) -> int:
        return self.rank * (self.total // self.count) + min(self.rank, self.total % self.count)

    @property
    def size(self) -> int:
        return self.total // self.count + (self.rank < self.total % self.count)

    @property
    def of_batch(self) -> bool:
        return self.count > 1 and self.axis == 0

    def window(self, whole: Tensor) -> Tensor:
        """A view of this part, with the axis as three: blocks, positions, and the rows that `distribute` folds in."""
        axis = self.axis % whole.ndim
        return whole.unflatten(axis, (self.blocks, self.total, -1)).narrow(axis + 1, self.start, self.size)

    def of(self, whole: Tensor) -> Tensor:
        if self.count == 1:
            return whole
        if whole.shape[self.axis] == self.total:
            return whole.narrow(self.axis, self.start, self.size)
        return self.window(whole).flatten(self.axis % whole.ndim, self.axis % whole.ndim + 2)

    def features_of(self, x: Tensor) -> Tensor:
        """This rank's features of an input that it was given with all of them."""
        return self.of(x) if self.axis else x

    def shape_of(self, whole: Sequence[int]) -> tuple[int, ...]:
        return self._scaled(whole, self.size, self.total)

    def whole_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self._scaled(shape, self.total, self.size)

    def _scaled(self, shape: Sequence[int], new: int, old: int) -> tuple[int, ...]:
        return tuple(n // old * new if axis == self.axis % len(shape) else n for axis, n in enumerate(shape))

    def draw(self, like: Tensor, fill: Callable[[Tensor], Tensor]) -> Tensor:
        """`fill(torch.empty_like(like))`, with the numbers that one process would draw for these positions."""
        if self.count == 1:
            return fill(torch.empty_like(like))
        # Numbers are drawn in the order of memory.
        order = sorted(range(like.ndim), key=like.stride().__getitem__, reverse=True)
        whole = torch.empty_permuted(self.whole_shape(like.shape), order, dtype=like.dtype, device=like.device)
        return self.of(fill(whole)).clone()

    def dropout(self, x: Tensor, rate: float, training: bool) -> Tensor:
        if self.count == 1 or not training or rate in (0, 1):
            return F.dropout(x, rate, training)
        if not x.is_cpu:  # The fused kernel draws in a way of its own.
            return x * self.draw(x, lambda whole: F.dropout(whole.fill_(1), rate))
        return x * self.draw(torch.empty_like(x, dtype=torch.bool), lambda mask: mask.bernoulli_(1 - rate)) / (1 - rate)


WHOLE = Part()
