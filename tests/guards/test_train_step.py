"""Whatever changes between steps, TrainStep gives what plain PyTorch gives."""

import copy
import logging
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from guards.fake_trace import Scripted
from torch import nn
from torch.nn.utils import parametrizations, prune

from benchmarks.workloads import build
from nntorch import LayerNode, Network, TraceError, TrainStep
from nntorch.trace.batch import Batch
from nntorch.trace.step import trace_step


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.3), nn.Linear(6, 3))
        self.config = SimpleNamespace(scales=[1.0])
        self.offset = torch.zeros(3, dtype=torch.float64)

    def forward(self, x):
        return self.layers(x) * self.config.scales[0] + self.offset


class Training:
    """A model, its optimizer and its loss, stepped by nntorch or by the plain loop."""

    def __init__(self, make, planned):
        torch.manual_seed(0)
        self.model = make().double()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.weight = 1.0
        self.step = TrainStep(self.model, self.optimizer, self.loss, poison=True) if planned else self.plain_step
        self.losses = []

    def loss(self, output, target):
        return self.weight * (output - target).square().mean()

    def plain_step(self, x, y):
        self.optimizer.zero_grad()
        loss = self.loss(self.model(x), y)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def run(self, steps):
        for _ in range(steps):
            self.losses.append(self.step(torch.randn(8, 4).double(), torch.randn(8, 3).double()))


def compare(make, *changes):
    """Two steps, then two more after each change. Returns the planned and the plain training."""
    pair = []
    for planned in (True, False):
        pair.append(training := Training(make, planned))
        training.run(2)
        for change in changes:
            change(training)
            training.run(2)
    torch.testing.assert_close(*((t.losses, t.model.state_dict()) for t in pair), rtol=1e-7, atol=1e-8)
    return pair


def replace_layer(t):
    t.model.layers[4] = nn.Linear(6, 3).double()
    t.optimizer.add_param_group({"params": t.model.layers[4].parameters()})


def reload_optimizer(t):
    saved = copy.deepcopy(t.optimizer.state_dict())
    for state in saved["state"].values():
        state["exp_avg"].neg_()
    t.optimizer.load_state_dict(saved)


def add_hook(register, function):
    return lambda t: setattr(t, "handle", register(t.model.layers)(function)), lambda t: t.handle.remove()


CHANGES = {
    "requires_grad": (lambda t: t.model.layers[0].requires_grad_(False), lambda t: t.model.requires_grad_(True)),
    "train mode": (lambda t: t.model.eval(), lambda t: t.model.train()),
    "train mode of one layer": (lambda t: t.model.layers[1].eval(),),
    "dropout rate": (lambda t: setattr(t.model.layers[3], "p", 0.6),),
    "momentum": (lambda t: setattr(t.model.layers[1], "momentum", 0.5),),
    "list in a config": (lambda t: t.model.config.scales.insert(0, 3.0),),
    "tensor attribute": (lambda t: t.model.offset.add_(1), lambda t: setattr(t.model, "offset", t.model.offset * 3)),
    "attribute of the loss": (lambda t: setattr(t, "weight", 0.25),),
    "added layer": (lambda t: t.model.layers.append(nn.Sigmoid()),),
    "removed layer": (lambda t: t.model.layers.pop(2),),
    "replaced layer": (replace_layer,),
    "patched forward": (lambda t: setattr(t.model.layers[2], "forward", F.silu),),
    "forward hook": add_hook(lambda layers: layers[2].register_forward_hook, lambda m, x, y: y * 2),
    "pre-hook": add_hook(lambda layers: layers[2].register_forward_pre_hook, lambda m, x: x[0] + 1),
    "backward hook": add_hook(lambda layers: layers[2].register_full_backward_hook, lambda m, dx, dy: (-dx[0],)),
    "gradient hook": add_hook(lambda layers: layers[4].weight.register_hook, torch.neg),
    "weight in place": (lambda t: t.model.layers[4].weight.data.mul_(2),),
    "weight data": (lambda t: setattr(t.model.layers[4].weight, "data", torch.randn(3, 6).double()),),
    "weight strides": (lambda t: setattr(t.model.layers[4].weight, "data", torch.randn(6, 3).double().t()),),
    "replaced buffer": (lambda t: setattr(t.model.layers[1], "running_mean", torch.ones(6).double()),),
    "parametrization": (lambda t: parametrizations.spectral_norm(t.model.layers[4]),),
    "pruning": (lambda t: prune.l1_unstructured(t.model.layers[4], "weight", 0.5),),
    "optimizer state loaded": (reload_optimizer,),
    "optimizer state cleared": (lambda t: t.optimizer.state.clear(),),
    "learning rate": (lambda t: t.optimizer.param_groups[0].update(lr=0.1),),
}


