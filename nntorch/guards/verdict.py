"""Decides whether a plan can stand in for a forward, given what the forward did to Python state.

Most forwards change nothing, and are run once. One that does is accepted if a second step would change nothing more:
a first-call flag or a lazily filled cache settles, a counter does not.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from nntorch.errors import TraceError
from nntorch.guards.facts import Fact, Slot, Switch
from nntorch.guards.frames import refusal
from nntorch.guards.guard import Guard
from nntorch.guards.logs import Log, as_log
from nntorch.guards.observer import RANDOM, Observer
from nntorch.guards.origins import BATCH, CONSTANT, Origins
from nntorch.guards.state import State, memoized_values
from nntorch.guards.values import deferred_in, is_frozen, is_traced, same, tensors_in, traced_in

T = TypeVar("T")
Write = tuple[Fact, Any]

_STORE_REMEDY = (
    "Return the tensor from the forward instead. To keep a running value, "
    "register a buffer and update it in place (copy_, add_, lerp_)."
)
_CHANGE_REMEDY = "Make the change outside the step, or keep the value in a buffer and update it in place (add_, copy_)."


@dataclass
class _Run:
    """What one run did. All of it has been undone."""

    result: Any
    state: State
    observer: Observer
    writes: list[Write]
    draws: list[Fact]  # Generators that moved.
    memoized: dict[str, list[Tensor]]  # Traced tensors that went into an lru_cache, by its function's name.

    def stored(self, value: object) -> list[Tensor]:
        return traced_in(value, self.state.seen)


def watch(run: Callable[[], T], roots: Iterable[object]) -> tuple[T, Guard]:
    """Trace with `run`, and return its result with the guard that says when that trace is still valid.

    `roots` are the objects that `run` starts from: the model, the loss function, arguments other than tensors.
    `run` may be called up to three times. Python state is left as it was found, whether or not TraceError is raised.
    """
    roots = tuple(roots)
    first = _attempt(run, roots)
    if first.draws:
        raise refusal(_line_of(first.draws[0], first, run, roots), *RANDOM)
    for fact, _ in first.writes:
        if isinstance(fact, Switch):
            cause = f"the forward changes {fact.label} and leaves it so, which a plan would not repeat."
            raise refusal(_line_of(fact, first, run, roots), cause, "Change it outside the step, or in a with block.")

    writes, scratch = first.writes, set[Hashable]()
    if first.memoized or any(first.stored(value) for _, value in writes):
        writes, scratch = _without_traced_tensors(first, run, roots)
    logs = _logs(first, run, roots)
    writes, scratch = [write for write in writes if write[0].address not in logs], scratch | logs.keys()
    unread = {fact.address for fact, value in writes if _is_unread(fact, value, first.state)}
    if any(fact.address not in unread for fact, _ in writes):
        _require_settling(writes, scratch, run, roots)
    overwritten = unread | scratch
    facts = [fact for fact in first.state.facts if fact.address not in overwritten]
    return first.result, Guard([*facts, *first.state.absences()], writes, list(logs.values()))


def _attempt(
    run: Callable[[], object], roots: Sequence[object], suspects: Sequence[Fact] = (), origins: Origins | None = None
) -> _Run:
    state = State(roots)
    observer = Observer(state, run, suspects)
    try:
        result = observer.observe(run if origins is None else lambda: origins.record(run))
    finally:
        writes = [(fact, fact.read()) for fact in state.settle()]
        draws = [fact for fact in state.generators if not fact.holds()]
        _undo([*(fact for fact, _ in writes), *draws])
        memoized = {}
        for name, memo in state.memos:
            if traced := traced_in(memoized_values(memo), state.seen):
                memoized[name] = traced
                memo.cache_clear()
    return _Run(result, state, observer, writes, draws, memoized)


def _undo(facts: Iterable[Fact]) -> None:
    for fact in facts:
        fact.write(fact.value)


def _line_of(fact: Fact, known: _Run, run: Callable[[], object], roots: Sequence[object]) -> str:
    """Run again, checking `fact` after each line. That is too slow to do for every fact on the first run."""
    return _attempt(run, roots, [fact]).observer.lines.get(fact.address, known.observer.where)


def _logs(first: _Run, run: Callable[[], object], roots: Sequence[object]) -> dict[Hashable, Log]:
    logs = {}
    for fact, value in first.writes:
        if deferred_in(value, first.state.seen):
            if (log := as_log(fact, value, first.state)) is None:
                cause = f"the forward keeps a number that it read from a tensor in {fact.label}, for more than a log."
                raise refusal(_line_of(fact, first, run, roots), cause, _CHANGE_REMEDY)
            logs[fact.address] = log
    return logs


def _is_unread(fact: Fact, value: object, state: State) -> bool:
    """True for `self.last_shape = x.shape` where no line reads `last_shape`: the write is the same at every step."""
    return isinstance(fact, Slot) and fact.key not in state.loaded and is_frozen(value)


def _without_traced_tensors(
    first: _Run, run: Callable[[], object], roots: Sequence[object]
) -> tuple[list[Write], set[Hashable]]:
    """The writes with real values in place of traced tensors, and the addresses of the attributes that are scratch."""
    origins = Origins()
    probe = _attempt(run, roots, [fact for fact, _ in first.writes], origins)
    for name, tensors in probe.memoized.items():
        if any(origins.level(tensor) != CONSTANT for tensor in tensors):
            raise TraceError(
                f"{name} caches a tensor that is random or comes from the batch or the weights, "
                "but a plan would compute it again at each step. Keep the tensor in a buffer instead."
            )
    writes, scratch = [], set()
    for fact, value in probe.writes:
        if _is_scratch(fact, value, probe, origins):
            scratch.add(fact.address)
            continue
        real = _made_real(value, probe, origins)
        if probe.stored(real):
            cause = f"the forward stores a traced tensor in {fact.label}, which a plan would not repeat."
            raise refusal(probe.observer.lines.get(fact.address, probe.observer.where), cause, _STORE_REMEDY)
        if not _rewrites(fact, value, probe, origins):
            writes.append((fact, real))
    return writes, scratch


def _is_scratch(fact: Fact, value: object, probe: _Run, origins: Origins) -> bool:
    """True where a weight is derived afresh, used, and parked in place of the last one, as weight_norm's hook does."""
    before, after = tensors_in(fact.value), tensors_in(value)
    derived = probe.stored(value)
    replaced = [tensor for tensor in before if not any(tensor is kept for kept in after)]
    weak = all(leaf is None or type(leaf) is weakref.ref for leaf in tree_leaves(value))  # nn.LSTM keeps such a list.
    return (
        bool(derived)
        and not fact.label.endswith(("._buffers", "._parameters"))
        and (weak or [tensor.shape for tensor in before] == [tensor.shape for tensor in after])
        and not any(map(origins.was_used, replaced))
        and all(CONSTANT < origins.level(tensor) < BATCH and origins.was_used(tensor) for tensor in derived)
    )


