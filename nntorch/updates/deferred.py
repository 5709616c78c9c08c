"""Gradients that are summed into tensors of their own, for an update that happens after the plan has run."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from nntorch.ops.pointwise import add_to
from nntorch.ops.table import Builder
from nntorch.program import Origin, Program, Ref
from nntorch.trace.autograd import has_hooks
from nntorch.updates.rules import Rule

#: The side of the miniature weights on which an unknown optimizer shows how much state it keeps.
_PROBE_SIDE = 32


def with_totals(program: Program, gradients: Sequence[tuple[Ref, Ref]]) -> tuple[Program, list[Ref]]:
    """For each (tensor, its gradient), add the gradient to a total that the caller supplies."""
    build, names = Builder(), dict(program.names)
    name_of = {ref: name for name, ref in reversed(names.items())}
    totals: list[Ref] = []
    for owner, grad in gradients:
        total = owner.like()
        total.storage.role, total.storage.late = "gradient", True
        name = name_of.get(owner, f"optimizer:weight{len(totals)}")
        names[f"{name}:total"] = total
        build.origin = Origin(name.rpartition(":")[0], phase="apply_gradient")
        build.call(add_to, total=total, term=grad, alpha=1)
        totals.append(total)
    return replace(program, calls=[*program.calls, *build.calls], names=names), totals


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def state_bytes(optimizer: Optimizer, rule: Rule | None, weights: Sequence[Tensor]) -> int:
    """What the optimizer will keep for `weights`."""
    wanted = set(map(id, weights))
    if rule is not None:
        groups = optimizer.param_groups
        return sum(len(rule.moments(g)) * w.nbytes for g in groups for w in g["params"] if id(w) in wanted)
    if needs_closure(optimizer):
        return (2 * optimizer.defaults.get("history_size", 0) + 4) * sum(weight.nbytes for weight in weights)
    try:
        return _probed_state_bytes(optimizer, wanted)
    except Exception:  # Someone else's optimizer may not survive being copied. Assume that it keeps what Adam does.
        return 2 * sum(weight.nbytes for weight in weights)


def _probed_state_bytes(optimizer: Optimizer, wanted: set[int]) -> int:
    """Step a copy of the optimizer over miniature weights, and scale up each state tensor that is as large as one."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    small = {id(w): torch.ones([min(size, _PROBE_SIDE) for size in w.shape], dtype=w.dtype) for w in weights}
    for key, weight in small.items():
        weight.requires_grad_().grad = torch.ones_like(weight) if key in wanted else None
    probe = object.__new__(type(optimizer))
    hooks: dict[str, object] = {
        name: {} for name in vars(optimizer) if name.startswith("_optimizer_") and name.endswith("_hooks")
    }
    attributes = {name: value for name, value in vars(optimizer).items() if name not in ("step", "state", *hooks)}
    vars(probe).update(copy.deepcopy(attributes, dict(small)), **hooks, state=type(optimizer.state)(dict))  # type: ignore[call-overload]
    with torch.random.fork_rng([]):
        probe.step()
    return sum(
        value.element_size() * (weight.numel() if value.numel() >= small[id(weight)].numel() else sum(weight.shape))
        for weight in weights
        for value in probe.state.get(small[id(weight)], {}).values()
        if isinstance(value, Tensor) and value.ndim
    )


def step_scratch_bytes(optimizer: Optimizer, weights: Sequence[Tensor]) -> int:
    """What `optimizer.step()` allocates: torch works weight by weight on the CPU, and on all elsewhere."""
    sizes = [weight.nbytes for weight in weights]
    at_once = any(group.get("foreach") for group in optimizer.param_groups) or any(w.is_cuda for w in weights)
    return 3 * max(sizes, default=0) + (sum(sizes) if at_once else 0)


def _is_plain_leaf(owner: Tensor) -> bool:
    return owner.is_leaf and not has_hooks(owner)


def total_for(owner: Tensor, ref: Ref) -> Tensor:
    """Where this call's gradient is summed: `.grad` itself, unless autograd has to see the gradient arrive."""
    if _is_plain_leaf(owner) and owner.grad is not None and owner.grad.stride() == ref.strides:
        return owner.grad
    return torch.empty_strided(ref.shape, ref.strides, dtype=ref.dtype, device=ref.device).zero_()


def deliver(owners: Sequence[Tensor], totals: Sequence[Tensor]) -> None:
    through_autograd = []
    for owner, total in zip(owners, totals, strict=True):
        if _is_plain_leaf(owner) and (owner.grad is None or owner.grad is total):
            owner.grad = total
        else:
            through_autograd.append((owner, total))
    if through_autograd:
        tensors, gradients = zip(*through_autograd, strict=True)
        torch.autograd.backward(tensors, gradients)
