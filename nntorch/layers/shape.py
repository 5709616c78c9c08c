"""Layers that move values without computing any."""

import dataclasses
import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from nntorch.layers.base import MANY, Example, Layer, Pointwise, padded_axis, register_layer, sample_axis
from nntorch.layers.properties import DTYPES, MAX_NODES, Count, DType, Index, shape


@dataclass(frozen=True, kw_only=True)
class _OnAxis(Layer):
    axis: int

    casts_inputs = False

    def along(self, axis: int, *inputs: Tensor) -> Literal["apart", "mixed"]:
        return "mixed" if axis == self.axis % inputs[0].ndim else "apart"


@register_layer("flatten")
class Flatten(Layer):
    """Merges the axes from `start_dimension` to `end_dimension`, by default all but the batch.

    In an INI file the merged size lands on the end axis, and the others keep a length of 1.
    """

    start_dimension: int = 1
    end_dimension: int = -1

    casts_inputs = False
    examples = (Example((2, 3, 4)), Example((2, 3, 4), end_dimension=2))

    def forward(self, x: Tensor) -> Tensor:
        start, end = sample_axis(self.start_dimension, x), sample_axis(self.end_dimension, x)
        y = x.flatten(start, end)
        return y.unflatten(start, (*[1] * (end - start), -1)) if self.four_axes else y

    def with_four_axes(self, *inputs: Tensor) -> Self:
        start, end = (padded_axis(axis, inputs[0]) for axis in (self.start_dimension, self.end_dimension))
        return dataclasses.replace(self, start_dimension=start, end_dimension=end)


