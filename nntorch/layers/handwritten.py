"""Runs a layer's own `calc_derivative` and `calc_gradient` in place of autograd's."""

from typing import Any

import torch
from torch import Tensor

from nntorch.errors import GraphError
from nntorch.layers.base import Layer, as_tuple


def is_handwritten(layer: Layer) -> bool:
    return hasattr(layer, "calc_derivative") or hasattr(layer, "calc_gradient")


def forward_handwritten(
    layer: Layer, inputs: tuple[Tensor, ...], weights: dict[str, Tensor], context: dict[str, Any]
) -> tuple[Tensor, ...]:
    """Autograd sees only the half that the layer leaves to it, so nothing is computed twice."""
    seen_inputs = [x.detach() for x in inputs] if hasattr(layer, "calc_derivative") else inputs
    seen_weights = {name: w.detach() for name, w in weights.items()} if hasattr(layer, "calc_gradient") else weights
    outputs = as_tuple(layer.forward(*seen_inputs, **seen_weights, **context))
    return _Attach.apply(layer, tuple(weights), len(inputs), *inputs, *weights.values(), *outputs)


class _Attach(torch.autograd.Function):
    """Takes inputs, weights and outputs, and returns the outputs."""

    @staticmethod
    def forward(ctx: Any, layer: Layer, names: tuple[str, ...], count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.layer, ctx.names, ctx.count = layer, names, count
        ctx.save_for_backward(*tensors[: count + len(names)])
        return tuple(y.detach() for y in tensors[count + len(names) :])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        layer, count, saved = ctx.layer, ctx.count, ctx.saved_tensors
        inputs, weights = saved[:count], dict(zip(ctx.names, saved[count:], strict=True))
        grad, needed = grads[0] if len(grads) == 1 else grads, ctx.needs_input_grad[3:]
        derivatives: tuple[Tensor | None, ...] = (None,) * count
        gradients = {}
        if hasattr(layer, "calc_gradient") and any(needed[count : len(saved)]):
            gradients = layer.calc_gradient(grad, *inputs, **weights)
            trained = [name for name, wanted in zip(weights, needed[count:], strict=False) if wanted]
            if missing := [name for name in trained if name not in gradients]:
                raise GraphError(f"calc_gradient of {layer.type_name!r} returned no gradient for {missing}.")
        if hasattr(layer, "calc_derivative") and any(needed[:count]):
            derivatives = as_tuple(layer.calc_derivative(grad, *inputs, **weights))
            if len(derivatives) != count:
                raise GraphError(
                    f"calc_derivative of {layer.type_name!r} returned {len(derivatives)} tensors for {count} inputs."
                )
        return (None, None, None, *derivatives, *map(gradients.get, weights), *grads)
