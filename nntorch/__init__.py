"""Train PyTorch models inside memory that is planned before the first step."""

from nntorch.errors import BudgetError, GraphError, TraceError
from nntorch.fitting import largest_batch
from nntorch.layers import Layer, Weight, register_layer
from nntorch.network import LayerNode, Network, recurrent, scoped
from nntorch.step import TrainStep

__all__ = [
    "BudgetError",
    "GraphError",
    "Layer",
    "LayerNode",
    "Network",
    "TraceError",
    "TrainStep",
    "Weight",
    "largest_batch",
    "recurrent",
    "register_layer",
    "scoped",
]
