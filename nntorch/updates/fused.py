"""Updates as calls of the program, one for each weight."""

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module

from nntorch.ops.pointwise import MUL, copy
from nntorch.ops.table import Axis, Builder, Thunks, kernel
from nntorch.program import Call, Origin, Program, Ref, Storage
from nntorch.runtime.swap import SWAP_FROM, Region
from nntorch.updates.rules import RULES, Rule

#: Moves what is not in the swap file yet, as `Session.swap_out` does.
SwapOut = Callable[[Mapping[Storage, Tensor | None]], Mapping[Storage, Region]]
#: Elements of a swapped weight that are updated at a time.
_PIECE = 1 << 19
_ONE = torch.ones((), device="cpu")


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
    # torch updates a weight as often as a group lists it.
    repeats = any(len(set(map(id, group["params"]))) < len(group["params"]) for group in optimizer.param_groups)
    plain = rule is not None and not (patched or hooked or repeats) and all(map(rule.supports, optimizer.param_groups))
    return rule if plain else None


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
    """The optimizer's side of a program's updates. The state is the optimizer's own, made when first needed.

    The updates of a step run inside it, as a context.
    """

    optimizer: Optimizer
    rule: Rule
    device: torch.device
    slots: list[Slot] = field(default_factory=list)
    #: Each slot's count of updates, this step's included, where the kernels can read it.
    steps: Sequence[Tensor] = ()
    _counters: list[Tensor] = field(default_factory=list)
    _numbers: Sequence[Any] = ()
    _elsewhere: list[Tensor] = field(default_factory=list)
    _mirror: tuple[Tensor, Sequence[Tensor]] | None = None

    def is_current(self) -> bool:
        """Whether the state is still the tensors that were bound. `load_state_dict` replaces them."""
        state = self.optimizer.state
        counters = []
        for slot in self.slots:
            own = state.get(slot.weight, {})
            for key, storage in slot.moments.items():
                if storage.tensor is None or own.get(key) is not storage.tensor:
                    return False
            if self.rule.counts:
                if not isinstance(counter := own.get("step"), Tensor):
                    return False
                counters.append(counter)
        if len(counters) != len(self._counters) or not all(map(operator.is_, counters, self._counters)):
            self._counters = counters
            self._numbers = [counter.numpy() for counter in counters if counter.is_cpu]
            self._elsewhere = [counter for counter in counters if not counter.is_cpu]
        return True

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

    def add_slot(self, weight: Tensor, group: int, like: Ref) -> dict[str, Ref]:
        """Enter a weight, and return its moments."""
        moments = {key: like.like() for key in self.rule.moments(self.optimizer.param_groups[group])}
        for moment in moments.values():
            moment.storage.role = "optimizer_state"
        self.slots.append(Slot(weight, group, {key: moment.storage for key, moment in moments.items()}))
        return moments

    def _count(self, change: int) -> None:
        # Through numpy, since torch takes as long over these few numbers as over the update of a small weight.
        for number in self._numbers:
            number[()] += change
        if self._elsewhere:
            torch._foreach_add_(self._elsewhere, change)

    def _steps_on_device(self) -> Sequence[Tensor]:
        """torch keeps the counters on the host unless told otherwise, but the fused kernels read them on the device."""
        if self._mirror is None:
            block = torch.zeros(len(self.slots), dtype=torch.float32, device=self.device)
            self._mirror = block, block.unbind()
        counters = self._counters
        if len({counter.is_cpu for counter in counters}) > 1:
            counters = [counter.cpu() for counter in counters]
        self._mirror[0].copy_(torch.stack(counters), non_blocking=True)
        return self._mirror[1]

    def __enter__(self) -> None:
        if not self._counters:
            self.steps = [_ONE] * len(self.slots)
            return
        self._count(1)
        self.steps = self._counters if self.device.type == "cpu" else self._steps_on_device()

    def discard_unused_state(self) -> None:
        """State that no update has used must not look as if one had."""
        for slot in self.slots:
            if slot.first:
                slot.first = False
                self.optimizer.state.pop(slot.weight, None)

    def __exit__(self, failure: type | None, *details: object) -> None:
        if failure:
            self._count(-1)
            return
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


