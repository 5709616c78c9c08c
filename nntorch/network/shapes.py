"""Finds every node's shapes and weights by running its layer on tensors that have no values."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nntorch.errors import GraphError
from nntorch.layers import Loss, Weight
from nntorch.layers.base import MANY, as_tuple, context_keys, describe
from nntorch.layers.shape import Multiout
from nntorch.layers.weight import MAX_ELEMENTS
from nntorch.network.spec import Connection, NetworkSpec, NodeSpec


@dataclass(frozen=True)
class Signature:
    """A node's inputs and outputs as meta tensors, and its weights."""

    inputs: tuple[Tensor, ...]
    weights: dict[str, Weight]
    outputs: tuple[Tensor, ...]


def on_each_row(node: NodeSpec, run: Callable[[Tensor], Any], x: Tensor) -> tuple[Tensor, ...]:
    """`distribute`: apply `run` to each row of (batch, rows, ...), or of nntrainer's batch:1:rows:width."""
    four_axes = node.layer.four_axes
    if x.ndim < 3 or (four_axes and x.shape[1] != 1):
        raise ValueError(f"distribute needs the shape {'1:rows:width' if four_axes else '(batch, rows, ...)'}")
    rows = x.transpose(1, 2).unsqueeze(2) if four_axes else x
    # Without values only the shapes matter, and the loop would be as long as the sequence.
    if node.layer.couples_samples and not x.is_meta:
        outputs = [torch.stack(ys, 1) for ys in zip(*(as_tuple(run(row)) for row in rows.unbind(1)), strict=True)]
    else:
        outputs = [y.unflatten(0, rows.shape[:2]) for y in as_tuple(run(rows.flatten(0, 1)))]
    return tuple(y.transpose(1, 2).flatten(2, 3) if four_axes else y for y in outputs)


def probe(node: NodeSpec, inputs: tuple[Tensor, ...], batch: int) -> Signature:
    layer, declared = node.layer, {}
    context = {key: {"training": False, "batch": batch}[key] for key in context_keys(type(layer))}

    def run(*inputs: Tensor) -> Any:
        declared.update(layer.weights(*inputs))
        for name, weight in declared.items():
            if (size := math.prod(weight.shape)) > MAX_ELEMENTS:
                raise ValueError(f"its {name} would have {size:,} elements, and the limit is {MAX_ELEMENTS:,}")
        weights = {name: torch.empty(weight.shape, device="meta") for name, weight in declared.items()}
        return layer.infer(*inputs, **weights, **context)

    seen = inputs[:1] if isinstance(layer, Loss) else inputs
    outputs = on_each_row(node, run, *seen) if node.distribute else as_tuple(run(*seen))
    for y in outputs:
        if not 0 < y.shape[1:].numel() <= MAX_ELEMENTS:
            raise ValueError(f"its output would be {describe(y)}, and a sample has 1 to {MAX_ELEMENTS:,} elements")
    if isinstance(layer, Loss) and len(inputs) == 2:
        needed = outputs[0].shape
        if inputs[1].shape != needed and not (layer.takes_indices and inputs[1].shape == needed[:-1]):
            raise ValueError(f"the second is its label, which needs the output's shape {describe(outputs[0])}")
    # Layers are probed in one floating type, whatever a cast before them gives.
    return Signature(
        inputs, declared, tuple(y.to(torch.get_default_dtype()) if y.is_floating_point() else y for y in outputs)
    )


def _check_inputs(node: NodeSpec, inputs: tuple[Tensor, ...]) -> None:
    if node.distribute and isinstance(node.layer, Loss):
        raise GraphError(f"Node {node} has distribute, which a loss does not take: it covers every row already.")
    fewest, most = (1, 1) if node.distribute else node.layer.arity
    if not fewest <= len(inputs) <= most:
        needed = f"{fewest}" if fewest == most else f"at least {fewest}" if most == MANY else f"{fewest} to {most}"
        raise GraphError(f"Node {node} has {len(inputs)} input(s), but needs {needed}.")
    if node.input_shape is not None and node.input_shape != tuple(x.shape[1:] for x in inputs):
        shapes = " and ".join(map(str, node.input_shape))
        raise GraphError(f"Node {node} has the input_shape {shapes}, but its input_layers give {describe(*inputs)}.")


def slot_read(source: Connection, producer: NodeSpec) -> int:
    return 0 if isinstance(producer.layer, Multiout) else source.slot


def _read(node: NodeSpec, source: Connection, producer: NodeSpec, outputs: tuple[Tensor, ...]) -> Tensor:
    if isinstance(producer.layer, Loss):
        raise GraphError(f"Node {node} reads the loss {producer}, which must be last. Read that node's input instead.")
    if node.origin == producer.id and not isinstance(node.layer, Loss) and len(outputs) > 1:
        raise GraphError(
            f"Node {producer} has {len(outputs)} outputs, and {node.layer.type_name} as a property needs one. "
            "Add it as a node that reads the output you mean."
        )
    slot = slot_read(source, producer)
    if slot >= len(outputs):
        raise GraphError(f"Node {node} reads {source}, but {producer} has only {len(outputs)} output(s).")
    return outputs[slot]


def probe_batch(network: NetworkSpec) -> int:
    return network.batch_size or 2


def find_signatures(nodes: Mapping[str, NodeSpec], order: Sequence[str], network: NetworkSpec) -> dict[str, Signature]:
    batch = probe_batch(network)
    found: dict[str, Signature] = {}
    # Deep and unrolled networks repeat a few layers, and meta kernels are slow.
    probed: list[tuple[Any, Signature]] = []
    for node in map(nodes.__getitem__, order):
        inputs = tuple(_read(node, at, nodes[at.node], found[at.node].outputs) for at in node.input_layers)
        if not inputs and node.input_shape is not None:
            if any(math.prod(shape) > MAX_ELEMENTS for shape in node.input_shape):
                raise GraphError(f"Node {node} has an input_shape of more than {MAX_ELEMENTS:,} elements.")
            inputs = tuple(torch.empty(batch, *shape, device="meta") for shape in node.input_shape)
        _check_inputs(node, inputs)
        key = ([(x.shape, x.dtype) for x in inputs], node.distribute, node.layer)
        signature = next((signature for earlier, signature in probed if earlier == key), None)
        if signature is None:
            try:
                signature = probe(node, inputs, batch)
            except (ValueError, RuntimeError, IndexError, TypeError, AssertionError) as error:
                raise GraphError(f"Node {node} cannot take {describe(*inputs)}: {str(error).rstrip('.')}.") from error
            probed = [(key, signature), *probed[:15]]
        found[node.id] = signature
    return found
