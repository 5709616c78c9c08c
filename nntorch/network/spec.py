"""What is declared about a node and about a network, before any shape or weight exists."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Annotated, Any, Literal, NamedTuple

from torch import nn

from nntorch.layers import LAYERS, Layer, Loss
from nntorch.layers import properties as props
from nntorch.layers.activation import ActivationName
from nntorch.layers.external import FOREIGN_BACKBONES, FOREIGN_REMEDY, Wrapped
from nntorch.layers.properties import INTERNAL, MAX_NODES, Count, DType, Index, Positive, PropertyError


class Connection(NamedTuple):
    """Output number `slot` of the node `node`."""

    node: str
    slot: int = 0
    #: A cell's state, which is read before the node's `activation` and `flatten`.
    raw: bool = False

    def __str__(self) -> str:
        return f"{self.node}({self.slot})" if self.slot else self.node


def _name(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[^\s,():]+", value):
        raise ValueError("a name without spaces, commas, colons or parentheses")
    return value


def connection(value: Any) -> Connection:
    if isinstance(value, Connection):
        return value
    if not isinstance(value, str) or not (match := re.fullmatch(r"([^\s,():]+)(?:\((\d{1,9})\))?", value)):
        raise ValueError("names of nodes, each with an optional output number, such as parts(1)")
    return Connection(match[1], int(match[2] or 0))


def _shapes(value: Any) -> tuple[tuple[int, ...], ...]:
    listed = props.items(value)
    if not listed or any(isinstance(item, Integral) for item in listed):
        return (props.shape(value),)
    if len(listed) > 1 and any(isinstance(item, str) and ":" not in item for item in listed):
        raise ValueError("a shape with colons, such as 3:32:32 (commas separate the shapes of several inputs)")
    return tuple(map(props.shape, listed))


def _phase(value: Any) -> str:
    return props.convert(Literal["train", "val", "test", "deploy"], str(value).lower().replace("validation", "val"))


def _ties(value: Any) -> tuple[str, ...]:
    ties = [f"{own}={other}" for own, other in value.items()] if isinstance(value, Mapping) else props.items(value)
    if not all(re.fullmatch(r"[^=:]+=[^:]+:[^:]+", str(tie)) for tie in ties):
        raise ValueError("a mapping such as {'weight': 'embed:weight'}")
    return tuple(ties)


def _link(value: Any) -> str:
    spelled = re.sub(r"^(?:k(?:Unroll)?)?(One|First)To", r"\1_to_", str(value))  # SINGA's kUnrollOneToAll
    return props.convert(Literal["one_to_one", "one_to_all", "first_to_last"], spelled)


def _loss(value: Any) -> str:
    """The word cross, or a loss layer that needs no properties."""
    losses = [name for name, cls in LAYERS.items() if issubclass(cls, Loss)]
    plain = [name for name in losses if props.defaults(LAYERS[name]).keys() == props.hints(LAYERS[name]).keys()]
    return props.convert(Literal[("cross", *plain)], value)


def _tensor_types(value: Any) -> str:
    weights, dash, activations = str(value).lower().partition("-")
    if not dash or activations not in ("fp32", "fp16", "bf16"):
        raise ValueError("the weights' type, a dash, and FP32, FP16 or BF16 for the activations, such as FP16-FP16")
    return f"{props.dtype_name(weights)}-{activations}"


Name = Annotated[str, _name]
Connections = tuple[Annotated[Connection, connection], ...]
Phase = Annotated[str, _phase]
Length = Annotated[int, partial(props.whole, low=1, high=MAX_NODES)]
#: 0 divides the batch among ranks, 1 the features, and -1 nothing.
PartitionDim = Annotated[int, partial(props.whole, low=-1, high=1)]


@dataclass(frozen=True, kw_only=True)
class NodeSpec:
    """A layer and the properties that every node has."""

    layer: Layer = field(default=Layer(), metadata=INTERNAL)
    #: For a node that a realizer added, the node that it was added for.
    origin: str = field(default="", metadata=INTERNAL)
    #: "file:line" of the declaration.
    line: str = field(default="", metadata=INTERNAL, compare=False)

    name: Name | None = None
    input_layers: Connections = ()
    input_shape: Annotated[tuple[tuple[int, ...], ...], _shapes] | None = None
    trainable: bool = True
    activation: ActivationName = "none"
    flatten: bool = False
    distribute: bool = False
    shared_from: Name | None = None
    shared_weights: Annotated[tuple[str, ...], _ties] = ()
    clip_grad_by_norm: Positive | None = None
    weight_dtype: DType | None = None
    packed: bool = True
    loss_scale: Positive | None = None
    engine: Literal["cpu", "gpu", "qnn"] | None = None
    include: tuple[Phase, ...] = ()
    exclude: tuple[Phase, ...] = ()
    unroll_len: Length | None = None
    unroll_conn_type: tuple[Annotated[str, _link], ...] = ()
    shift: tuple[Index, ...] = ()
    partition_dim: PartitionDim | None = None

    @property
    def id(self) -> str:
        """The name, once the node has one."""
        assert self.name is not None
        return self.name

    @property
    def reads_previous(self) -> bool:
        """It names no input, so it reads the node before it."""
        return not self.input_layers and self.input_shape is None and self.layer.arity[0] > 0

    def in_phase(self, phase: str) -> bool:
        return phase in (self.include or [phase]) and phase not in self.exclude

    def __str__(self) -> str:
        return f"{self.name!r} ({self.layer.type_name})"

    def properties(self) -> dict[str, Any]:
        """Those that differ from the defaults, the layer's included."""
        return props.changed(self) | props.changed(self.layer)


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    """The keyword arguments of `Network`."""

    loss: Annotated[str, _loss] | None = None
    input_layers: tuple[Name, ...] = ()
    label_layers: tuple[Name, ...] = ()
    batch_size: Count | None = None
    phase: Phase = "train"
    unroll_len: Length = 1
    partition_dim: PartitionDim = 0
    clip_grad_by_norm: Positive | None = None
    loss_scale: Positive | None = None
    model_tensor_type: Annotated[str, _tensor_types] = "fp32-fp32"
    four_axes: bool = False


