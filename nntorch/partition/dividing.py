"""Decides how each node is divided: by its `partition_dim` where that gives one process's numbers, or not at all."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nntorch.errors import GraphError
from nntorch.layers import Weight
from nntorch.layers.base import as_tuple, context_keys, takes_part
from nntorch.layers.external import Wrapped
from nntorch.layers.part import Division, Part
from nntorch.network.precision import Precision
from nntorch.network.shapes import Signature, on_each_row, probe_batch
from nntorch.network.spec import NetworkSpec, NodeSpec
from nntorch.trace.schema import is_random

_REASONS = (
    "its samples depend on each other, or it draws random numbers for all of them at once",
    "it has no axis of at least {count} features that ranks can compute apart",
)


def weight_part(weight: Weight, axis: int, rank: int, count: int) -> Part:
    blocks = 1 if axis else len(weight.blocks)
    return Part(axis, weight.shape[axis] // blocks, rank, count, blocks)


def layer_part(node: NodeSpec, part: Part) -> Part:
    """As the layer sees it. `distribute` folds an axis into the batch, and then only the last one is divided."""
    return replace(part, axis=-1) if node.distribute and part.axis else part


class Divider:
    def __init__(self, network: NetworkSpec, count: int) -> None:
        self.network, self.count = network, count
        #: Nodes that are left whole, although that leaves work or weights undivided.
        self.undivided: list[str] = []
        #: Unrolled copies share a signature, and trying a layer is slow.
        self._possible: dict[tuple[Any, ...], list[Division]] = {}

    def divide(
        self, nodes: Mapping[str, NodeSpec], order: Sequence[str], signatures: Mapping[str, Signature]
    ) -> dict[str, Division]:
        found: dict[str, Division] = {}
        for node in map(nodes.__getitem__, order):
            dims = (node.partition_dim, nodes.get(node.origin, node).partition_dim, self.network.partition_dim)
            dim = next(dim for dim in dims if dim is not None)
            sources = [found[source.node].axis for source in node.input_layers]
            found[node.id] = self._choose(node, dim, signatures[node.id], sources)
        return found

    def _choose(self, node: NodeSpec, dim: int, signature: Signature, sources: Sequence[int | None]) -> Division:
        whole = Division(None, (None,) * len(signature.inputs))
        weighted = bool(node.layer.tensors() if isinstance(node.layer, Wrapped) else signature.weights)
        asked = node.partition_dim is not None
        # Cutting features that every rank has, only to gather them again, would save nothing.
        if dim == -1 or (dim == 1 and not (asked or weighted) and all(axis is None for axis in sources)):
            return whole
        key = id(signature), dim, Precision.of(node, self.network), node.trainable
        if key not in self._possible:
            ways = self._by_features(node, signature) if dim else self._by_batch(node, signature)
            self._possible[key] = list(ways)
        if possible := self._possible[key]:
            return next((division for division in possible if division.axis in sources), possible[0])
        if weighted or dim == 0:
            if asked:
                raise GraphError(
                    f"Node {node} has partition_dim={dim}, but {_REASONS[dim].format(count=self.count)}. "
                    "With partition_dim=-1 every rank computes the whole of it."
                )
            self.undivided.append(node.id)
        return whole

    def _has_batch(self, signature: Signature) -> bool:
        """After a reduction over the batch, a tensor has none."""
        return all(len(x) == probe_batch(self.network) for x in (*signature.inputs, *signature.outputs))

    def _by_batch(self, node: NodeSpec, signature: Signature) -> Iterator[Division]:
        layer, division = node.layer, Division(0, (0,) * len(signature.inputs))
        if self._has_batch(signature) and layer.divides_batch(*_as_seen(node, signature)):
            # A layer that takes its part makes the draws and statistics right by itself.
            trusted = isinstance(layer, Wrapped) or takes_part(type(layer))
            if trusted or _runs(node, signature, division, Part(0, probe_batch(self.network), 0, 2)):
                yield division

    def _by_features(self, node: NodeSpec, signature: Signature) -> Iterator[Division]:
        inputs, outputs = _as_seen(node, signature), signature.outputs
        for division in node.layer.divisions(*inputs) if self._has_batch(signature) else ():
            assert division.axis is not None
            if node.distribute:
                if division.axis not in (-1, inputs[0].ndim - 1):
                    continue
                division = replace(division, axis=-1, inputs=tuple(axis and -1 for axis in division.inputs))
            division = Division(
                axis := (division.axis or 0) % outputs[0].ndim,
                tuple(own and own % x.ndim for own, x in zip(division.inputs, signature.inputs, strict=True)),
                {name: own for name, own in division.weights.items() if name in signature.weights},
            )
            totals = {y.shape[axis] if axis < y.ndim else 0 for y in outputs}
            totals |= {x.shape[own] for x, own in zip(signature.inputs, division.inputs, strict=True) if own}
            if len(totals) > 1 or min(totals) < self.count or self._cuts_scales(node, signature, division):
                continue
            # The first and the last part have all the sizes there are.
            parts = (Part(axis, min(totals), rank, self.count) for rank in (0, self.count - 1))
            if (division.weights or not signature.weights) and all(_runs(node, signature, division, p) for p in parts):
                yield division

    def _cuts_scales(self, node: NodeSpec, signature: Signature, division: Division) -> bool:
        """An integer weight has one scale for each whole row."""
        precision = Precision.of(node, self.network)
        stored = (precision.storage(signature.weights[name], node) for name, axis in division.weights.items() if axis)
        return any(dtype is not None and not dtype.is_floating_point for dtype in stored)


def _as_seen(node: NodeSpec, signature: Signature) -> tuple[Tensor, ...]:
    if not node.distribute:
        return signature.inputs
    (x,) = signature.inputs
    return (x[:, :, :1] if node.layer.four_axes else x[:, 0],)


class _Draws(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.seen |= is_random(op)
        return op(*args, **kwargs or {})


def _runs(node: NodeSpec, signature: Signature, division: Division, part: Part) -> bool:
    """Whether the layer, on its parts of tensors without values, gives its part of the outputs and draws nothing."""

    def cut(x: Tensor, axis: int | None) -> Tensor:
        return x if axis is None else replace(part, axis=axis).of(x)

    layer, aware = node.layer, takes_part(type(node.layer))
    inputs = list(map(cut, signature.inputs, division.inputs))[: 1 if hasattr(layer, "loss") else None]
    expected = [cut(y, division.axis).shape for y in signature.outputs]
    known = {"training": not aware, "batch": expected[0][0]}
    keywords: dict[str, Any] = {key: known[key] for key in context_keys(type(layer))}
    keywords |= {"part": layer_part(node, part)} if aware else {}
    for name, weight in signature.weights.items():
        shape = weight.shape
        if name in division.weights:
            shape = weight_part(weight, division.weights[name], part.rank, part.count).shape_of(shape)
        keywords[name] = torch.empty(shape, device="meta")

    def run(*inputs: Tensor) -> Any:
        return layer.infer(*inputs, **keywords)

    try:
        with _Draws() as draws:
            outputs = on_each_row(node, run, *inputs) if node.distribute else as_tuple(run(*inputs))
    except (ValueError, RuntimeError, IndexError):
        return False
    return not draws.seen and [y.shape for y in outputs] == expected
