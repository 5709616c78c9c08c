"""Incremental forwarding: a network run on a few positions at a time, with caches of the earlier ones."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nntorch.errors import GraphError
from nntorch.layers import Loss
from nntorch.layers.base import Outputs, context_keys
from nntorch.network.build import typical_tensor
from nntorch.network.network import Network
from nntorch.network.node import LayerNode


class Incremental(nn.Module):
    """Runs positions [start, stop) of a sequence, giving those rows of the full causal forward.

    The network's input shapes give the longest sequence. Positions lie on axis 1, or on the height in a network from
    an INI file. The caches are buffers, so a plan counts them; the positions are a tensor, so one plan serves every
    call of the same length. Attention is causal here whether or not the node sets `causal_mask`.
    """

    def __init__(self, network: Network, batch_size: int | None = None) -> None:
        super().__init__()
        self.network = network.eval()
        self.batch_size = batch_size or network.batch_size
        self.axis = 2 if network.network_spec.four_axes else 1
        self.caches = nn.ModuleList()
        #: The index in `caches` of each node that has some.
        self.cached: dict[str, int] = {}
        lengths = set()
        like = typical_tensor(network)
        for node in network:
            inputs = [torch.empty(self.batch_size, *shape, device="meta") for shape in node.input_shapes]
            shapes = self._cache_shapes(node, inputs)
            if shapes:
                lengths.add(inputs[-1 if hasattr(node.layer, "caches") and len(inputs) < 4 else 0].shape[self.axis])
                self.cached[node.spec.id] = len(self.caches)
                self.caches.append(nn.Module())
            for name, shape in shapes.items():
                cache = like.new_zeros(self.batch_size, *shape, dtype=node.precision.activations)
                self.caches[-1].register_buffer(name, cache, persistent=False)
        limits = [node.layer.max_timestep for node in network if node.layer.type_name == "positional_encoding"]  # type: ignore[attr-defined]
        self.length = min([*lengths, *limits], default=None)
        self.eval()

    def _cache_shapes(self, node: LayerNode, inputs: list[Tensor]) -> dict[str, tuple[int, ...]]:
        layer = node.layer
        if node.spec.distribute:
            return {}
        if hasattr(layer, "incremental"):
            if len({x.shape[-2] for x in inputs}) > 1:
                raise GraphError(f"Node {node.spec} has inputs of different lengths; it cannot run incrementally.")
            return layer.caches(*inputs) if hasattr(layer, "caches") else {}
        dependence = layer.along(self.axis, *inputs) if inputs else "mixed"
        if dependence == "mixed":
            raise GraphError(
                f"Node {node.spec} may mix the positions on axis {self.axis}, so it cannot run on a few at a time. "
                "If it treats each position alone, give it distribute=True."
            )
        # A causal layer without a method of its own runs in full, on its inputs so far.
        return {f"input{k}": tuple(x.shape[1:]) for k, x in enumerate(inputs)} if dependence == "causal" else {}

    def _again(self, node: LayerNode, positions: Tensor, caches: list[Tensor], *rows: Tensor, **weights: Any) -> Tensor:
        inputs = [cache.index_copy_(self.axis, positions, x) for cache, x in zip(caches, rows, strict=True)]
        context = {"training": False} if "training" in context_keys(type(node.layer)) else {}
        y = node.layer.forward(*inputs, **weights, **context)
        assert isinstance(y, Tensor)
        return y.index_select(self.axis, positions)

    def forward(self, positions: Tensor, *inputs: Tensor) -> Outputs:
        """The outputs for `inputs`, which hold the rows numbered in the int64 tensor `positions`."""

        def call(node: LayerNode, rows: list[Tensor], keywords: dict[str, Any]) -> Outputs:
            name = node.spec.id
            caches = dict(self.caches[self.cached[name]].named_buffers()) if name in self.cached else {}
            if hasattr(node.layer, "incremental") and not node.spec.distribute:
                keywords["method"] = partial(node.layer.incremental, positions=positions, **caches)
            elif caches:
                keywords["method"] = partial(self._again, node, positions, list(caches.values()))
            return node(*rows[: 1 if isinstance(node.layer, Loss) else None], **keywords)

        outputs = self.network.run_nodes(inputs, call)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
