"""Random ways to train a model, each of which must give what plain PyTorch gives."""

import copy
import math
import os
from functools import partial, wraps
from typing import NamedTuple

import torch
from hypothesis import HealthCheck, reject, settings
from hypothesis import strategies as st
from hypothesis.errors import UnsatisfiedAssumption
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
    #: A number is a multiple of the smallest plan's peak.
    budget: float | str | None
    swap: bool
    max_grad_norm: float | None
    accumulate: int
    compiled: bool = False


trainings = st.builds(
    Training,
    st.sampled_from(list(OPTIMIZERS)),
    st.sampled_from(["least", None, "min", "least", "min", 1.1]),
    st.sampled_from([False, False, True]),
    st.sampled_from([None, None, 0.1]),
    st.sampled_from([1, 1, 1, 2]),
    st.sampled_from([False, False, False, True]),
)


class OwnLoop:
    """A user's loop around `nntorch.compile`, with the interface of a TrainStep."""

    def __init__(self, model, optimizer, *, max_grad_norm, accumulate, **placed):
        self.model, self.optimizer = nntorch.compile(model, **placed), optimizer
        self.max_grad_norm, self.accumulate, self.calls = max_grad_norm, accumulate, 0

    @property
    def plan(self):
        return self.model.plan

    def plan_for(self, *batch):
        """Only asked under a budget that is refused, so nothing runs."""
        self.model(*batch)

    def __call__(self, *batch):
        loss = self.model(*batch)
        (loss / self.accumulate).backward()
        self.calls += 1
        if self.calls % self.accumulate == 0:
            if self.max_grad_norm is not None:
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.max_grad_norm)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.detach()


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


def tallied(check):
    """If NNTORCH_FUZZ_LOG names a file, each example adds a line to it, and a failure does not end the run."""
    if not (path := os.environ.get("NNTORCH_FUZZ_LOG")):
        return check

    @wraps(check)
    def logged(folder, *example):
        try:
            outcome = check(folder, *example) or "passed"
        except UnsatisfiedAssumption:
            outcome = "unstable"
        except Exception as error:
            outcome = f"failed {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        with open(path, "a") as log:
            print(outcome, os.environ["PYTEST_CURRENT_TEST"].split()[0], repr(example), sep="\t", file=log)

    return logged


def assert_trains_alike(model, make_batches, training, folder):
    """`make_batches(count)` gives the same new tensors at every call."""
    optimizer, count = OPTIMIZERS[training.optimizer], 2 * training.accumulate
    options = {"max_grad_norm": training.max_grad_norm, "accumulate": training.accumulate}
    placed, budget = options | {"swap_dir": folder if training.swap else None}, training.budget
    kind = OwnLoop if training.compiled else nntorch.TrainStep
    tolerance = TOLERANCES[next(model.parameters()).dtype]
    if isinstance(budget, float):
        (batch,) = make_batches(1)
        budget = int(budget * minimum_bytes(model, optimizer(model.parameters()), batch, kind, **placed))
    try:
        step = assert_same_training(
            copy.deepcopy(model),
            make_batches(count),
            optimizer,
            tolerance=tolerance,
            budget=budget,
            kind=kind,
            **placed,
        )
    except AssertionError:
        if _amplifies_rounding(model, partial(make_batches, count), optimizer, options, tolerance / 10):
            reject()
        raise
    assert step.plan.peak_bytes <= (budget if isinstance(budget, int) else step.plan.budget or math.inf)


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
