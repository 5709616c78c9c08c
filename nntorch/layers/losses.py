"""Layers that take a label."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from nntorch.layers.base import Example, Layer, register_layer
from nntorch.layers.part import Division
from nntorch.layers.properties import Count
from nntorch.layers.weight import Weight


@dataclass(frozen=True, kw_only=True)
class Loss(Layer):
    """`loss(x, label)` gives a scalar; `forward(x)` gives the output for inference, which is x unless overridden.

    The label comes from the caller, or from the node's second input if it has one. It has the output's shape.
    `loss` gets the same keywords as `forward`.
    """

    arity = (1, 2)
    casts_inputs = False
    #: A label may also be int64 class indices, without the output's last axis.
    takes_indices: ClassVar[bool] = False
    #: The loss is the mean of the samples' losses, so ranks can each take some samples.
    averages: ClassVar[bool] = False

    loss: ClassVar[Callable[..., Tensor]]

    def forward(self, x: Tensor) -> Tensor:
        return x

    def along(self, axis: int, *inputs: Tensor) -> Literal["apart", "mixed"]:
        return "apart" if axis < inputs[0].ndim - 1 else "mixed"

    def divides_batch(self, *inputs: Tensor) -> bool:
        return self.averages

    def divisions(self, *inputs: Tensor) -> Iterator[Division]:
        return iter(())


@register_layer("mse")
class MeanSquaredError(Loss):
    """The mean of (x - label) ** 2 over all elements."""

    averages = True

    def loss(self, x: Tensor, label: Tensor) -> Tensor:
        return F.mse_loss(x, label.to(x.dtype))


@register_layer("cross_softmax")
class CrossSoftmax(Loss):
    """-sum(label * log(softmax(x))) / batch, with the classes on the last axis. Inference gives softmax(x).

    Labels are one-hot or soft, or int64 class indices without the last axis.
    """

    takes_indices = True
    averages = True

    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def loss(self, x: Tensor, label: Tensor) -> Tensor:
        if label.ndim < x.ndim:
            return F.cross_entropy(x.flatten(0, -2), label.flatten(), reduction="sum") / x.shape[0]
        return (x.log_softmax(-1) * label).sum() / -x.shape[0]


@register_layer("cross_sigmoid")
class CrossSigmoid(Loss):
    """The mean binary cross entropy of sigmoid(x) over all elements. Inference gives sigmoid(x)."""

    averages = True

    def forward(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def loss(self, x: Tensor, label: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(x, label.to(x.dtype))


@register_layer("kld")
class KullbackLeibler(Loss):
    """sum(label * log(label / x)) / batch, where x and the label are probabilities, as after a softmax."""

    averages = True

    def loss(self, x: Tensor, label: Tensor) -> Tensor:
        label = label.to(x.dtype)
        return (torch.xlogy(label, label) - label * (x + 1e-20).log()).sum() / x.shape[0]


@register_layer("constant_derivative")
class ConstantDerivative(Loss):
    """A loss of 1 whose derivative is 1 for every element. The label's values are ignored."""

    def loss(self, x: Tensor, label: Tensor) -> Tensor:
        return (x - x.detach()).sum() + 1


@register_layer("centroid_knn")
class CentroidKnn(Loss):
    """Outputs the negative distance to the mean of each class.

    In training, a batch with its one-hot labels is added to the means. The loss is 0.
    """

    num_class: Count

    examples = (Example((4,), num_class=3),)

    def weights(self, *inputs: Tensor) -> dict[str, Weight]:
        return {
            "centroids": Weight((self.num_class, inputs[0].shape[1:].numel()), "zeros", "state"),
            "counts": Weight((self.num_class,), "zeros", "state"),
        }

    def forward(self, x: Tensor, *, centroids: Tensor, counts: Tensor, training: bool) -> Tensor:  # type: ignore[override]
        distances = torch.linalg.vector_norm(x.flatten(1).unsqueeze(1) - centroids, dim=-1)
        # A class without samples has no mean yet, so it must not be the nearest.
        scores = (-distances).masked_fill(counts == 0, torch.finfo(distances.dtype).min)
        return scores[:, None, None] if self.four_axes else scores

    def loss(self, x: Tensor, label: Tensor, *, centroids: Tensor, counts: Tensor, training: bool) -> Tensor:
        if training:
            members = F.one_hot(label.flatten(1).argmax(1), self.num_class).to(x.dtype).T
            added = members.sum(1, keepdim=True)
            counts.add_(added.squeeze(1))
            centroids.add_((members @ x.detach().flatten(1) - added * centroids) / counts.clamp_min(1).unsqueeze(1))
        return x.sum() * 0

    def along(self, axis: int, *inputs: Tensor) -> Literal["mixed"]:
        return "mixed"
