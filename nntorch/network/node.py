"""`LayerNode`: a layer, its properties and, inside a `Network`, its weights."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from nntorch.errors import GraphError
from nntorch.layers import Layer, Loss, Weight
from nntorch.layers import properties as props
from nntorch.layers.base import Outputs, as_tuple, context_keys
from nntorch.layers.external import Wrapped
from nntorch.layers.handwritten import forward_handwritten, is_handwritten
from nntorch.layers.part import Division, Part
from nntorch.layers.quantized import Quantized
from nntorch.network.precision import Precision, converted_again, widened
from nntorch.network.shapes import on_each_row
from nntorch.network.spec import NodeSpec, declare

SCALE = "_scale"


def _caller() -> str:
    """The "file:line" that called into this package."""
    frames = traceback.walk_stack(inspect.currentframe())
    outside = (at for at in frames if at[0].f_globals.get("__package__") != __package__)
    return next((f"{frame.f_code.co_filename}:{number}" for frame, number in outside), "")


class LayerNode(nn.Module):
    """One node of a network: `LayerNode("fully_connected", name="fc1", unit=128, activation="relu")`.

    `layer` is a registered type name, a `Layer` or any `nn.Module`. A `Network` builds its own copy of each node,
    so one list can make several networks; `net["fc1"]` is that copy, with its weights as attributes.
    """

    def __init__(self, layer: str | nn.Module | Layer | type[Layer] | NodeSpec, **properties: Any) -> None:
        super().__init__()
        try:
            self.spec = layer if isinstance(layer, NodeSpec) else replace(declare(layer, properties), line=_caller())
        except props.PropertyError as error:
            kind = layer if isinstance(layer, str) else getattr(layer, "__name__", type(layer).__name__)
            name = f" {properties['name']!r}" if "name" in properties else ""
            raise GraphError(f"Node{name} ({kind}): {error}") from None
        # The network fills in the rest.
        self.input_shapes: tuple[tuple[int, ...], ...] = ()
        self.output_shapes: tuple[tuple[int, ...], ...] = ()
        self.declared: dict[str, Weight] = {}
        self.precision = Precision()
        #: For each weight that another node holds, that node and its name for it.
        self.sources: dict[str, tuple[LayerNode, str]] = {}
        #: Weights that train elsewhere although this node is not trainable.
        self.detached: frozenset[str] = frozenset()
        #: In a partitioned network, how the node is divided, and the weights of which it holds only a part.
        self.division: Division | None = None
        self.parts: dict[str, Part] = {}

    @property
    def name(self) -> str | None:
        return self.spec.name

    @property
    def layer(self) -> Layer:
        return self.spec.layer

    @property
    def source_line(self) -> str:
        """The "file:line" where the node was declared, in Python or in an INI file."""
        return self.spec.line

    @property
    def loss(self) -> Tensor:
        """This node's part of the last loss: a loss layer's value, or its regularizer's term."""
        recorded = self._buffers.get("last_loss")
        return torch.zeros(()) if recorded is None else recorded.clone()

    def __getattr__(self, name: str) -> Any:
        if name != "sources" and name in getattr(self, "sources", ()):
            return self.stored(name)
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        shown = (f"{key}={value!r}" for key, value in self.get_properties(defaults=False).items())
        return ", ".join([repr(self.layer.type_name), *shown])

    def get_properties(self, *, defaults: bool = True) -> dict[str, Any]:
        """The node's and the layer's properties, as `LayerNode` takes them."""
        found = props.values(self.spec) | props.values(self.layer) if defaults else self.spec.properties()
        if "input_layers" in found:
            found["input_layers"] = tuple(map(str, self.spec.input_layers))
        if self.spec.input_shape is not None and len(self.spec.input_shape) == 1:
            found["input_shape"] = self.spec.input_shape[0]
        return found

    def set_properties(self, **properties: Any) -> Self:
        """Change properties of a node that is not yet in a network."""
        if self.output_shapes:
            raise GraphError(f"Node {self.spec} is built; use network.set_properties({self.name!r}, ...) to change it.")
        self.spec = self.clone(**properties).spec
        return self

    def clone(self, **properties: Any) -> "LayerNode":
        """A new node with this configuration, changed by `properties`, and no weights. A wrapped module is reused."""
        layer = self.layer.module if isinstance(self.layer, Wrapped) else type(self.layer)
        return LayerNode(replace(LayerNode(layer, **self.spec.properties() | properties).spec, line=self.spec.line))

    def weight_names(self) -> list[str]:
        """In the order of nntrainer's files, statistics and shared weights included."""
        return list(self.layer.tensors() if isinstance(self.layer, Wrapped) else self.declared)

    def owner(self, name: str) -> tuple["LayerNode", str]:
        """The node that holds the weight `name`, and its name there."""
        return self.sources.get(name, (self, name))

    def stored(self, name: str) -> Tensor:
        """The weight's own tensor."""
        node, name = self.owner(name)
        if not isinstance(node.layer, Wrapped):
            return getattr(node, name)
        path, _, leaf = name.rpartition(".")
        return getattr(node.layer.module.get_submodule(path), leaf)

    def part_of(self, name: str) -> Part | None:
        """What this rank holds of the weight, or None if that is all of it."""
        node, name = self.owner(name)
        return node.parts.get(name)

    def quantized(self, name: str) -> Quantized | None:
        node, name = self.owner(name)
        scale = node._buffers.get(name + SCALE)
        return None if scale is None else Quantized(node.stored(name), scale, self.precision.activations or scale.dtype)

    def get_weights(self) -> dict[str, Tensor]:
        """A floating copy of each weight."""
        found = {name: self.quantized(name) or self.stored(name).detach() for name in self.weight_names()}
        return {name: w.integers * w.scale if isinstance(w, Quantized) else w.clone() for name, w in found.items()}

    @torch.no_grad()
    def set_weights(self, weights: Mapping[str, Any] | Sequence[Any]) -> None:
        """Copy in some weights by name, or all of them in order. If one does not fit, none is changed."""
        names = self.weight_names()
        if not isinstance(weights, Mapping):
            if len(weights) != len(names):
                raise GraphError(f"Node {self.spec} was given {len(weights)} weight(s), but has {len(names)}: {names}.")
            weights = dict(zip(names, weights, strict=True))
        given = {name: torch.as_tensor(value) for name, value in weights.items()}
        for name, value in given.items():
            if name not in names:
                raise GraphError(f"Node {self.spec} has no weight {name!r}. {props.suggest(name, names)}")
            if value.shape != (needed := self.stored(name).shape):
                raise GraphError(f"Node {self.spec} was given {tuple(value.shape)} for {name} of {tuple(needed)}.")
        for name, value in given.items():
            if target := self.quantized(name):
                made = Quantized.of(value.float(), target.integers.dtype)
                target.scale.copy_(made.scale)
                value = made.integers
            self.stored(name).copy_(value)

    def train(self, mode: bool = True) -> Self:
        if self.sources and isinstance(self.layer, Wrapped):
            self.layer.module.train(mode)  # A sharer's module is not among its children.
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # torch converts parameters in place but replaces buffers, which would part them from networks sharing them.
        before = dict(self._buffers)
        super()._apply(fn, recurse)
        for name, old in before.items():
            new = self._buffers[name]
            if old is not None and new is not None and new is not old and not (old.is_meta or new.is_meta):
                old.data = new
                self._buffers[name] = old
        return self

    def forward(
        self,
        *inputs: Tensor,
        label: Tensor | None = None,
        batch: int | None = None,
        treated: Mapping[str, Tensor] | None = None,
        method: Callable[..., Outputs] | None = None,
        part: Part | None = None,
    ) -> Outputs:
        """The layer's output, or a tuple of them; with `label`, its loss.

        `treated` stands in for weights whose gradients are clipped or decayed, and `method` for the layer's forward.
        """
        if not self.output_shapes:
            raise GraphError(f"Node {self.spec} has no weights yet; put it in a Network and use network[name].")
        layer = self.layer
        weights, expanded = self._kernel_weights(treated or {})
        inputs = tuple(self._kernel_input(x, weights) for x in inputs)
        context: dict[str, Any] = {} if part is None else {"part": part}
        context |= {key: self.training if key == "training" else batch or 1 for key in context_keys(type(layer))}
        if label is not None:
            return self._loss(inputs[0], label, weights | context)

        def run(*inputs: Tensor) -> Outputs:
            if is_handwritten(layer) and torch.is_grad_enabled():
                return forward_handwritten(layer, inputs, weights, context)
            return layer.forward(*inputs, **weights, **context)

        with converted_again(expanded) if expanded and torch.is_grad_enabled() else contextlib.nullcontext():
            if method is not None:
                outputs = as_tuple(method(*inputs, **weights))
            else:
                outputs = on_each_row(self.spec, run, *inputs) if self.spec.distribute else as_tuple(run(*inputs))
        return outputs[0] if len(outputs) == 1 else outputs

    def _kernel_input(self, x: Tensor, weights: Mapping[str, Any]) -> Tensor:
        narrow = self.precision.activations
        if isinstance(self.layer, Loss) or (narrow and isinstance(self.layer, Wrapped)):
            return widened(x)
        if not (self.layer.casts_inputs and x.is_floating_point()):
            return x
        if narrow:
            return x.to(narrow)
        # After a cast, or a one_hot in a float64 network, an input is narrower than the weights.
        wide = torch.promote_types(x.dtype, next((weight.dtype for weight in weights.values()), x.dtype))
        return x if wide == x.dtype or (not x.is_meta and torch.is_autocast_enabled(x.device.type)) else x.to(wide)

    def _kernel_weights(self, treated: Mapping[str, Tensor]) -> tuple[dict[str, Any], list[Any]]:
        """The weights as the layer takes them, and those of them that are wide copies, each with its maker."""
        weights: dict[str, Any] = {}
        expanded: list[tuple[Tensor, Callable[[], Tensor]]] = []
        # A wrapped module finds its own tensors, so it is handed only replacements.
        for name in list(self.declared) or dict.fromkeys([*self.sources, *treated, *sorted(self.detached)]):
            tensor = treated[name] if name in treated else self.stored(name)
            weights[name] = tensor = tensor.detach() if name in self.detached else tensor
            declared = self.declared.get(name)
            if declared is None or declared.kind == "state" or declared.full_precision:
                continue
            quantized = self.quantized(name)
            if quantized and self.layer.takes_quantized:
                weights[name] = quantized
                continue
            convert = quantized.dense if quantized else partial(self.precision.for_kernel, tensor)
            weights[name] = convert()
            if weights[name].element_size() > tensor.element_size() and not tensor.requires_grad:
                expanded.append((weights[name], convert))
        return weights, expanded

    def _loss(self, x: Tensor, label: Tensor, keywords: dict[str, Any]) -> Tensor:
        assert isinstance(self.layer, Loss)
        needed = tuple(x.shape) if not self.declared else (x.shape[0], *self.output_shapes[0])
        are_indices = self.layer.takes_indices and label.dtype == torch.int64 and label.shape == needed[:-1]
        if label.shape != needed and not are_indices:
            other = f", or int64 class indices of {needed[:-1]}" if self.layer.takes_indices else ""
            raise GraphError(
                f"Node {self.spec} got a label shaped {tuple(label.shape)}, but needs its output's {needed}{other}."
            )
        loss = self.layer.loss(x, label, **keywords)
        self.last_loss.copy_(loss.detach())
        return loss