@register_layer("reshape")
class Reshape(Layer):
    """Gives each sample the shape `target_shape`, in which one size may be -1."""

    target_shape: Annotated[tuple[int, ...], partial(shape, low=-1)]

    casts_inputs = False
    examples = (Example((2, 6), target_shape=(3, 4)), Example((2, 6), target_shape=-1))

    def forward(self, x: Tensor) -> Tensor:
        have, want = math.prod(x.shape[1:]), math.prod(self.target_shape)
        if want != have and (want >= 0 or have % want):
            raise ValueError(f"{have} values do not fill the target_shape {self.target_shape}")
        return x.reshape(x.shape[0], *(have // -want if size == -1 else size for size in self.target_shape))

    def with_four_axes(self, *inputs: Tensor) -> Self:
        return dataclasses.replace(self, target_shape=self.four_axis_shape(tuple(self.forward(inputs[0]).shape[1:])))


@register_layer("permute")
class Permute(Layer):
    """Puts a sample's axes, numbered from 1, in the order `direction`."""

    direction: tuple[Count, ...]

    casts_inputs = False
    examples = (Example((2, 3, 4), direction=(3, 1, 2)), Example((3, 4), direction=(2, 1)))

    def forward(self, x: Tensor) -> Tensor:
        if sorted(self.direction) != list(range(1, x.ndim)):
            raise ValueError(f"direction is {self.direction}, but must be an order of the axes 1 to {x.ndim - 1}")
        return x.permute(0, *self.direction)

    def with_four_axes(self, *inputs: Tensor) -> Self:
        moved = (padded_axis(axis, inputs[0]) for axis in self.direction)
        return dataclasses.replace(self, direction=(*range(1, 5 - inputs[0].ndim), *moved))


@register_layer("concat")
class Concat(Layer):
    """Joins its inputs along `axis`. Only an INI file may leave that out: then it is 3, or 1 with one channel."""

    axis: int | None = None

    arity = (1, MANY)
    casts_inputs = False
    examples = (Example((2, 3), (2, 4), axis=2),)

    def _axis(self, x: Tensor) -> int:
        if self.axis is not None:
            return sample_axis(self.axis, x)
        if not self.four_axes:
            raise ValueError("axis must be given")
        return 3 if x.shape[1] > 1 else 1

    def forward(self, *inputs: Tensor) -> Tensor:
        axis = self._axis(inputs[0])
        others = [(x.ndim, *x.shape[1:axis], *x.shape[axis + 1 :]) for x in inputs]
        if any(sizes != others[0] for sizes in others):
            raise ValueError(f"they must agree on every axis but {axis}")
        return torch.cat(inputs, axis)

    def along(self, axis: int, *inputs: Tensor) -> Literal["apart", "mixed"]:
        return "mixed" if axis == self._axis(inputs[0]) else "apart"


@register_layer("split")
class Split(_OnAxis):
    """Cuts `axis` into `split_number` equal parts, one for each output. By default each part has a length of 1."""

    split_number: Count | None = None

    examples = (Example((2, 6), axis=2, split_number=3), Example((2, 3), axis=1))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        axis = sample_axis(self.axis, x)
        parts = self.split_number or x.shape[axis]
        if x.shape[axis] % parts or parts > MAX_NODES:
            raise ValueError(f"split_number is {parts}, but must divide {x.shape[axis]} and be at most {MAX_NODES:,}")
        return x.split(x.shape[axis] // parts, axis)


@register_layer("slice")
class Slice(_OnAxis):
    """Keeps the positions from `start_index` up to, but without, `end_index`. Both count from 1."""

    start_index: Count
    end_index: Count

    examples = (Example((2, 6), axis=2, start_index=2, end_index=5),)

    def forward(self, x: Tensor) -> Tensor:
        axis = sample_axis(self.axis, x)
        if not self.start_index < self.end_index <= x.shape[axis] + 1:
            raise ValueError(f"it needs start_index < end_index <= {x.shape[axis] + 1}, counted from 1")
        return x.narrow(axis, self.start_index - 1, self.end_index - self.start_index)


@register_layer("gather")
class Gather(_OnAxis):
    """Picks from the first input along `axis`, at the indices in the second, as `torch.gather` does."""

    arity = (2, 2)
    examples = (Example((2, 5), (2, 3), indices={1: 5}, axis=2),)

    def forward(self, x: Tensor, indices: Tensor) -> Tensor:
        return x.gather(sample_axis(self.axis, x), indices.long())


@register_layer("select_step")
class SelectStep(Layer):
    """Takes position `timestep + offset` of `axis` and drops that axis. Unrolling gives copy t the `timestep` t.

    In an INI file the axis stays, with a length of 1.
    """

    axis: int = 1
    timestep: Index = 0
    offset: int = 0

    casts_inputs = False
    examples = (Example((4, 3), timestep=1, offset=1),)

    def forward(self, x: Tensor) -> Tensor:
        axis, position = sample_axis(self.axis, x), self.timestep + self.offset
        if not 0 <= position < x.shape[axis]:
            raise ValueError(f"axis {axis} has no position {position}")
        return x.narrow(axis, position, 1) if self.four_axes else x.select(axis, position)


@register_layer("one_hot")
class OneHot(Pointwise):
    """Turns each index into `num_class` values, on a new last axis. In an INI file 1:1:T becomes 1:T:num_class."""

    num_class: Count

    casts_inputs = False
    examples = (Example((3,), indices={0: 5}, num_class=5),)

    def forward(self, x: Tensor) -> Tensor:
        dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
        return F.one_hot((x.flatten(1, 2) if self.four_axes else x).long(), self.num_class).to(dtype)


@register_layer("identity")
class Identity(Pointwise):
    """Passes each input to the output with the same number."""

    arity = (1, MANY)
    casts_inputs = False
    examples = (Example((3,), (2, 2)),)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return inputs


@register_layer("multiout", "output")
class Multiout(Pointwise):
    """Offers its input under any output number. It is never needed: any output may have several consumers."""

    casts_inputs = False

    def forward(self, x: Tensor) -> Tensor:
        return x


@register_layer("cast")
class Cast(Pointwise):
    """Converts to `tensor_dtype`."""

    tensor_dtype: DType

    casts_inputs = False
    examples = (Example((3, 4), tensor_dtype="FP32"),)

    def forward(self, x: Tensor) -> Tensor:
        return x.to(DTYPES[self.tensor_dtype])
