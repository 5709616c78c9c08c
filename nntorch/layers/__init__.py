"""The layer types. Importing a module registers the layers in it."""

from nntorch.layers import (  # noqa: F401
    activation,
    arithmetic,
    attention,
    dense,
    normalization,
    preprocess,
    recurrent,
    shape,
    spatial,
)
from nntorch.layers.base import LAYERS, Example, Layer, Weighted, register_layer
from nntorch.layers.losses import Loss
from nntorch.layers.weight import Weight

__all__ = ["LAYERS", "Example", "Layer", "Loss", "Weight", "Weighted", "register_layer"]
