"""The comparison with PyTorch can fail: each fault that is planted here must be caught."""

import importlib

import pytest
import torch
from fuzz.trials import Training, assert_trains_alike
from torch import nn

from nntorch import rewrites, step
from nntorch.ops.normalization import update_running
from planner import PlanError
from planner.lifespans import lifespans

WRONG_NUMBERS = "are not close"


class Model(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        shared = nn.Linear(8, 8, bias=False)
        super().__init__(nn.Linear(8, 8), nn.BatchNorm1d(8), shared, nn.Tanh(), shared)

    def forward(self, x):
        return super().forward(x).sin().mean()


def train():
    def make_batches(count):
        torch.manual_seed(0)
        return [[torch.randn(16, 8, dtype=torch.float64)] for _ in range(count)]

    assert_trains_alike(Model().double(), make_batches, Training("momentum", None, False, None, 1), None)


def test_a_second_batch_norm_update_is_caught(monkeypatch):
    def repeat(program):
        return program.with_calls(
            [*program.calls, *(c.with_args() for c in program.calls if c.kernel is update_running)]
        )

    train()
    monkeypatch.setattr(rewrites, "PASSES", (*rewrites.PASSES, repeat))
    with pytest.raises(AssertionError, match=r"(?s)are not close.*running_mean"):
        train()


def test_an_update_of_a_shared_weight_before_its_last_use_is_caught(monkeypatch):
    with_updates = step.with_updates

    def too_early(program, weights, *rest):
        """The last call that reads the shared weight, and all that follow from it, wait for its update."""
        _, shared, gradient = weights[-1]
        calls = list(with_updates(program, weights, *rest).calls)
        reader = next(c for c in reversed(program.calls) if any(r.storage is shared.storage for r in c.inputs))
        late, stale = [], {reader.out.storage}
        for call in calls:
            if call is reader or any(ref.storage in stale for ref in call.inputs):
                late.append(call)
                stale.update(ref.storage for ref in call.results)
        assert gradient.storage not in stale
        return program.with_calls([*(call for call in calls if call not in late), *late])

    monkeypatch.setattr(step, "with_updates", too_early)
    with pytest.raises(AssertionError, match=WRONG_NUMBERS):
        train()


@pytest.fixture
def short_lifespan(monkeypatch):
    def cut(steps, work):
        chains = lifespans(steps, work)
        saved = [chain[-1] for chain in chains if chain[-1].name == "3:output0"]
        for life in saved:
            life.stop -= 1
        return chains

    monkeypatch.setattr(importlib.import_module("planner.place"), "lifespans", cut)


@pytest.mark.usefixtures("short_lifespan")
def test_a_lifespan_one_step_short_is_caught_by_the_checker():
    with pytest.raises(PlanError, match="'3:output0'"):
        train()


@pytest.mark.usefixtures("short_lifespan")
def test_a_lifespan_one_step_short_is_caught_by_poison_without_the_checker(monkeypatch):
    monkeypatch.setattr("planner.search.check", lambda plan, work: None)
    with pytest.raises(AssertionError, match=WRONG_NUMBERS):
        train()
