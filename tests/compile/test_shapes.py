"""Batches of many shapes."""

import gc
from functools import partial

import pytest
import torch
from compile.scripts import Module, assert_same, data, randn, small_net, train
from compile.test_values import compare, loss_of
from torch import nn

import nntorch
from nntorch.runtime import session
from nntorch.runtime.admission import Admission
from nntorch.runtime.runner import Runner
from planner.pool import Pool

pytestmark = pytest.mark.usefixtures("either_device")


def over_positions(self, x):
    return loss_of(self, x.flatten(0, 1))


@pytest.mark.parametrize("interface", ["TrainStep", "compile"])
def test_lengths_that_change_at_every_step(interface):
    lengths = [2, 3, 4, 5, 2, 6, 3, *[4] * 17, 2]
    compare(interface, over_positions, lambda model, step: [step(randn(3, n, 6)) for n in lengths])


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad])
def test_planned_and_plain_steps_share_optimizer_state_accumulation_and_clipping(kind):
    def script(model, planned):
        optimizer = kind(model.parameters(), lr=0.01)
        step = nntorch.TrainStep(model, optimizer, max_grad_norm=0.1, accumulate=2)
        for number, length in enumerate([2, 3, 4, 2, 2, 5, 6, 7], 1):
            x = randn(3, length, 6).double()
            if planned:
                step(x)
                continue
            (model(x) / 2).backward()
            if number % 2 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()

    planned = iter([True, False])
    assert_same(lambda model: script(model, next(planned)), lambda: Module(over_positions).double(), wrap=lambda m: m)


def test_a_short_last_batch_gets_a_plan():
    def script(model):
        return [train(model, 1, lambda model, n=n: model(data(n)).square().mean()) for n in (8, 8, 3, 8)]

    assert_same(script)
    model = nntorch.compile(small_net())
    for count in (8, 5, 3):
        model(data(count))
        assert model.plan.tensors["input0"].shape == (count, 6)


def test_plans_get_rarer_as_shapes_go_on_changing():
    admission, shapes = Admission(), [((8, length),) for length in range(16, 257)]
    assert sum(map(admission.admits, shapes)) == 2
    for _ in range(63):
        planned = sum(map(admission.admits, shapes))
    assert planned == 5


def test_with_a_budget_every_shape_is_planned_and_old_plans_go(monkeypatch):
    def count(kind):
        gc.collect()
        return sum(type(each) is kind for each in gc.get_objects())

    monkeypatch.setattr(session, "_MAX_PLANS", 3)
    model, kept = nntorch.compile(Module(over_positions), budget="1GiB"), []
    for length in range(2, 10):
        kept += train(model, 1, partial(lambda length, model: model(randn(3, length, 6)), length))
        assert model.plan.tensors["input0"].shape == (3, length, 6)
    assert (count(Pool), count(Runner)) == (1, 1)
    assert count(nntorch.compiled.engine.Forward) <= 3
    nntorch.compiled.release(model)
    assert count(Pool) == 0
