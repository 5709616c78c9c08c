"""Networks of `LayerNode`s."""

from nntorch.network.incremental import Incremental
from nntorch.network.network import Network
from nntorch.network.node import LayerNode
from nntorch.network.subgraphs import recurrent, scoped

__all__ = ["Incremental", "LayerNode", "Network", "recurrent", "scoped"]
