"""Models from elsewhere as layers: any `nn.Module`."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nntorch.layers.base import MANY, Layer
from nntorch.layers.properties import INTERNAL

#: nntrainer's types that run another framework's model.
FOREIGN_BACKBONES = ("backbone_tflite", "backbone_nnstreamer")
FOREIGN_REMEDY = "TFLite and NNStreamer backbones are not supported. Wrap an nn.Module instead: LayerNode(module)."


def _tensors(result: Any) -> Iterator[Tensor]:
    if isinstance(result, Tensor):
        yield result
    elif isinstance(result, Mapping | tuple | list):
        for item in result.values() if isinstance(result, Mapping) else result:
            yield from _tensors(item)


def _alike(a: Tensor, b: Tensor) -> bool:
    """Up to rounding. A NaN says nothing, so it counts as a difference."""
    return bool((a - b).abs().max() <= 1e-4 * a.abs().max())


@dataclass(frozen=True, kw_only=True)
class Wrapped(Layer):
    """Calls a module with the inputs. Each tensor in its result is an output."""

    module: nn.Module = field(metadata=INTERNAL)

    type_name = "module"
    arity = (1, MANY)
    casts_inputs = False

    def tensors(self) -> dict[str, Tensor]:
        """The module's parameters and buffers."""
        return dict(itertools.chain(self.module.named_parameters(), self.module.named_buffers()))

    def forward(self, *inputs: Tensor, **replaced: Tensor) -> tuple[Tensor, ...]:
        result = torch.func.functional_call(self.module, replaced, inputs) if replaced else self.module(*inputs)
        return tuple(_tensors(result))

    def infer(self, *inputs: Tensor, **keywords: Any) -> tuple[Tensor, ...]:
        # Real zeros rather than meta tensors: modules may be lazy, or hold tensors that they never registered.
        with self._trying(training=False):
            outputs = self._on_floats_or_indices(self._zeros(2, inputs))
        if not outputs or any(y.ndim == 0 for y in outputs):
            raise ValueError("the module must return tensors that have the batch on axis 0")
        # An output such as an LSTM's final state has its batch elsewhere, and keeps its shape.
        shapes = [(inputs[0].shape[0], *y.shape[1:]) if len(y) == 2 else y.shape for y in outputs]
        return tuple(
            inputs[0].new_empty(shape, dtype=torch.get_default_dtype() if y.is_floating_point() else y.dtype)
            for shape, y in zip(shapes, outputs, strict=True)
        )

    def divides_batch(self, *inputs: Tensor) -> bool:
        """A module declares nothing, so it is tried in training mode, on four samples and on the last two of them."""
        batch = self._zeros(4, inputs)
        if batch[0].is_meta:
            return True
        device, own = batch[0].device, torch.Generator(batch[0].device).manual_seed(0)
        # Below 2, so that as indices they are 0 or 1.
        batch = [
            x.uniform_(0, 2, generator=own) if x.is_floating_point() else x.random_(2, generator=own) for x in batch
        ]
        buffers = dict(self.module.named_buffers())
        copies = {name: buffer.clone() for name, buffer in buffers.items()}
        state = torch.get_rng_state if device.type == "cpu" else partial(torch.cuda.get_rng_state, device)
        with self._trying(training=True), torch.random.fork_rng([device] if device.type == "cuda" else []):
            before = state()
            try:
                whole, last = (self._on_floats_or_indices([x[start:] for x in batch], **copies) for start in (0, 2))
            except (ValueError, RuntimeError, IndexError):
                return False
            if not torch.equal(before, state()) or not all(map(torch.equal, copies.values(), buffers.values())):
                return False
        return all(
            a[2:].shape == b.shape and _alike(a[2:].double(), b.double()) for a, b in zip(whole, last, strict=True)
        )

    def _zeros(self, batch: int, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        like = next((tensor for tensor in self.tensors().values() if tensor.is_floating_point()), torch.empty(0))
        return [like.new_zeros(batch, *x.shape[1:], dtype=None if x.is_floating_point() else x.dtype) for x in inputs]

    @contextmanager
    def _trying(self, training: bool) -> Iterator[None]:
        modes = [(module, module.training) for module in self.module.modules()]
        try:
            with torch.no_grad():
                self.module.train(training)
                yield
        finally:
            for module, mode in modes:
                module.training = mode

    def _on_floats_or_indices(self, zeros: list[Tensor], /, **replaced: Tensor) -> tuple[Tensor, ...]:
        """An input's shape is declared but its type is not, and a module such as nn.Embedding refuses floats."""
        try:
            return self.forward(*zeros, **replaced)
        except RuntimeError as on_floats:
            try:
                return self.forward(*(x.long() for x in zeros), **replaced)
            except RuntimeError:
                raise on_floats from None
