"""Updates as calls of the program, one for each weight."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module

from nntorch.ops.pointwise import MUL, copy
from nntorch.ops.table import Axis, Builder, Thunks, kernel
from nntorch.program import Call, Origin, Program, Ref, Storage
from nntorch.runtime.swap import Region
from nntorch.updates.rules import RULES, Group, Rule


def find_rule(optimizer: Optimizer) -> Rule | None:
    """The rule that does just what `optimizer.step()` would, if there is one."""
    rule = RULES.get(type(optimizer))
    patched = "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")
    hooked = (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or optimizer_module._global_optimizer_pre_hooks
        or optimizer_module._global_optimizer_post_hooks
    )
    return None if rule is None or patched or hooked or not all(map(rule.supports, optimizer.param_groups)) else rule


def structure(optimizer: Optimizer, rule: Rule | None) -> Hashable:
    """All that a plan assumes about the optimizer. Rates and other numbers are read as each update runs."""
    return rule, *((rule and rule.moments(group), *map(id, group["params"])) for group in optimizer.param_groups)


@dataclass(eq=False)
class Slot:
    """One weight's share of the optimizer."""

    weight: Tensor
    group: int
    moments: dict[str, Storage]
    first: bool = False


@dataclass
class Updates:
    """The optimizer's side of a program's updates. The state is the optimizer's own, made when first needed."""

    optimizer: Optimizer
    rule: Rule
    device: torch.device
    slots: list[Slot] = field(default_factory=list)
    #: The groups as this step's updates see them.
    groups: Sequence[Group] = ()
    #: Each slot's count of updates, this step's included, where the kernels can read it.
    steps: Tensor = field(init=False)
    _counters: list[Tensor] = field(default_factory=list)

    def is_current(self) -> bool:
        """Whether the state is still the tensors that were bound. `load_state_dict` replaces them."""
        state = self.optimizer.state
        counters = []
        for slot in self.slots:
            own = state.get(slot.weight, {})
            for key, storage in slot.moments.items():
                if storage.tensor is None or own.get(key) is not storage.tensor:
                    return False
            counters.append(own.get("step"))
        self._counters = counters  # type: ignore[assignment]
        return not self.rule.counts or all(isinstance(counter, Tensor) for counter in counters)

    def state(self) -> Iterator[tuple[Storage, Tensor | None]]:
        for slot in self.slots:
            own = self.optimizer.state.get(slot.weight, {})
            yield from ((storage, own.get(key)) for key, storage in slot.moments.items())

    def adopt_state(self, regions: Mapping[Storage, Region]) -> None:
        """Point the program at the optimizer's state, making what is missing and moving what has a region."""
        for slot in self.slots:
            group = self.optimizer.param_groups[slot.group]
            if not (slot.moments or self.rule.counts):
                continue
            own = self.optimizer.state[slot.weight]
            if self.rule.counts and not isinstance(own.get("step"), Tensor):
                on_device = group.get("fused") or group.get("capturable")
                own["step"] = torch.tensor(float(own.get("step", 0)), device=self.device if on_device else "cpu")
            for key, storage in slot.moments.items():
                slot.first |= own.get(key) is None
                storage.tensor = own[key] = _moment(slot.weight, own.get(key), regions.get(storage))
        self.is_current()

    def begin(self) -> None:
        self.groups = self.optimizer.param_groups
        if self.rule.counts and self.slots:
            try:
                counts = torch.stack(self._counters)
            except RuntimeError:  # Groups may keep their counters on different devices.
                counts = torch.stack([counter.cpu() for counter in self._counters])
            self.steps.copy_(counts, non_blocking=not self.steps.is_cpu).add_(1)

    def finish(self) -> None:
        if self.rule.counts and self.slots:
            torch._foreach_add_(self._counters, 1)
        for slot in self.slots:
            slot.first = False
        # Schedulers look at this to warn about being stepped before the optimizer.
        self.optimizer._opt_called = True  # type: ignore[attr-defined]


