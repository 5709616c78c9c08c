"""Elementwise operators, matrix products and reductions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, Literal

import torch
from torch import Tensor

from nntorch.layers.base import MANY, Example, Layer, Pointwise, register_layer, sample_axis


def _combine(kernel: Callable[..., Tensor], first: Tensor, *others: Tensor) -> Tensor:
    for other in others:
        # With unequal ranks, broadcasting would pair the batch with another axis.
        if other.ndim != first.ndim or any(b != 1 and b != a for a, b in zip(first.shape, other.shape, strict=True)):
            raise ValueError("each later input must have the first one's shape, or a length of 1 where it differs")
    return reduce(kernel, others, first)


@register_layer("addition")
class Addition(Pointwise):
    """The sum of any number of inputs, in the first one's shape."""

    arity = (1, MANY)
    examples = (Example((2, 3), (2, 3), (1, 3)),)

    def forward(self, *inputs: Tensor) -> Tensor:
        return _combine(torch.add, *inputs)


@dataclass(frozen=True, kw_only=True)
class _Operator(Pointwise):
    #: Accepted for nntrainer's files. The planner decides what runs in place.
    inplace: bool = False

    kernel: ClassVar[str]

    def forward(self, *inputs: Tensor) -> Tensor:
        return getattr(torch, self.kernel)(*inputs)


@dataclass(frozen=True, kw_only=True)
class _Binary(_Operator):
    inplace_direction: Literal["left", "right", "none"] = "left"

    arity = (2, 2)
    examples = (Example((2, 3), (2, 3)), Example((2, 3), (1, 3)))

    def forward(self, *inputs: Tensor) -> Tensor:
        return _combine(getattr(torch, self.kernel), *inputs)


@register_layer("add")
class Add(_Binary):
    """a + b, in the shape of a."""

    kernel = "add"


@register_layer("subtract")
class Subtract(_Binary):
    """a - b, in the shape of a."""

    kernel = "sub"


@register_layer("multiply")
class Multiply(_Binary):
    """a * b, in the shape of a."""

    kernel = "mul"


@register_layer("divide")
class Divide(_Binary):
    """a / b, in the shape of a."""

    kernel = "div"


@register_layer("pow")
class Pow(_Operator):
    """x ** exponent."""

    exponent: float = 1.0

    examples = (Example((3, 4), exponent=3),)

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].pow(self.exponent)


@register_layer("sqrt")
class Sqrt(_Operator):
    """The square root of each value."""

    kernel = "sqrt"


@register_layer("sin")
class Sin(_Operator):
    """The sine of each value."""

    kernel = "sin"


@register_layer("cos")
class Cos(_Operator):
    """The cosine of each value."""

    kernel = "cos"


@register_layer("tan")
class Tan(_Operator):
    """The tangent of each value."""

    kernel = "tan"


@register_layer("negative")
class Negative(_Operator):
    """-x."""

    kernel = "neg"


@register_layer("matmul")
class Matmul(Layer):
    """The matrix product over the last two axes, for each sample."""

    arity = (2, 2)
    examples = (Example((2, 3), (3, 4)),)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        if a.ndim < 3 or a.ndim != b.ndim or a.shape[-1] != b.shape[-2]:
            raise ValueError("it needs the shapes (batch, ..., n, k) and (batch, ..., k, m)")
        return a @ b


@dataclass(frozen=True, kw_only=True)
class _Reduction(Layer):
    axis: int

    kernel: ClassVar[str]
    examples = (Example((3, 4), axis=1),)

    def forward(self, x: Tensor) -> Tensor:
        return getattr(torch, self.kernel)(x, self.axis and sample_axis(self.axis, x), keepdim=True)

    def along(self, axis: int, *inputs: Tensor) -> Literal["apart", "mixed"]:
        return "mixed" if axis == self.axis % inputs[0].ndim else "apart"


@register_layer("reduce_mean")
class ReduceMean(_Reduction):
    """The mean over `axis`, which stays with a length of 1."""

    kernel = "mean"


@register_layer("reduce_sum")
class ReduceSum(_Reduction):
    """The sum over `axis`, which stays with a length of 1."""

    kernel = "sum"