def _made_real(value: Any, probe: _Run, origins: Origins) -> Any:
    """`value`, with real tensors for the traced ones that depend on neither batch, weights nor chance."""
    constants = [tensor for tensor in probe.stored(value) if origins.level(tensor) == CONSTANT]
    if not constants:
        return value
    values = origins.compute(constants)
    return tree_map_only(Tensor, lambda tensor: values.get(id(tensor), tensor) if is_traced(tensor) else tensor, value)


def _require_settling(
    writes: Sequence[Write], scratch: set[Hashable], run: Callable[[], object], roots: Sequence[object]
) -> None:
    """Refuse unless the step after this one leaves the state as it finds it."""
    try:
        for fact, value in writes:
            fact.write(value)
        origins = Origins()
        second = _attempt(run, roots, origins=origins)
        for fact, value in second.writes:
            if fact.address not in scratch and not _rewrites(fact, value, second, origins):
                cause = f"the forward changes {fact.label} at every step, which a plan would not repeat."
                raise refusal(_line_of(fact, second, run, roots), cause, _CHANGE_REMEDY)
    finally:
        _undo(fact for fact, _ in writes)


def _rewrites(fact: Fact, value: object, probe: _Run, origins: Origins) -> bool:
    """True where constants are made anew, equal to those they replace, as by `self.positions = torch.arange(n)`."""

    def repeats(old: object, new: object) -> bool:
        if not (type(old) is Tensor and type(new) is Tensor) or old is new:
            return same(old, new)
        return not origins.was_used(old) and old.dtype == new.dtype and torch.equal(old, new)

    (olds, old_layout), (news, new_layout) = tree_flatten(fact.value), tree_flatten(_made_real(value, probe, origins))
    return old_layout == new_layout and all(map(repeats, olds, news)) and origins.is_steady(probe.stored(value))
