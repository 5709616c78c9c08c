"""Fit an order under a limit by dropping tensors and computing them again, or by swapping them out.

The order is walked with a tally of what is held. When the next op does not fit, the tensor that is cheapest to get
back, per byte and per step until it is needed, is dropped. Its inputs are then wanted at that step too, and may be
dropped in turn, which is how recomputation nests.
"""

from bisect import bisect_left, insort
from collections import Counter
from dataclasses import replace

from planner.prune import Work
from planner.records import Op

#: A tensor below this share of the limit is never worth dropping, and is assumed to be at hand when wanted.
_NEGLIGIBLE = 1 / 2048
_SEED = 8
_NEVER = float("inf")


class _NoRoom(Exception):
    pass


class Recomputer:
    """Makes schedules of one piece of work for any number of limits."""

    def __init__(self, work: Work, swap_bandwidth: float | None = None) -> None:
        self.work, self.swap_bandwidth = work, swap_bandwidth
        self.uses: dict[str, list[int]] = {name: [] for name in work.sizes}
        self.mutated = {name for op in work.ops for name in op.mutates}
        #: For each tensor that can be computed again: the op, and the last step before which that gives its value.
        self.recipes: dict[str, tuple[Op, int]] = {}
        next_mutation: dict[str, int] = {}
        for index, op in reversed(list(enumerate(work.ops))):
            next_mutation.update(dict.fromkeys(op.mutates, index))
            pure = not (op.random or op.effect or op.mutates)
            if pure and self.mutated.isdisjoint(op.writes) and work.kept.isdisjoint(op.writes):
                deadline = min((next_mutation[name] for name in op.reads if name in next_mutation), default=1 << 62)
                self.recipes.update(dict.fromkeys(op.writes, (replace(op, added="recompute"), deadline)))
        for index, op in enumerate(work.ops):
            for name in {*op.reads, *op.mutates} & self.uses.keys():
                self.uses[name].append(index)
        for op in reversed(work.ops):
            # What expands into something far larger, as bits do into a mask, is kept for as long as that is wanted.
            seeds, grown = work.sizes.keys() & op.reads, work.sizes.keys() & op.writes & self.recipes.keys()
            last = max((use for name in grown for use in self.uses[name][-1:]), default=-1)
            if 0 < _SEED * sum(work.sizes[name] for name in seeds) <= sum(work.sizes[name] for name in grown):
                for name in seeds:
                    self.uses[name] += [last] if last > self.uses[name][-1] else []

    def schedule(self, limit: int) -> list[Op] | None:
        """Steps that hold about `limit` bytes at most, or None if this method finds none."""
        try:
            return _Walk(self, limit).run()
        except _NoRoom:
            return None


