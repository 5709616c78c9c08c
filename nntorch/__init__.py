"""Train PyTorch models inside memory that is planned before the first step."""

from nntorch.checkpoint import load_checkpoint, load_weights, reset_optimizer, save_checkpoint
from nntorch.compiled import compile
from nntorch.errors import BudgetError, GraphError, RankError, TraceError
from nntorch.fitting import largest_batch
from nntorch.layers import Layer, Weight, register_layer
from nntorch.network import Incremental, LayerNode, Network, recurrent, scoped
from nntorch.nntrainer import load_bin, load_ini, save_bin, save_ini
from nntorch.profiling import profile
from nntorch.step import TrainStep

__all__ = [
    "BudgetError",
    "GraphError",
    "Incremental",
    "Layer",
    "LayerNode",
    "Network",
    "RankError",
    "TraceError",
    "TrainStep",
    "Weight",
    "compile",
    "largest_batch",
    "load_bin",
    "load_checkpoint",
    "load_ini",
    "load_weights",
    "profile",
    "recurrent",
    "register_layer",
    "reset_optimizer",
    "save_bin",
    "save_checkpoint",
    "save_ini",
    "scoped",
]
