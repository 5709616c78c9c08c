"""How an optimizer updates one weight, so that this can happen during the backward and a tile at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Group = Mapping[str, Any]


class Rule(ABC):
    """The arithmetic of an optimizer's `step`, for optimizers in which each element's update stands alone."""

    #: Whether the optimizer counts each weight's updates in `state["step"]`.
    counts = False
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float64)

    def supports(self, group: Group) -> bool:
        return not group.get("differentiable")

    @abstractmethod
    def moments(self, group: Group) -> tuple[str, ...]:
        """The keys of the state tensors that are shaped like the weight. They start as zeros."""

    @abstractmethod
    def update(
        self, group: Group, weight: Tensor, grad: Tensor, moments: list[Tensor], step: Tensor, first: bool
    ) -> None:
        """All tensors are dense and laid out alike. `step` includes this update; `first` says the moments are new."""


RULES: dict[type, Rule] = {}


def rule_for(*optimizers: type) -> Callable[[type[Rule]], type[Rule]]:
    """Register a rule for exactly these classes. A subclass may step differently, so it does not inherit one."""

    def register(rule: type[Rule]) -> type[Rule]:
        RULES.update(dict.fromkeys(optimizers, rule()))
        return rule

    return register


@rule_for(torch.optim.SGD)
class SgdRule(Rule):
    def moments(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def update(
        self, group: Group, weight: Tensor, grad: Tensor, moments: list[Tensor], step: Tensor, first: bool
    ) -> None:
        torch._fused_sgd_(
            [weight],
            [grad],
            moments,
            weight_decay=group["weight_decay"],
            momentum=group["momentum"],
            lr=group["lr"],
            dampening=group["dampening"],
            nesterov=group["nesterov"],
            maximize=group["maximize"],
            is_first_step=first,
        )


@rule_for(torch.optim.Adam, torch.optim.AdamW)
class AdamRule(Rule):
    counts = True
    dtypes = (torch.float32, torch.float64, torch.bfloat16)

    def moments(self, group: Group) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if group["amsgrad"] else ("exp_avg", "exp_avg_sq")

    def update(
        self, group: Group, weight: Tensor, grad: Tensor, moments: list[Tensor], step: Tensor, first: bool
    ) -> None:
        (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
            [weight],
            [grad],
            moments[:1],
            moments[1:2],
            moments[2:],
            [step],
            lr=group["lr"],
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )
