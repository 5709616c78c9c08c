"""Writes that only keep a number for the user, as `self.history.append(loss.item())` does.

The forward never reads such a place, so what is there cannot matter, and each step writes its own value.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch.utils._pytree import tree_leaves, tree_map

from nntorch.guards.facts import Fact, Field, Items, Slot
from nntorch.guards.state import State
from nntorch.guards.values import is_deferred, is_frozen, resolved

Log = Callable[[], object]


def as_log(fact: Fact, value: Any, state: State) -> Log | None:
    """A function that repeats the write with the values of the last run. None if the write is more than a log."""
    if isinstance(fact, Slot):
        unread = fact.key not in state.read and _is_record(value)
        return (lambda: fact.write(_now(value))) if unread else None
    if not isinstance(fact, Items) or not _is_write_only(fact.container, state):
        return None
    container, base, before = fact.container, fact.base, fact.value
    if issubclass(base, dict):
        old = dict(before)
        entries = {key: item for key, item in value if key not in old or old[key] is not item}
        return (lambda: container.update(_now(entries))) if _is_record(entries) else None
    if base in (list, deque):
        # A deque of limited length may have dropped its oldest items.
        known = {id(item) for item in before if not is_frozen(item)}
        added = [item for item in value if id(item) not in known and not is_frozen(item)]
        grown = len(value) == min(len(before) + len(added), getattr(container, "maxlen", None) or len(value))
        return (lambda: container.extend(_now(added))) if grown and _is_record(added) else None
    return None


def _is_record(value: Any) -> bool:
    return all(leaf.is_ready() if is_deferred(leaf) else is_frozen(leaf) for leaf in tree_leaves(value))


def _now(value: Any) -> Any:
    return tree_map(resolved, value)


def _is_write_only(container: object, state: State) -> bool:
    """There is one way to the container, and the lines that take it only append or assign."""
    holders = [fact for fact in state.facts if isinstance(fact, Slot | Field) and fact.value is container]
    if state.holders[id(container)] != 1 or not holders:
        return False
    # A closure's variable has its name in the label alone.
    name = holders[0].key if isinstance(holders[0], Slot) else holders[0].label.split()[0].rpartition(".")[2]
    return name not in state.read