def _flat(tensor: Any) -> Tensor:
    """The kernels walk memory in order, and some insist on equal strides even where a size is 1."""
    return tensor.as_strided((tensor.numel(),), (1,))


def _outermost(call: Call) -> Iterable[Axis]:
    """Only these slices are dense, and the fused kernels give wrong results for any that are not."""
    weight = call["weight"]
    dims = [dim for dim in range(weight.ndim) if weight.shape[dim] > 1]
    for dim in sorted(dims, key=lambda dim: -weight.strides[dim])[:1]:
        yield Axis(dict.fromkeys(("weight", "grad", "moments"), dim), [])


@kernel(axes=_outermost, mutates=lambda call: ("weight", "moments"), flops=lambda call: 40 * call["weight"].numel)
def update(weight: Tensor, grad: Tensor, moments: list[Tensor], updates: Updates, index: int) -> Thunks:
    slot, apply = updates.slots[index], updates.rule.update
    weight, grad, *moments = map(_flat, (weight, grad, *moments))
    yield lambda: apply(
        updates.optimizer.param_groups[slot.group], weight, grad, moments, updates.steps[index], slot.first
    )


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
    # A handwritten backward may return a weight as it is, and that may be updated first.
    weights = [(t, w, build.call(copy, w.like(), source=g) if g.storage.external else g) for t, w, g in weights]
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
        moments = updates.add_slot(tensor, group_of[id(tensor)], weight)
        names |= {f"{name}:{key}": moment for key, moment in moments.items()}
        build.call(
            update, weight=weight, grad=grad, moments=[*moments.values()], updates=updates, index=len(updates.slots) - 1
        )
    return replace(program, calls=[*program.calls, *build.calls], names=names)


def fits_rule(rule: Rule | None, weights: Iterable[Ref], device: torch.device) -> bool:
    return rule is not None and all(ref.dense and ref.dtype in rule.dtypes and ref.device == device for ref in weights)


def update_from_grads(optimizer: Optimizer, rule: Rule, swap_out: SwapOut | None) -> None:
    """What `optimizer.step()` does with `.grad`, but without its temporaries, and with the state swapped if asked."""
    groups = enumerate(optimizer.param_groups)
    weights = [(weight, index) for index, group in groups for weight in group["params"] if weight.grad is not None]
    refs = [Ref.constant(weight) for weight, _ in weights]
    if not weights or not fits_rule(rule, refs, refs[0].device) or any(w.grad.is_sparse for w, _ in weights):
        optimizer.step()
        return
    updates = Updates(optimizer, rule, refs[0].device)
    for (weight, index), ref in zip(weights, refs, strict=True):
        updates.add_slot(weight, index, ref)
    large = {storage: tensor for storage, tensor in updates.state() if storage.nbytes >= SWAP_FROM}
    updates.adopt_state(swap_out(large) if swap_out else {})
    del large
    with updates, torch.no_grad():
        for index, slot in enumerate(updates.slots):
            weight, grad = slot.weight, slot.weight.grad
            assert grad is not None
            grad = grad if grad.stride() == weight.stride() else torch.empty_like(weight).copy_(grad)
            tensors: list[Any] = [weight, grad, *(storage.tensor for storage in slot.moments.values())]
            regions = [region for tensor in tensors if swap_out and (region := Region.holding(tensor))]
            size = _PIECE if regions else max(weight.numel(), 1)
            for piece, piece_grad, *moments in zip(*(_flat(tensor).split(size) for tensor in tensors), strict=True):
                rule.update(
                    updates.optimizer.param_groups[slot.group],
                    piece,
                    piece_grad,
                    moments,
                    updates.steps[index],
                    slot.first,
                )
                for region in regions:
                    region.release()
    torch.autograd.graph.increment_version([weight for weight, _ in weights])
