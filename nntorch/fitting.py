"""The largest batch that fits a budget."""

from bisect import bisect_left
from typing import Any

import torch
from torch import Tensor

from nntorch.errors import BudgetError
from nntorch.step import TrainStep
from nntorch.trace.batch import take_apart

_LIMIT = 1 << 24


def largest_batch(step: TrainStep, *args: Any, **kwargs: Any) -> int:
    """The largest size of axis 0 at which the step's budget holds, for a batch otherwise like this one.

    Nothing runs and nothing large is allocated. Raises BudgetError if not even the smallest batch fits.
    """
    if not isinstance(step.budget, int):
        raise ValueError(f"The step's budget is {step.budget!r}. Give it one in bytes to find the batch that fits.")
    tensors, shape = take_apart((args, kwargs))
    given = next((len(tensor) for tensor in tensors if tensor.ndim), None)
    if given is None:
        raise ValueError("The batch has no tensor with an axis to grow.")
    refusals: list[BudgetError] = []

    def resized(tensor: Tensor, size: int) -> Tensor:
        sizes = (size, *tensor.shape[1:]) if tensor.ndim and len(tensor) == given else tensor.shape
        return torch.empty(sizes, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)

    def too_large(size: int) -> bool:
        new_args, new_kwargs = shape.fill([resized(tensor, size) for tensor in tensors])
        try:
            step.plan_for(*new_args, **new_kwargs)
        except BudgetError as error:
            refusals.append(error)
            return True
        return False

    fits, size = 0, given
    while size <= _LIMIT and not too_large(size):
        fits, size = size, size * 4
    try:
        fits += bisect_left(range(fits + 1, min(size, _LIMIT + 1)), True, key=too_large)
    except ValueError:  # Batch norm refuses a single sample, and nothing larger fits.
        fits = 0
    if not fits:
        raise refusals[-1]
    return fits
