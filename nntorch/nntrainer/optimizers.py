"""nntrainer's optimizers. Its sgd, and its adam with `torch_ref`, are torch's own."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from nntorch.layers.properties import NonNegative, Positive, Rate, real
from nntorch.updates.rules import AdamRule, Group, rule_for

MOMENTS = ("exp_avg", "exp_avg_sq")
Beta = Annotated[float, partial(real, low=0, high=1 - 1e-7)]


class Adam(Optimizer):
    """w *= 1 - lr * weight_decay, then w -= lr * sqrt(c2) / c1 * m / (sqrt(v) + eps), with c = 1 - beta ** step.

    That is nntrainer's adam, and with a `weight_decay` its adamw. torch adds eps after dividing v by c2 instead.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-7,
        weight_decay: float = 0.0,
    ) -> None:
        if min(lr, eps, weight_decay, *betas) < 0 or max(betas) >= 1:
            raise ValueError("lr, eps and weight_decay must be at least 0, and each beta at least 0 and below 1.")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._update(group, weight, weight.grad)
        return loss

    def _update(self, group: Group, weight: Tensor, grad: Tensor) -> None:
        state, (beta1, beta2) = self.state[weight], group["betas"]
        if not state:
            state.update({key: torch.zeros_like(weight) for key in MOMENTS}, step=torch.tensor(0.0))
        step = float(state["step"].add_(1))
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        rate = group["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        weight.mul_(1 - group["lr"] * group["weight_decay"]).addcdiv_(
            mean, square.sqrt().add_(group["eps"]), value=-rate
        )


@rule_for(Adam)
class _AdamRule(AdamRule):
    """torch's fused AdamW, with the eps that makes the two formulas one."""

    def moments(self, group: Group) -> tuple[str, ...]:
        return MOMENTS

    def update(
        self, group: Group, weight: Tensor, grad: Tensor, moments: list[Tensor], step: Tensor, first: bool
    ) -> None:
        eps = group["eps"] / math.sqrt(1 - group["betas"][1] ** float(step))
        as_torch = {**group, "eps": eps, "decoupled_weight_decay": True, "amsgrad": False, "maximize": False}
        super().update(as_torch, weight, grad, moments, step, first)


@dataclass(frozen=True)
class SgdKeys:
    """The keys of an [optimizer] section."""

    learning_rate: NonNegative = 1e-4
    decay_rate: Rate | None = None
    decay_steps: Positive | None = None

    def create(self, params: ParamsT) -> Optimizer:
        return torch.optim.SGD(params, self.learning_rate)


@dataclass(frozen=True)
class AdamKeys(SgdKeys):
    learning_rate: NonNegative = 1e-3
    beta1: Beta = 0.9
    beta2: Beta = 0.999
    epsilon: NonNegative = 1e-7
    torch_ref: bool = False

    def create(self, params: ParamsT) -> Optimizer:
        cls = torch.optim.Adam if self.torch_ref else Adam
        return cls(params, self.learning_rate, (self.beta1, self.beta2), self.epsilon)


@dataclass(frozen=True)
class AdamWKeys(AdamKeys):
    epsilon: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0

    def create(self, params: ParamsT) -> Optimizer:
        return Adam(params, self.learning_rate, (self.beta1, self.beta2), self.epsilon, self.weight_decay)


OPTIMIZERS: dict[str, type[SgdKeys]] = {"sgd": SgdKeys, "adam": AdamKeys, "adamw": AdamWKeys}


def optimizer_keys(optimizer: Optimizer) -> dict[str, Any] | None:
    """The [optimizer] section that makes an optimizer like this one, if there is one."""
    group = optimizer.param_groups[0]
    if len(optimizer.param_groups) > 1 or any(group.get(key) for key in ("momentum", "amsgrad", "maximize")):
        return None
    rate, decay = {"learning_rate": float(group["lr"])}, group.get("weight_decay")
    if type(optimizer) is torch.optim.SGD and not decay:
        return {"type": "sgd", **rate}
    if type(optimizer) not in (Adam, torch.optim.Adam, torch.optim.AdamW):
        return None
    keys = {"type": "adam", **rate, "beta1": group["betas"][0], "beta2": group["betas"][1], "epsilon": group["eps"]}
    if type(optimizer) is not Adam:
        return None if decay else keys | {"torch_ref": True}
    return keys | {"type": "adamw", "weight_decay": decay} if decay else keys
