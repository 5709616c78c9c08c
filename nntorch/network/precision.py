"""The types in which a node stores its weights and computes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nntorch.errors import GraphError
from nntorch.layers import Weight
from nntorch.layers.external import Wrapped
from nntorch.layers.properties import DTYPES
from nntorch.network.spec import NetworkSpec, NodeSpec

HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Precision:
    """None leaves a type alone: it is float32, or whatever the network was converted to."""

    weights: torch.dtype | None = None
    activations: torch.dtype | None = None

    @classmethod
    def of(cls, node: NodeSpec, network: NetworkSpec) -> "Precision":
        weights, activations = network.model_tensor_type.split("-")
        own = node.weight_dtype or (getattr(node.layer, "tensor_dtype", None) if node.layer.arity[0] == 0 else None)
        if isinstance(node.layer, Wrapped):
            if own:
                raise GraphError(f"Node {node} has a weight_dtype, but a wrapped module keeps its own types.")
            own = "fp32"
        names = (own or (weights if node.packed else activations), activations)
        return cls(*(None if name == "fp32" else DTYPES[name] for name in names))

    def storage(self, weight: Weight, node: NodeSpec) -> torch.dtype | None:
        """The narrow type in which the weight is kept, or None. One that trains is its own float32 master."""
        if self.weights is None or weight.kind == "state" or weight.full_precision:
            return None
        trained = node.trainable and weight.kind == "trained"
        if self.weights in HALVES:
            return None if trained else self.weights
        if len(weight.shape) < 2:
            return None
        if trained and getattr(node.layer, "lora_rank", None) is None:
            raise GraphError(
                f"Node {node} has integer weights, which cannot be trained. "
                "It needs trainable=False, a lora_rank, or a floating weight_dtype."
            )
        return None if trained else self.weights

    def for_kernel(self, tensor: Tensor) -> Tensor:
        """A floating weight, rounded to the weights' type, in the activations' type."""
        if self.weights in HALVES:
            return tensor.to(self.weights).to(self.activations or torch.float32)
        return tensor.to(self.activations) if self.activations else tensor


def widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in HALVES else x


def converted_again(expanded: Iterable[tuple[Tensor, Callable[[], Tensor]]]) -> Any:
    """A context in which autograd keeps none of these wide copies of narrow weights, but makes each again."""
    remake = {id(tensor): again for tensor, again in expanded}

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        if id(saved) in remake:
            return remake[id(saved)]
        base = saved._base
        if base is not None and id(base) in remake and saved.ndim == 2 and saved.shape == base.shape[::-1]:
            again = remake[id(base)]
            if saved.stride() == base.stride()[::-1]:
                return lambda: again().t()
        kept = saved.detach()
        return lambda: kept

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())