class _Walk:
    def __init__(self, source: Recomputer, limit: int) -> None:
        self.source, self.work, self.recipes = source, source.work, source.recipes
        self.sizes = {name: size for name, size in self.work.sizes.items() if size > limit * _NEGLIGIBLE}
        self.wanted = {name: list(source.uses[name]) for name in self.sizes}
        self.held = dict.fromkeys(sorted(self.work.kept.difference(self.work.outputs) & self.sizes.keys()))
        self.room = limit - sum(self.sizes[name] for name in self.held)
        self.on_file: set[str] = set()
        self.pinned: Counter[str] = Counter()
        self.in_flight: set[str] = set()
        self.costs: dict[str, float] = {}
        self.steps: list[Op] = []
        self.now = 0

    def run(self) -> list[Op]:
        for index, op in enumerate(self.work.ops):
            self.now = index
            queue = [*self._restoring(op), op]
            for step in queue:
                self.pinned.update((*step.reads, *step.mutates))
            for step in queue:
                self._emit(step if step.segment == op.segment else replace(step, segment=op.segment))
            if len(queue) > 1:
                self.costs.clear()
                for name in [name for name in self.held if self._is_dead(name)]:
                    self._drop(name)
        return self.steps

    def _missing(self, name: str) -> bool:
        return name in self.sizes and name not in self.held

    def _restoring(self, op: Op) -> list[Op]:
        """The steps that bring back what `op` needs, inputs first."""
        queue: list[Op] = []
        coming: set[str] = set()
        stack: list[str | Op] = [*reversed(op.reads), *op.mutates]
        while stack:
            item = stack.pop()
            if isinstance(item, Op):
                queue.append(item)
            elif self._missing(item) and item not in coming:
                if item in self.on_file:
                    step = self._transfer(item, Op(f"{item}:swap_in", writes=(item,), added="swap_in"))
                elif item in self.recipes and self.now <= self.recipes[item][1]:
                    step = self.recipes[item][0]
                else:
                    raise _NoRoom
                coming.update(step.writes)
                stack += [step, *reversed(step.reads)]
        return queue

    def _emit(self, op: Op) -> None:
        used = (*op.reads, *op.mutates)
        fresh = [name for name in op.writes if self._missing(name)]
        reused = {
            new: old for new, old in op.in_place if new in fresh and self.pinned[old] == 1 and self._is_spent(old)
        }
        needed = sum(self.sizes[name] for name in fresh) - sum(self.sizes.get(old, 0) for old in {*reused.values()})
        self.pinned.update(op.writes)
        while self.room < needed:
            self._evict(op.segment)
        self.steps.append(op)
        self.pinned.subtract((*used, *op.writes))
        self.on_file.difference_update(op.mutates)
        self.in_flight.difference_update(op.mutates)
        self.in_flight.update(op.in_flight)
        for name in fresh:
            self.held[name] = None
            self.room -= self.sizes[name]
        for name in (*used, *op.writes):
            if name in self.held and self._is_dead(name):
                self._drop(name)

    def _is_spent(self, name: str) -> bool:
        wanted = self.wanted.get(name)
        return name not in self.work.kept and (not wanted or wanted[-1] <= self.now)

    def _is_dead(self, name: str) -> bool:
        return not self.pinned[name] and self._is_spent(name)

    def _drop(self, name: str) -> None:
        del self.held[name]
        self.room += self.sizes[name]

    def _next_use(self, name: str) -> int:
        wanted = self.wanted[name]
        index = bisect_left(wanted, self.now + 1)
        return wanted[index] if index < len(wanted) else self.now + 1

    def _evict(self, segment: int) -> None:
        kept, in_flight = self.work.kept, self.in_flight
        candidates = [name for name in self.held if not (self.pinned[name] or name in kept or name in in_flight)]
        gain = {name: self.sizes[name] * (self._next_use(name) - self.now) ** 0.5 for name in candidates}
        # Costs mostly grow as neighbours are dropped, so only the apparent winner needs a fresh look.
        fresh: set[str] = set()
        while True:
            best = min(candidates, key=lambda name: self.costs.get(name, 0.0) / gain[name], default=None)
            if best is None or self.costs.get(best) == _NEVER:
                raise _NoRoom
            if best in fresh:
                break
            for name in [name for name in candidates if name not in self.costs] or [best]:
                self.costs[name] = min(self._cone(name)[0], self._swap_cost(name))
                fresh.add(name)
        cost, inputs = self._cone(best)
        if best in self.on_file or self._is_spent(best):
            pass
        elif cost > self._swap_cost(best):
            store = Op(f"{best}:swap_out", reads=(best,), segment=segment, added="swap_out")
            self.steps.append(self._transfer(best, store))
            self.on_file.add(best)
        else:
            due = self._next_use(best)
            for name in inputs:
                insort(self.wanted[name], due)
        self._drop(best)

    def _cone(self, name: str) -> tuple[float, set[str]]:
        """Seconds to compute `name` again when it is next wanted, and every tensor that this reads."""
        if self._is_spent(name):
            return 0.0, set()
        due, cost = self._next_use(name), 0.0
        stack = [name]
        inputs: set[str] = set()
        counted: set[str] = set()
        while stack:
            top = stack.pop()
            if top in self.on_file:
                cost += self._swap_cost(top)
                continue
            if top not in self.recipes or due > self.recipes[top][1]:
                return _NEVER, inputs
            op = self.recipes[top][0]
            if op.name not in counted:
                counted.add(op.name)
                cost += op.cost
                for read in op.reads:
                    if read in self.sizes and read not in inputs:
                        inputs.add(read)
                        stack += [read] if read not in self.held else []
        return cost, inputs

    def _swap_cost(self, name: str) -> float:
        if self.source.swap_bandwidth is None:
            return _NEVER
        return (1 if name in self.on_file else 2) * self.sizes[name] / self.source.swap_bandwidth

    def _transfer(self, name: str, op: Op) -> Op:
        assert self.source.swap_bandwidth is not None
        cost = self.sizes[name] / self.source.swap_bandwidth
        phase = self.work.ops[self.now].phase
        return replace(op, cost=cost, kernel=op.added or "", node=self.work.tensors[name].node, phase=phase)
