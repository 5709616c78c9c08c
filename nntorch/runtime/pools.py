"""The pools of one model. There is one, and another for each further forward that is waiting for its backward."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch

from nntorch.errors import BudgetError
from nntorch.machine import MIB
from planner import Plan
from planner.pool import Pool

#: A further pool is given back when so many calls have not needed it.
_IDLE_CALLS = 16


@dataclass(eq=False, slots=True, weakref_slot=True)
class Lease:
    """Keeps a pool from other runs until nothing refers to the lease any more."""

    #: What its forward holds besides the pool: inputs and outputs.
    nbytes: int
    #: None for a forward that ran as plain PyTorch.
    pool: Pool | None = None


class Pools:
    def __init__(self, forget: Callable[[Pool], None]) -> None:
        """`forget` lets go of everything that is bound to a pool."""
        self._forget = weakref.WeakMethod(forget)
        #: Each pool, with the number of the call that took it last.
        self._taken: dict[Pool, int] = {}
        self._calls = 0
        #: Whether a forward has ever needed a pool while another was waiting.
        self.several = False
        #: A lease takes itself out when it ends. A WeakSet would do the same, at five times the cost.
        self.leases: set[weakref.ref[Lease]] = set()
        self._last: tuple[Plan, Pool] | None = None

    def take(self, plan: Plan, device: torch.device, lease: Lease | None) -> Pool:
        self._calls += 1
        if self.leases or self._last is None or self._last[0] is not plan or len(self._taken) > 1:
            self._last = None
            self._last = plan, self._choose(plan, device)
        pool = self._last[1]
        self._taken[pool] = self._calls
        if lease is not None:
            lease.pool = pool
            self.enter(lease)
        return pool

    def enter(self, lease: Lease) -> None:
        self.leases.add(weakref.ref(lease, self.leases.discard))

    def _choose(self, plan: Plan, device: torch.device) -> Pool:
        self.several |= bool(self.leases)
        free = self._free()
        pool = next((pool for pool in free if pool.device == device and pool.nbytes >= plan.arena_bytes), None)
        if plan.budget is not None and self._room(plan) < sum(other.nbytes for other in free):
            self._require_room(plan)
            pool = pool if pool and pool.nbytes <= self._room(plan) else None
            self._drop([other for other in free if other is not pool])
        elif pool is None:
            if plan.budget is not None:
                self._require_room(plan)
            self._drop(free)
        elif len(free) > 1:
            self._drop([other for other in free if other is not pool and self._is_idle(other)])
        del free
        if pool is None:
            if device.type == "cuda":
                torch.cuda.empty_cache()
            with torch.inference_mode():
                pool = Pool(plan.arena_bytes, device)
        return pool

    def drop_free(self) -> None:
        self._drop(self._free())

    def _waiting(self) -> list[Lease]:
        return [lease for held in list(self.leases) if (lease := held())]

    def _free(self) -> list[Pool]:
        busy = [lease.pool for lease in self._waiting()]
        return [pool for pool in self._taken if pool not in busy]

    def _is_idle(self, pool: Pool) -> bool:
        return self._calls - self._taken[pool] > _IDLE_CALLS + 2 * len(self._taken)

    def _room(self, plan: Plan) -> int:
        """The bytes that the budget leaves for pools that are free."""
        waiting = sum(lease.nbytes + (lease.pool.nbytes if lease.pool else 0) for lease in self._waiting())
        return (plan.budget or 0) - (plan.peak_bytes - plan.arena_bytes) - waiting

    def _require_room(self, plan: Plan) -> None:
        if (short := plan.arena_bytes - self._room(plan)) > 0:
            needed = (plan.budget or 0) + short
            raise BudgetError(
                f"This forward needs an arena of its own, while {len(self.leases)} before it may still get a "
                f"backward. That takes {needed:,} bytes ({needed / MIB:,.1f} MiB) in all, but the budget is "
                f"{plan.budget:,}. Raise the budget, call backward first, run forwards that get no backward under "
                "torch.no_grad(), or delete their outputs.",
                needed,
            )

    def _drop(self, pools: list[Pool]) -> None:
        for pool in pools:
            del self._taken[pool]
            self._last = None
            if forget := self._forget():
                forget(pool)
