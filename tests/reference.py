"""Train a model twice from the same seed, through TrainStep and in plain PyTorch, and compare everything."""

import copy

import torch
from torch import nn

import nntorch


def adamw(parameters):
    # With the default epsilon, a gradient that is zero but for rounding moves its weight by the full rate.
    return torch.optim.AdamW(parameters, eps=1e-4)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9, weight_decay=0.01)


def moved(model, batch, device="cpu", dtype=torch.float64):
    return model.to(device, dtype), [t.to(device, dtype if t.is_floating_point() else None) for t in batch]


def random_state():
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]


def train_plainly(model, optimizer, batches, loss_fn=None, max_grad_norm=None, accumulate=1):
    losses = []
    for call, batch in enumerate(batches, 1):
        loss = model(*batch) if loss_fn is None else loss_fn(model(*batch[:-1]), batch[-1])
        (loss / accumulate).backward()
        losses.append(loss.detach())
        if call % accumulate == 0:
            if max_grad_norm is not None:
                nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
    return losses


def assert_same_training(
    model, batches, optimizer=adamw, *, tolerance=1e-10, budget=None, swap_dir=None, kind=nntorch.TrainStep, **options
):
    """Returns the step. A budget of "least" is the smallest that is not refused."""
    plain = copy.deepcopy(model)
    plain_optimizer, own = optimizer(plain.parameters()), optimizer(model.parameters())
    if budget == "least":
        budget = minimum_bytes(model, own, batches[0], kind, swap_dir=swap_dir, **options)
    step = kind(model, own, budget=budget, swap_dir=swap_dir, poison=True, **options)
    plain_batches = copy.deepcopy(batches)  # A forward may write to its input.
    torch.manual_seed(1)
    expected, expected_state = train_plainly(plain, plain_optimizer, plain_batches, **options), random_state()
    torch.manual_seed(1)
    losses = [step(*batch) for batch in batches]

    close = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(random_state(), expected_state, rtol=0, atol=0)
    torch.testing.assert_close(losses, expected, **close)
    torch.testing.assert_close(batches, plain_batches, **close, equal_nan=True)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), **close)
    torch.testing.assert_close(own.state_dict()["state"], plain_optimizer.state_dict()["state"], **close)
    return step


def minimum_bytes(model, optimizer, batch, kind=nntorch.TrainStep, **options):
    try:
        kind(model, optimizer, budget=1, **options).plan_for(*batch)
    except nntorch.BudgetError as error:
        return error.minimum_bytes
    raise AssertionError("A budget of one byte was accepted.")


def kernels(plan):
    return {kernel for step in plan.steps for kernel in step.kernel.split("+")}


class Function(nn.Module):
    """A model from a function of the input and of weights with the given shapes."""

    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, *inputs):
        result = self.function(*inputs, *self.weights)
        return result if result.ndim == 0 else (result * result.detach().cos()).mean()