@pytest.mark.parametrize("changes", CHANGES.values(), ids=CHANGES)
def test_a_change_between_steps(changes):
    compare(Net, *changes)


def test_a_network_follows_its_nodes():
    def make():
        nodes = [LayerNode("input", input_shape=(4,)), LayerNode("fully_connected", name="hidden", unit=6)]
        nodes += [LayerNode("dropout", name="drop", dropout_rate=0.2), LayerNode("fully_connected", unit=3)]
        return Network(nodes)

    compare(make, lambda t: t.model.set_properties("drop", dropout_rate=0.6), lambda t: t.model.eval())


def test_plans_are_reused_when_the_state_returns(caplog):
    training = Training(Net, planned=True)
    with caplog.at_level(logging.INFO, "nntorch"):
        for mode in (True, False, True, False):
            training.model.train(mode)
            training.model.epoch = len(training.losses)
            training.run(1)
    (record,) = caplog.records
    assert "training changed from True to False" in record.message


class InitializedByData(nn.Module):
    """Sets its scale from the first batch, fills a cache, and notes each batch's shape."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)
        self.register_buffer("scale", torch.ones(3))
        self.ready, self.table = False, None

    def forward(self, x):
        self.last_shape = x.shape
        hidden = self.linear(x)
        if not self.ready:
            self.scale.copy_(hidden.detach().std(0))
            self.ready = True
        if self.table is None:
            self.table = torch.arange(3, dtype=x.dtype).cos()
        return hidden / self.scale + self.table


def test_work_for_the_first_call_is_done_once():
    planned, plain = (training.model for training in compare(InitializedByData, lambda t: None))
    assert (planned.ready, planned.last_shape) == (True, (8, 4)) and torch.equal(planned.table, plain.table)


def test_a_cache_that_is_reset_is_filled_afresh():
    def reset(t):
        t.model.table.zero_()
        t.model.ready, t.model.table = False, None

    compare(InitializedByData, reset)


def test_planning_alone_does_not_use_up_the_first_call():
    training = Training(InitializedByData, planned=True)
    training.step.plan_for(torch.ones(8, 4).double(), torch.ones(8, 3).double())
    assert (training.model.ready, training.model.table) == (False, None)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("derive", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_hooks_that_rebind_the_weight(derive):
    compare(lambda: derive(nn.Linear(4, 3).double()), lambda t: t.model.eval())


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: x * random.random(),
        lambda m, x: m.seen.append(1) or x,
        lambda m, x: setattr(m, "seen", x) or x,
        lambda m, x: x * x.sum().item(),
    ],
    ids=["random", "append", "store", "float"],
)
def test_a_refusal_points_at_the_line_and_changes_no_weight(body):
    model = Scripted(body, seen=[])
    nn.init.constant_(model.linear.weight, -1)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(TraceError, match=f"{__file__}:{body.__code__.co_firstlineno}"):
        TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1))(torch.ones(3, 4))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.seen == []


@pytest.mark.parametrize("name", ["small-lstm", "small-gpt2", "small-llama-lora"])
def test_a_stock_model_keeps_its_trace_until_it_changes(name):
    model, batch = build(name)
    guard = trace_step(model, None, list(model.parameters()), Batch(batch, {})).guard
    guard.commit()
    model(*batch).backward()
    assert guard.holds()
    model.eval()
    assert not guard.holds()
    model.train()
    assert guard.holds()


def test_an_op_outside_the_users_code_is_not_blamed_on_the_caller_of_the_step():
    model = nn.Sequential(nn.Linear(4, 3))
    trace = trace_step(model, F.mse_loss, list(model.parameters()), Batch((torch.ones(2, 4), torch.ones(2, 3)), {}))
    assert {call.origin.source for call in trace.program.calls} == {""}
