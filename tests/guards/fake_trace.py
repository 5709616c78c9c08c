"""A stand-in for the tracer, so that the guards are tested on their own."""

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from nntorch.guards import watch


class Scripted(nn.Module):
    """A linear layer followed by `body(self, hidden)`."""

    def __init__(self, body, **attributes):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.body = body
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.body(self, self.linear(x)).sum()


def guard_of(model, *batch, loss_fn=None):
    batch = batch or (torch.ones(3, 4),)

    def run():
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            output = model(*map(mode.from_tensor, batch))
            return output if loss_fn is None else loss_fn(output)

    return watch(run, (model, loss_fn))[1]
