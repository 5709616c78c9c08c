"""Incremental forwarding: a network run on a few positions at a time, with caches of the earlier ones."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nntorch.compiled import compile
from nntorch.errors import GraphError
from nntorch.layers import Loss
from nntorch.layers.base import Outputs, context_keys, describe
from nntorch.network.build import typical_tensor
from nntorch.network.network import Network
from nntorch.network.node import LayerNode
from planner import Plan


class _Cached(nn.Module):
    """The caches are buffers, so a plan counts them. The positions are a tensor, so one plan serves all of them."""

    def __init__(self, network: Network, batch_size: int) -> None:
        super().__init__()
        self.network, self.batch_size = network, batch_size
        self.axis = 2 if network.network_spec.four_axes else 1
        self.caches = nn.ModuleList()
        #: The index in `caches` of each node that has some.
        self.cached: dict[str, int] = {}
        lengths = []
        like = typical_tensor(network)
        for node in network:
            inputs = [torch.empty(self.batch_size, *shape, device="meta") for shape in node.input_shapes]
            shapes = self._cache_shapes(node, inputs)
            if shapes or hasattr(node.layer, "incremental"):
                lengths.append(inputs[0].shape[self.axis])
            if shapes:
                self.cached[node.spec.id] = len(self.caches)
                self.caches.append(nn.Module())
            for name, shape in shapes.items():
                cache = like.new_zeros(self.batch_size, *shape, dtype=node.precision.activations)
                self.caches[-1].register_buffer(name, cache, persistent=False)
        #: The most positions, if anything depends on them.
        self.length = min(lengths, default=None)

    def _cache_shapes(self, node: LayerNode, inputs: list[Tensor]) -> dict[str, tuple[int, ...]]:
        layer = node.layer
        if node.spec.distribute:
            return {}
        if hasattr(layer, "incremental"):
            if inputs[0].ndim != self.axis + 2 or len({x.shape[-2] for x in inputs}) > 1:
                raise GraphError(
                    f"Node {node.spec} reads {describe(*inputs)}, but to run incrementally it needs equally long "
                    f"sequences of features, with the positions on axis {self.axis}."
                )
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


class Incremental:
    """Runs positions [start, stop) of a sequence from a forward-only plan, giving those rows of the full forward.

    The network's input shapes give the longest sequence. Positions lie on axis 1, or on the height in a network from
    an INI file. Attention is causal whether or not a node sets `causal_mask`, and nodes run as in evaluation mode.
    """

    def __init__(self, network: Network, batch_size: int | None = None, *, budget: int | str | None = None) -> None:
        if network.partition:
            raise GraphError("A partitioned network cannot run incrementally. Load its checkpoint into a whole one.")
        self._cached = _Cached(network, batch_size or network.batch_size)
        self._compiled: Any = compile(self._cached, budget=budget)
        self._wiring = network.wiring
        #: The positions before this one are in the caches. A call may start at any of them, or here.
        self.stop = 0

    @property
    def plan(self) -> Plan | None:
        """The plan that ran last."""
        return self._compiled.plan

    def _check(self, inputs: tuple[Tensor, ...], start: int, stop: int) -> None:
        network, batch, length = self._cached.network, self._cached.batch_size, self._cached.length
        if network.wiring is not self._wiring:
            raise GraphError("The network was rebuilt, so the caches no longer fit it; make a new Incremental.")
        if not 0 <= start < stop <= (length or stop):
            raise ValueError(f"The positions [{start}, {stop}) are empty, or outside the network's [0, {length}).")
        if start > self.stop:
            raise ValueError(f"start is {start}, but the caches hold only the positions before {self.stop}.")
        if len(inputs) != len(network.input_shapes):
            raise GraphError(f"Got {len(inputs)} tensor(s), but needed one for each of {list(self._wiring.inputs)}.")
        for name, shape, x in zip(self._wiring.inputs, network.input_shapes, inputs, strict=True):
            # Indices have their positions on the last axis, and a mask on the one before.
            options = [(batch, *shape[:axis], stop - start, *shape[axis + 1 :]) for axis in range(len(shape))]
            if x.shape not in options:
                raise GraphError(
                    f"Node {network[name].spec} got an input of the shape {tuple(x.shape)}, but needs "
                    f"{(batch, *shape)} cut to the {stop - start} position(s) [{start}, {stop})."
                )

    @torch.no_grad()
    def __call__(self, *inputs: Tensor, start: int, stop: int) -> Outputs:
        """The outputs' rows [start, stop), from the same rows of the inputs. `start=0` begins a new sequence."""
        self._check(inputs, start, stop)
        if start == 0:
            # Masked rows still enter the products, where a NaN left by an earlier sequence would spread.
            for cache in self._cached.caches.buffers():
                cache.zero_()
        training = [module for module in self._cached.network.modules() if module.training]
        self.stop = start
        try:
            for module in training:
                module.training = False
            outputs = self._compiled(torch.arange(start, stop, device=inputs[0].device), *inputs)
        finally:
            for module in training:
                module.training = True
        self.stop = stop
        return outputs
