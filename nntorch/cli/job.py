"""What the command line asks for, and the model, batch and loss that it turns into."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_leaves, tree_map_only

DEFAULT_BATCH_SIZE = 8
MAX_ELEMENTS = 2**40


@dataclass(frozen=True)
class Input:
    """One input of the model, without the batch axis."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    @classmethod
    def parse(cls, text: str) -> "Input":
        """From text such as "3x224x224" or "128:int64"."""
        sizes, _, type_name = text.partition(":")
        parts = sizes.replace(",", "x").split("x")
        dtype = getattr(torch, type_name or "float32", None)
        if not isinstance(dtype, torch.dtype) or not all(part.strip().isdecimal() and int(part) for part in parts):
            raise ValueError(f"--input is {text!r}, but it must be like 3x224x224 or 128:int64, without the batch.")
        return cls(tuple(map(int, parts)), dtype)


@dataclass(frozen=True)
class Job:
    """`TrainStep(model, optimizer, loss_fn)(*args, **kwargs)` trains it."""

    model: nn.Module
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    loss_fn: Callable[..., Any] | None = None
    #: The one that the model's file names, if any.
    optimizer: torch.optim.Optimizer | None = None
    #: The loss, in words, if the model has none and one was chosen for it.
    assumed_loss: str = ""

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    def with_batch_size(self, size: int) -> "Job":
        """Tensors whose first axis is as long as the first tensor's get `size` rows, repeating those they have."""
        if not self.tensors or not self.tensors[0].dim():
            raise ValueError("The batch has no tensor with a batch axis, so its size cannot be changed.")
        rows = len(self.tensors[0])

        def resized(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] != (rows,):
                return tensor
            check_size((size, *tensor.shape[1:]))
            return tensor[torch.arange(size, device=tensor.device) % rows]

        return self._map(resized)

    def in_precision(self, dtype: torch.dtype) -> "Job":
        self.model.to(dtype)
        return self._map(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Job":
        args, kwargs = tree_map_only(Tensor, change, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"An input of shape {tuple(shape)} is past the limit of 2**40 elements.")


def example(spec: Input, batch_size: int | None) -> Tensor:
    """Random numbers, or zeros for whole numbers, which are valid as tokens and as labels."""
    check_size(shape := (batch_size or DEFAULT_BATCH_SIZE, *spec.shape))
    return (torch.randn if spec.dtype.is_floating_point else torch.zeros)(shape, dtype=spec.dtype)


def with_loss(job: Job) -> Job:
    """The job itself if its model returns a loss. Otherwise a loss on the first output, and a target for it."""
    # On the meta device the output's shape costs nothing, wherever the model is.
    tensors = dict(chain(job.model.named_parameters(), job.model.named_buffers()))
    with torch.no_grad(), torch.device("meta"):
        returned = functional_call(job.model, *tree_map_only(Tensor, _on_meta, (tensors, job.args, job.kwargs)))
    if (returned.get("loss") if isinstance(returned, Mapping) else getattr(returned, "loss", None)) is not None:
        return job
    output = _first_output(returned)
    if output.dim() == 0:
        return job
    if output.dim() in (2, 3) and output.shape[-1] > 1:
        name, loss_fn, target = "cross-entropy", _cross_entropy, torch.zeros(output.shape[:-1], dtype=torch.int64)
    else:
        name, loss_fn, target = "mean squared error", _squared_error, torch.zeros(output.shape, dtype=output.dtype)
    return replace(job, args=(*job.args, target), loss_fn=loss_fn, assumed_loss=name)


def _on_meta(tensor: Tensor) -> Tensor:
    return tensor.to("meta")


def _first_output(returned: Any) -> Tensor:
    for leaf in tree_leaves(returned):
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            return leaf
    raise ValueError(f"The model returns a {type(returned).__name__} with no floating-point tensor to train on.")


def _cross_entropy(returned: Any, target: Tensor) -> Tensor:
    return nn.functional.cross_entropy(_first_output(returned).flatten(end_dim=-2), target.flatten())


def _squared_error(returned: Any, target: Tensor) -> Tensor:
    return nn.functional.mse_loss(_first_output(returned), target)


def optimizer_named(name: str) -> Callable[..., torch.optim.Optimizer]:
    known: dict[str, Callable[..., torch.optim.Optimizer]] = {
        kind.__name__.lower(): kind
        for kind in vars(torch.optim).values()
        if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer
    }
    known["momentum"] = partial(torch.optim.SGD, momentum=0.9)
    if name.lower() not in known:
        raise ValueError(f"There is no optimizer {name!r}. Choose from: {', '.join(sorted(known))}.")
    return known[name.lower()]
