"""Models from elsewhere as layers: any `nn.Module`."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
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
        like = next((tensor for tensor in self.tensors().values() if tensor.is_floating_point()), torch.empty(0))
        zeros = [like.new_zeros(2, *x.shape[1:], dtype=None if x.is_floating_point() else x.dtype) for x in inputs]
        modes = [(module, module.training) for module in self.module.modules()]
        try:
            with torch.no_grad():
                self.module.eval()
                outputs = self._on_floats_or_indices(zeros)
        finally:
            for module, training in modes:
                module.training = training
        if not outputs or any(y.ndim == 0 for y in outputs):
            raise ValueError("the module must return tensors that have the batch on axis 0")
        # An output such as an LSTM's final state has its batch elsewhere, and keeps its shape.
        shapes = [(inputs[0].shape[0], *y.shape[1:]) if len(y) == 2 else y.shape for y in outputs]
        return tuple(
            inputs[0].new_empty(shape, dtype=torch.get_default_dtype() if y.is_floating_point() else y.dtype)
            for shape, y in zip(shapes, outputs, strict=True)
        )

    def _on_floats_or_indices(self, zeros: list[Tensor]) -> tuple[Tensor, ...]:
        """An input's shape is declared but its type is not, and a module such as nn.Embedding refuses floats."""
        try:
            return self.forward(*zeros)
        except RuntimeError as on_floats:
            try:
                return self.forward(*(x.long() for x in zeros))
            except RuntimeError:
                raise on_floats from None
