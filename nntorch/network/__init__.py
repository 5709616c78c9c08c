"""Networks of `LayerNode`s."""

from nntorch.network.network import Network
from nntorch.network.node import LayerNode
from nntorch.network.subgraphs import recurrent, scoped

__all__ = ["LayerNode", "Network", "recurrent", "scoped"]