def layer_class(type_name: str) -> type[Layer]:
    if type_name.lower() in FOREIGN_BACKBONES:
        raise PropertyError(FOREIGN_REMEDY)
    if type_name.lower() not in LAYERS:
        raise PropertyError(f"there is no layer type {type_name!r}. {props.suggest(type_name, sorted(LAYERS))}")
    return LAYERS[type_name.lower()]


def declare(layer: str | nn.Module | Layer | type[Layer], properties: Mapping[str, Any]) -> NodeSpec:
    """Check `properties`, and divide them between the layer and the node."""
    given = dict(properties)
    if isinstance(layer, str) and layer.lower() == "time_dist":
        if "dist_layer" not in given:
            raise PropertyError("dist_layer must name the type to run on each row; or give that type distribute=true.")
        layer, given["distribute"] = given.pop("dist_layer"), True
    if isinstance(layer, nn.Module):
        return NodeSpec(layer=Wrapped(module=layer), **props.check(NodeSpec, given))
    if isinstance(layer, Layer):
        layer, given = type(layer), props.changed(layer) | given
    cls = layer_class(layer) if isinstance(layer, str) else layer
    if not (isinstance(cls, type) and issubclass(cls, Layer)):
        raise PropertyError(f"the layer is {layer!r}, but must be a type name, a Layer or an nn.Module.")
    common = {key: given.pop(key) for key in props.hints(NodeSpec) if key in given and key not in props.hints(cls)}
    made = props.construct(cls, given, also_known=props.hints(NodeSpec))
    return NodeSpec(layer=made, **props.check(NodeSpec, {k: v for k, v in common.items() if v is not None}))
