"""Run one script on a model, plain and compiled, and compare all that it can see."""

import copy
from functools import partial

import torch
from torch import nn

import nntorch

DEVICE = "cpu"


def small_net():
    """It has buffers and random draws, which are what a second run of a forward would get wrong."""
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(0.3), nn.Linear(8, 3)).to(DEVICE)


class Module(nn.Module):
    """Three layers and any forward: `Module(lambda self, x: self.a(x))`."""

    def __init__(self, forward):
        super().__init__()
        self.trunk, self.a, self.b = small_net()[:4], nn.Linear(8, 3), nn.Linear(8, 3)
        self.function = forward
        self.to(DEVICE)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def two_heads():
    def forward(self, x):
        hidden = self.trunk(x)
        return {"a": self.a(hidden), "b": self.b(hidden).tanh(), "hidden": hidden, "best": hidden.argmax(1)}

    return Module(forward)


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def data(count=5):
    return randn(count, 6)


def outcome(script, model, wrap):
    model = copy.deepcopy(model)
    torch.manual_seed(1)
    returned = script(wrap(model))
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    draws = torch.rand(3), randn(3)
    return {"returned": returned, "state": model.state_dict(), "gradients": gradients, "next draws": draws}


def assert_same(script, build=small_net, tolerance=2e-5, wrap=None, **options):
    torch.manual_seed(0)
    model = build().to(DEVICE)
    found = outcome(script, model, wrap or partial(nntorch.compile, poison=True, **options))
    torch.testing.assert_close(found, outcome(script, model, lambda plain: plain), rtol=tolerance, atol=tolerance)


def train(model, steps=3, loss=lambda model: model(data()).square().mean(), optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss(model))
        losses[-1].backward()
        optimizer.step()
    return losses
