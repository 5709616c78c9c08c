"""Loss scaling for 16-bit training: an overflow stops the backward pass before any gradient leaves it."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")

#: This many steps in a row without an overflow double the scale.
GROWTH_INTERVAL = 2000
SMALLEST_SCALE, LARGEST_SCALE = 2.0**-14, 2.0**24


class GradientOverflow(FloatingPointError):
    """A scaled gradient is not finite. No weight has received any part of it."""


@torch.library.custom_op("nntorch::unscale", mutates_args=())
def unscale(norms: Tensor, scale: Tensor) -> Tensor:
    """1 / scale. An op of its own, so that a plan can run the check and every update waits for it."""
    if not norms.isfinite().all():
        raise GradientOverflow(
            f"A gradient overflowed at the loss scale {scale.item():g}. TrainStep then lowers the scale and repeats "
            "the step; in your own loop, run forward and backward inside network.repeat_on_overflow(...)."
        )
    return scale.reciprocal()


@unscale.register_fake
def _(norms: Tensor, scale: Tensor) -> Tensor:
    return torch.empty_like(scale)


class ScaleGradient(torch.autograd.Function):
    """The identity, whose backward multiplies by `scale`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.scale = scale
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else grad * ctx.scale, None


class LossScaler(nn.Module):
    """The current scale, and the steps since it changed. Both are buffers, so checkpoints hold them."""

    scale: Tensor
    good_steps: Tensor

    def __init__(self, scale: float, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("scale", torch.tensor(scale, device=device))
        self.register_buffer("good_steps", torch.tensor(0, device=device))

    def repeat(self, attempt: Callable[[], T], state: Iterable[Tensor]) -> T:
        """Call `attempt` until it does not overflow, each time from the same `state` and random draws."""
        device, start = self.scale.device, float(self.scale)
        saved = [(tensor, tensor.clone()) for tensor in state]
        generator = torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
        draws, scale = generator.get_state(), start
        while True:
            try:
                result = attempt()
                break
            except GradientOverflow:
                for tensor, before in saved:
                    tensor.copy_(before)
                generator.set_state(draws)
            if (scale := scale / 2) < SMALLEST_SCALE:
                self.scale.fill_(start)
                raise FloatingPointError(
                    f"The gradients are not finite at any loss scale from {start:g} down, so the forward pass "
                    "overflows or the batch holds NaN. Nothing was changed. Scale the inputs, or use BF16 or FP32."
                )
            self.scale.fill_(scale)
            self.good_steps.zero_()
        if self.good_steps.add_(1) >= GROWTH_INTERVAL:
            self.scale.fill_(min(2 * scale, LARGEST_SCALE))
            self.good_steps.zero_()
        return result