def _moment(weight: Tensor, old: Tensor | None, region: Region | None) -> Tensor:
    """Optimizer state that is laid out like its weight, from the start of its storage, as the bound kernels assume."""
    if old is None:
        return torch.zeros_like(weight) if region is None else region.like(weight)
    if old.shape != weight.shape:
        raise ValueError(f"The optimizer has state of shape {tuple(old.shape)} for a weight of {tuple(weight.shape)}.")
    if old.storage_offset() or (old.stride(), old.dtype, old.device) != (weight.stride(), weight.dtype, weight.device):
        old = torch.empty_like(weight).copy_(old)
    return old if region is None else region.take(old)


def _outermost(call: Call) -> Iterable[Axis]:
    """Only these slices are dense, and the fused kernels give wrong results for any that are not."""
    weight = call["weight"]
    dims = [dim for dim in range(weight.ndim) if weight.shape[dim] > 1]
    for dim in sorted(dims, key=lambda dim: -weight.strides[dim])[:1]:
        yield Axis(dict.fromkeys(("weight", "grad", "moments"), dim), [])


@kernel(axes=_outermost, mutates=lambda call: ("weight", "moments"), flops=lambda call: 40 * call["weight"].numel)
def update(weight: Tensor, grad: Tensor, moments: list[Tensor], updates: Updates, index: int) -> Thunks:
    slot, step, apply = updates.slots[index], updates.steps[index], updates.rule.update
    # The kernels walk memory in order, and some insist on equal strides even where a size is 1.
    flat = [tensor.as_strided((tensor.numel(),), (1,)) for tensor in (weight, grad, *moments)]
    weight, grad, moments = flat[0], flat[1], flat[2:]
    yield lambda: apply(updates.groups[slot.group], weight, grad, moments, step, slot.first)


@kernel(axes=lambda call: [Axis({"grad": dim}, [None], combine=torch.hypot) for dim in range(call["grad"].ndim)])
def norm(out: Tensor, grad: Tensor) -> Thunks:
    yield partial(torch.linalg.vector_norm, grad, dtype=out.dtype, out=out)


@kernel()
def clip_factor(out: Tensor, norms: list[Tensor], limit: float) -> Thunks:
    yield lambda: out.copy_((limit / (torch.linalg.vector_norm(torch.stack(norms)) + 1e-6)).clamp(max=1.0))


def with_updates(
    program: Program, weights: Sequence[tuple[Tensor, Ref, Ref]], updates: Updates, max_grad_norm: float | None
) -> Program:
    """Append the update of each (weight, its ref, its gradient). The planner moves each as early as is safe."""
    build, names = Builder(origin=Origin("optimizer", phase="apply_gradient")), dict(program.names)
    name_of = {ref: name for name, ref in reversed(names.items())}
    group_of = {id(w): index for index, group in enumerate(updates.optimizer.param_groups) for w in group["params"]}
    factor = None
    if max_grad_norm is not None and weights:
        norms = [build.call(norm, Ref.new((), grad.dtype, grad.device), grad=grad) for _, _, grad in weights]
        factor = build.call(clip_factor, max(norms, key=lambda n: n.nbytes).like(), norms=norms, limit=max_grad_norm)
    for tensor, weight, grad in weights:
        name = name_of.get(weight, "optimizer:weight")
        build.origin = build.origin._replace(node=name.rpartition(":")[0])
        if factor is not None:
            grad = build.call(MUL, weight.like(), self=grad, other=factor)
        elif grad.layout != weight.layout:
            grad = build.call(copy, weight.like(), source=grad)
        group = group_of[id(tensor)]
        keys = updates.rule.moments(updates.optimizer.param_groups[group])
        moments = {key: weight.like() for key in keys}
        for key, moment in moments.items():
            moment.storage.role = "optimizer_state"
            names[f"{name}:{key}"] = moment
        updates.slots.append(Slot(tensor, group, {key: moment.storage for key, moment in moments.items()}))
        build.call(
            update, weight=weight, grad=grad, moments=[*moments.values()], updates=updates, index=len(updates.slots) - 1
        )
    updates.steps = torch.zeros(len(updates.slots), dtype=torch.float32, device=program.device)
    return replace(program, calls=[*program.calls, *build.calls], names=names)
