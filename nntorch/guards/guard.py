"""The condition under which a trace is valid, and the Python writes that go with running it."""

from collections.abc import Sequence
from typing import Any

from nntorch.guards.bulk import Bulk
from nntorch.guards.facts import Fact
from nntorch.guards.logs import Log
from nntorch.guards.values import is_frozen

#: A dict that is written to more often than once in so many steps is checked key by key.
_CALM_STEPS = 64


class Guard:
    def __init__(
        self, facts: Sequence[Fact], writes: Sequence[tuple[Fact, Any]] = (), logs: Sequence[Log] = ()
    ) -> None:
        self._facts, self._writes, self._logs = facts, writes, logs
        self._broken: Fact | None = None
        # A cache that was handed over may be written later, so it cannot be handed over again after a reset.
        self._single_use = not all(is_frozen(value) for _, value in writes)
        self._spent = False
        self._restless: set[int] = set()
        self._calm = 0
        self._bulk = self._compile()

    def holds(self) -> bool:
        """True when plain PyTorch would now do what was traced."""
        # A cached plan for the other train mode is asked at every step, and fails for the same reason each time.
        if self._spent or (self._broken is not None and not self._broken.holds()):
            return False
        self._broken = None
        if self._bulk.unmoved():
            self._calm += 1
            return True
        self._broken = next((fact for fact in self._facts if not fact.holds()), None)
        if self._broken is None:
            if self._calm < _CALM_STEPS:
                self._restless |= self._bulk.written()
            self._bulk, self._calm = self._compile(), 0
        return self._broken is None

    def changed(self) -> str:
        """What differs from the time of the trace, or "" if nothing does."""
        broken = [fact for fact in self._facts if not fact.holds()]
        if self._spent and not broken:
            return "what the first step stored was reset"
        more = f", and {len(broken) - 3} more" if len(broken) > 3 else ""
        return "; ".join(fact.describe() for fact in broken[:3]) + more

    def commit(self) -> None:
        """Make the forward's own writes to Python state. Call it once after each step that ran from the trace."""
        for fact, value in self._writes:
            fact.write(value)
        for log in self._logs:
            log()
        if self._single_use:
            self._spent, self._writes = True, ()

    def _compile(self) -> Bulk:
        bulk = Bulk(self._restless)
        for fact in self._facts:
            fact.add_to(bulk)
        bulk.seal()
        return bulk
