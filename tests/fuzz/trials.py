"""Random ways to train a model, each of which must give what plain PyTorch gives."""

import copy
import os
from functools import partial
from typing import NamedTuple

import torch
from hypothesis import HealthCheck, reject, settings
from hypothesis import strategies as st
from reference import assert_same_training, minimum_bytes, train_plainly
from torch import optim

import nntorch

#: float64 shows the smallest faults, but only float32 runs on the oneDNN kernels that real models get.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4}
OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.01),
    "momentum": partial(optim.SGD, lr=0.01, momentum=0.9, dampening=0.1, weight_decay=0.1),
    "nesterov": partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True, maximize=True),
    # With the default epsilon, a gradient that is zero but for rounding moves its weight by the full rate.
    "adamw": partial(optim.AdamW, lr=0.01, eps=1e-3),
    "amsgrad": partial(optim.Adam, lr=0.01, eps=1e-3, weight_decay=0.1, amsgrad=True),
    "rmsprop": partial(optim.RMSprop, lr=0.001, eps=1e-3),
}


class Training(NamedTuple):
    optimizer: str
    #: A number is the share of the way from the smallest plan to the one without a budget.
    budget: float | str | None
    swap: bool
    max_grad_norm: float | None
    accumulate: int


trainings = st.builds(
    Training,
    st.sampled_from(list(OPTIMIZERS)),
    st.sampled_from(["least", None, "min", "least", 0.2, 0.6]),
    st.sampled_from([False, False, True]),
    st.sampled_from([None, None, 0.1]),
    st.sampled_from([1, 1, 1, 2]),
)


def examples(count):
    """The same `count` examples at every run, or as many new ones as the variable NNTORCH_FUZZ asks for."""
    asked = int(os.environ.get("NNTORCH_FUZZ", 0))
    return settings(
        max_examples=asked or count,
        derandomize=not asked,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def assert_trains_alike(model, make_batches, training, folder):
    """`make_batches(count)` gives the same new tensors at every call."""
    optimizer, count = OPTIMIZERS[training.optimizer], 2 * training.accumulate
    options = {"max_grad_norm": training.max_grad_norm, "accumulate": training.accumulate}
    placed, budget = options | {"swap_dir": folder if training.swap else None}, training.budget
    tolerance = TOLERANCES[next(model.parameters()).dtype]
    if isinstance(budget, float):
        (batch,) = make_batches(1)
        least = minimum_bytes(model, optimizer(model.parameters()), batch, **placed)
        most = nntorch.TrainStep(model, optimizer(model.parameters()), **placed).plan_for(*batch).peak_bytes
        budget = int(least + budget * (most - least))
    try:
        step = assert_same_training(
            copy.deepcopy(model), make_batches(count), optimizer, tolerance=tolerance, budget=budget, **placed
        )
    except AssertionError:
        if _amplifies_rounding(model, partial(make_batches, count), optimizer, options, tolerance / 10):
            reject()
        raise
    assert not isinstance(step.budget, int) or step.plan.peak_bytes <= step.budget


def _amplifies_rounding(model, make_batches, optimizer, options, tolerance):
    """Whether PyTorch disagrees with itself when weights change in their last digits, as at a ReLU's kink."""

    def trained(ulps):
        twin = copy.deepcopy(model)
        for weight in twin.parameters():
            weight.data.mul_(1 + ulps * torch.finfo(weight.dtype).eps * torch.randn_like(weight))
        own, batches = optimizer(twin.parameters()), make_batches()
        torch.manual_seed(1)
        return train_plainly(twin, own, batches, **options), twin.state_dict(), own.state_dict()["state"]

    try:
        for _ in range(4):
            torch.testing.assert_close(trained(4), trained(0), rtol=tolerance, atol=tolerance)
    except AssertionError:
        return True
    return False
