"""Clipping, regularizers, decay and loss scaling, as part of the backward pass.

Each weight passes through identity functions whose backward changes its gradient, so these hold under any optimizer,
and a trace sees ordinary ops. A function also returns a zero that is added to the loss: its gradient is the factor
that the caller put on the loss (1/n when accumulating), which must scale the decay and the clipping limit too.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nntorch.network.node import LayerNode
from nntorch.network.scaling import unscale
from nntorch.partition.team import Team


@dataclass(frozen=True)
class Rule:
    """What happens to the gradient of the weight `name` of `node`, in this order: clipping, then l2 and decay."""

    node: LayerNode
    name: str
    limit: float
    l2: float
    decay: float


def find_rules(nodes: Iterable[LayerNode], scaled: bool) -> dict[str, dict[str, Rule]]:
    """Rules by node and weight. A shared weight has one: its source's decay, and the lowest limit of its users."""
    uses = [(node, name, node.owner(name)) for node in nodes for name in node.weight_names()]
    limits: dict[tuple[LayerNode, str], float] = {}
    for node, _, held in uses:
        limits[held] = min(limits.get(held, math.inf), node.spec.clip_grad_by_norm or math.inf)
    rules: dict[str, dict[str, Rule]] = {}
    for node, name, (holder, key) in uses:
        weight = holder.declared.get(key)
        rule = Rule(holder, key, limits[holder, key], *((weight.l2, weight.decay) if weight else (0.0, 0.0)))
        if scaled or rule.limit < math.inf or rule.l2 or rule.decay:
            rules.setdefault(node.spec.id, {})[name] = rule
    return rules


class _Decay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, rate: float) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(weight)
        ctx.rate = rate
        return weight.detach(), weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, factor: Tensor | None) -> tuple[Tensor | None, None]:
        (weight,) = ctx.saved_tensors
        if grad is None:
            return None, None
        if factor is None:
            return grad.add(weight, alpha=ctx.rate), None
        return grad.addcmul(weight, factor, value=ctx.rate), None


class _Joint(torch.autograd.Function):
    """Waits for the gradients of all its weights, checks and unscales them, and clips them by their joint norm."""

    @staticmethod
    def forward(
        ctx: Any, rules: list[Rule], scale: Tensor | None, team: Team | None, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.limits, ctx.scale, ctx.team = [rule.limit for rule in rules], scale, team
        ctx.divided = [rule.name in rule.node.parts for rule in rules]
        return (weights[0].new_zeros(()), *(weight.detach() for weight in weights))

    @staticmethod
    def backward(ctx: Any, factor: Tensor | None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        norms = [(limit, grad.norm()) for limit, grad in zip(ctx.limits, grads, strict=True) if grad is not None]
        if not norms:
            return (None, None, None, *grads)
        if ctx.team is not None:
            divided = [cut for cut, grad in zip(ctx.divided, grads, strict=True) if grad is not None]
            whole = ctx.team.whole_norms([norm for _, norm in norms], divided).unbind()
            norms = [(limit, norm) for (limit, _), norm in zip(norms, whole, strict=True)]
        inverse = 1.0 if ctx.scale is None else unscale(torch.stack([norm for _, norm in norms]), ctx.scale)
        multipliers = {math.inf: inverse}
        if clipped := [norm for limit, norm in norms if limit < math.inf]:
            joint = torch.stack(clipped).norm() * inverse
            joint = (joint if factor is None else joint / factor.abs().clamp_min(1e-30)) + 1e-6
            for limit in dict.fromkeys(limit for limit, _ in norms if limit < math.inf):
                multipliers[limit] = (limit / joint).clamp_max(1) * inverse
        scaled = (None if g is None else g * multipliers[limit] for limit, g in zip(ctx.limits, grads, strict=True))
        return (None, None, None, *scaled)


class Treatment:
    """The stand-ins for the weights during one forward pass."""

    def __init__(self, rules: Mapping[str, Mapping[str, Rule]], scale: Tensor | None, team: Team | None) -> None:
        self.rules, self.team = rules, team
        self.stand_ins: dict[int, Tensor] = {}
        self.zeros: list[Tensor] = []
        # By identity, since one module may be wrapped by two nodes.
        stored = ((rule, rule.node.stored(rule.name)) for own in rules.values() for rule in own.values())
        self.trained = {id(weight): (rule, weight) for rule, weight in stored if weight.requires_grad}
        joint = {key: rule for key, (rule, _) in self.trained.items() if scale is not None or rule.limit < math.inf}
        if joint and torch.is_grad_enabled():
            zero, *outputs = _Joint.apply([*joint.values()], scale, team, *map(self._decayed, joint))
            self.zeros.append(zero)
            self.stand_ins.update(zip(joint, outputs, strict=True))

    def _decayed(self, key: int) -> Tensor:
        rule, weight = self.trained[key]
        if rule.l2 + rule.decay:
            weight, zero = _Decay.apply(weight, rule.l2 + rule.decay)
            self.zeros.append(zero)
        return weight

    def weights_of(self, node: LayerNode) -> dict[str, Tensor]:
        """Made at a weight's first use, so that the backward pass finishes its gradient right after that use."""
        found = {}
        for name in self.rules.get(node.spec.id, ()) if torch.is_grad_enabled() else ():
            if (key := id(node.stored(name))) in self.trained:
                if key not in self.stand_ins:
                    self.stand_ins[key] = self._decayed(key)
                found[name] = self.stand_ins[key]
        return found

    def regularizer_terms(self) -> list[Tensor]:
        """Each node's 0.5 * constant * sum(w**2), also recorded on the node. The stand-ins give their gradients."""
        terms: dict[LayerNode, Tensor] = {}
        for rule, weight in self.trained.values():
            if rule.l2:
                term = weight.detach().norm().square() * (0.5 * rule.l2)
                term = self.team.sum(term) if self.team and rule.name in rule.node.parts else term
                terms[rule.node] = terms[rule.node] + term if rule.node in terms else term
        for node, term in terms.items():
            node.last_loss.copy_(term)
        return list(terms.values())
