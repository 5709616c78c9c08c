"""The `Layer` base class and the registry of layer types."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self, TypeVar, dataclass_transform

from torch import Tensor

from nntorch.layers.part import Division, Part
from nntorch.layers.properties import INTERNAL, NonNegative, per_class
from nntorch.layers.weight import Initializer, Weight

Outputs = Tensor | tuple[Tensor, ...]
#: For `Layer.arity`: no upper limit.
MANY = 2**31


class Example:
    """Input shapes (without the batch) and properties with which a layer works.

    `indices` maps the position of an input that holds indices to their exclusive upper bound.
    """

    def __init__(self, *shapes: tuple[int, ...], indices: dict[int, int] | None = None, **properties: Any) -> None:
        self.shapes, self.indices, self.properties = shapes, indices or {}, properties


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A layer states its properties (as fields), its weights and its arithmetic.

    `forward` takes the inputs by position and the weights by keyword. It also gets `training` (a bool) and `batch`
    (the batch size) if it names them. It must not read tensor values or change Python state, and it raises
    ValueError for inputs that it cannot take. Autograd derives the backward, unless the layer defines

    - `calc_derivative(self, grad, *inputs, **weights)`, which returns a gradient for each input, or
    - `calc_gradient(self, grad, *inputs, **weights)`, which returns a dict of gradients by weight name.

    There `grad` is the output's gradient, or a tuple of them if there are several outputs.

    In a partitioned network, a `forward` with the keyword `part=WHOLE` is told which `Part` it computes. It then
    answers for its own random draws and for statistics over the batch.
    """

    #: Set in networks from INI files, where every tensor is batch:channel:height:width.
    four_axes: bool = field(default=False, metadata=INTERNAL, repr=False)

    type_name: ClassVar[str] = ""
    #: The fewest and the most inputs.
    arity: ClassVar[tuple[int, int]] = (1, 1)
    #: What the contract tests run and the reference shows.
    examples: ClassVar[tuple[Example, ...]] = (Example((3, 4)),)
    #: A cell's first `states` outputs are the last inputs of its next unrolled copy.
    states: ClassVar[int] = 0
    #: One sample's output depends on other samples, so `distribute` cannot fold rows into the batch.
    couples_samples: ClassVar[bool] = False
    #: In a 16-bit network, inputs are converted first. False where they may be indices, or are only moved.
    casts_inputs: ClassVar[bool] = True
    #: `forward` takes an integer weight as a `Quantized`, so that it never exists whole in floating point.
    takes_quantized: ClassVar[bool] = False
    #: Keys that nntrainer accepts in an INI file and then ignores.
    ignored_in_ini: ClassVar[tuple[str, ...]] = ()

    forward: ClassVar[Callable[..., Outputs]]

    def weights(self, *inputs: Tensor) -> dict[str, Weight]:
        """The weights by name, in the order of nntrainer's files. `inputs` have shapes but no values."""
        return {}

    def infer(self, *inputs: Tensor, **keywords: Any) -> Outputs:
        """Outputs of the right shapes and types, from tensors without values."""
        return self.forward(*inputs, **keywords)

    def along(self, axis: int, *inputs: Tensor) -> Literal["apart", "causal", "mixed"]:
        """What a position of `axis` in the output depends on: the same position, those up to it, or any."""
        return "mixed"

    def divides_batch(self, *inputs: Tensor) -> bool:
        """Whether ranks can each run it on some of the samples."""
        return not self.couples_samples or takes_part(type(self))

    def divisions(self, *inputs: Tensor) -> Iterator[Division]:
        """The ways in which ranks can each compute some of its features, the best first."""
        for axis in range(1, min((x.ndim for x in inputs), default=0)):
            if self.along(axis, *inputs) == "apart":
                yield Division(axis, tuple(axis if x.shape[axis] > 1 else None for x in inputs))

    def with_four_axes(self, *inputs: Tensor) -> Self:
        """The layer that does the same to these inputs once they are padded by `four_axis_shape`."""
        axis = getattr(self, "axis", None)
        if axis is None:
            return self
        padded = tuple(padded_axis(one, inputs[0]) for one in (axis if isinstance(axis, tuple) else (axis,)))
        return dataclasses.replace(self, axis=padded if isinstance(axis, tuple) else padded[0])  # type: ignore[call-arg]

    def four_axis_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The channel:height:width in which this layer wants an input of the natural `shape`."""
        return (1,) * (3 - len(shape)) + shape


@dataclass(frozen=True, kw_only=True)
class Pointwise(Layer):
    """A layer whose positions never mix."""

    def along(self, axis: int, *inputs: Tensor) -> Literal["apart", "causal", "mixed"]:
        return "apart"


@dataclass(frozen=True, kw_only=True)
class Weighted(Layer):
    """A layer with nntrainer's common keys for weights and biases."""

    weight_initializer: Initializer = "xavier_uniform"
    bias_initializer: Initializer = "zeros"
    disable_bias: bool = False
    weight_regularizer: Literal["none", "l2norm"] = "none"
    weight_regularizer_constant: NonNegative = 1.0
    weight_decay: NonNegative = 0.0
    bias_decay: NonNegative = 0.0
    #: Accepted for nntrainer's files. Use `summary()` to print.
    print: bool = False

    def weight(self, *shape: int, **layout: Any) -> Weight:
        l2 = self.weight_regularizer_constant if self.weight_regularizer == "l2norm" else 0.0
        return Weight(shape, self.weight_initializer, l2=l2, decay=self.weight_decay, **layout)

    def bias(self, size: int, name: str = "bias", **layout: Any) -> dict[str, Weight]:
        """The bias by name, or nothing with `disable_bias`."""
        if self.disable_bias:
            return {}
        return {name: Weight((size,), self.bias_initializer, decay=self.bias_decay, **layout)}


LAYERS: dict[str, type[Layer]] = {}
L = TypeVar("L", bound=Layer)


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(field,))
def register_layer(name: str, *aliases: str) -> Callable[[type[L]], type[L]]:
    """Make a `Layer` subclass a frozen dataclass, and usable by `name` in a `LayerNode` or an INI file."""

    def add(cls: type[L]) -> type[L]:
        if "__dataclass_fields__" not in vars(cls):
            cls = dataclass(frozen=True, kw_only=True)(cls)
        for key in (name.lower(), *aliases):
            # Running the same definition again, as a notebook does, replaces it.
            taken = LAYERS.get(key, cls)
            if (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
                raise ValueError(f"The layer type {key!r} is already {taken.__qualname__}; choose another name.")
            LAYERS[key] = cls
        cls.type_name = name.lower()
        return cls

    return add


@per_class
def context_keys(cls: type[Layer]) -> tuple[str, ...]:
    """Which of `training` and `batch` the layer's forward asks for."""
    return tuple(key for key in ("training", "batch") if key in inspect.signature(cls.forward).parameters)


@per_class
def takes_part(cls: type[Layer]) -> bool:
    found = inspect.signature(cls.forward).parameters.get("part")
    return found is not None and isinstance(found.default, Part)


def as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


def describe(*tensors: Tensor) -> str:
    """Shapes for a message, such as "(batch, 3, 4) and (batch, 5)"."""
    return " and ".join(f"({', '.join(['batch', *map(str, tensor.shape[1:])])})" for tensor in tensors) or "nothing"


def sample_axis(axis: int, x: Tensor) -> int:
    """`axis` counted from the front, checked to be one of a sample's."""
    if not -x.ndim < axis < x.ndim or axis == 0:
        raise ValueError(f"axis is {axis}, but must be from 1 to {x.ndim - 1} (axis 0 is the batch)")
    return axis % x.ndim


def padded_axis(axis: int, x: Tensor) -> int:
    """What `axis` of `x` becomes when axes of length 1 are inserted after the batch to make four."""
    return axis % x.ndim + 4 - x.ndim if axis % x.ndim else 0


def require_rank(x: Tensor, *axes: str) -> None:
    if x.ndim != len(axes) + 1:
        raise ValueError(f"it needs the shape (batch, {', '.join(axes)})")
