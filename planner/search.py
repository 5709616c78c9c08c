"""Choose among orders, recomputations and alternative graphs, by memory and by time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from planner.check import check
from planner.errors import BudgetError
from planner.graph import Graph
from planner.lifespans import most_alive
from planner.order import reorder
from planner.outline import outline
from planner.place import place
from planner.plan import Plan
from planner.prune import prune
from planner.recompute import Recomputer
from planner.records import Op

#: Each schedule of a graph is asked to hold this share of what the one before it held.
_RUNG, _FINEST_RUNG = 0.85, 0.98
#: The search ends after this many graphs in a row that lower nothing.
_PATIENCE = 2
#: Schedules this many times slower than the fastest are of no use, except as a last resort.
_SLOWEST, _LAST_RESORT = 6.0, 12.0
#: Saving less than this share of the memory that planning can affect is not worth any time.
_WORTHWHILE = 0.02


@dataclass(frozen=True)
class _Schedule:
    """Enough to compare a schedule with others and to make it again."""

    graph: int
    #: What recomputation was asked to hold. None for the order alone.
    limit: int | None
    seconds: float
    #: The peak if packing wastes nothing, and the part of it that is not the caller's tensors.
    peak_bound: int
    working_bound: int


@dataclass
class _Ladder:
    """Ever leaner schedules of one graph. After a limit that fails, the rungs get closer together."""

    schedules: list[_Schedule]
    arena_bound: int
    limit: float
    rung: float = _RUNG

    @property
    def ended(self) -> bool:
        return self.rung > _FINEST_RUNG or self.limit < 1


class _Open:
    """One graph, ready to be scheduled."""

    def __init__(self, index: int, graph: Graph, swap_bandwidth: float | None) -> None:
        self.index, self.declared, self._swap_bandwidth = index, prune(graph), swap_bandwidth
        self.work = reorder(self.declared)
        tensors = self.declared.tensors.values()
        self.held = sum(t.nbytes for t in tensors if t.external and t.base is None and not t.swapped)

    @cached_property
    def _recomputer(self) -> Recomputer:
        return Recomputer(self.work, self._swap_bandwidth)

    def steps(self, limit: int | None) -> Sequence[Op] | None:
        return self.work.ops if limit is None else self._recomputer.schedule(limit)


class Search:
    """The schedules of one computation, given as alternative graphs from the fastest to the most finely tiled.

    Each graph comes from a function, and only one exists at a time, because the memory that planning takes counts
    against a budget too. The schedules that can be reached do not depend on the question that is asked, so a tighter
    budget never gives a higher peak. `runtime_bytes` gives the allowance for steps of the graph that was made last.
    `setup_bytes` is what getting a plan ready takes before its arena is used, so no peak has less working memory.
    """

    def __init__(
        self,
        graphs: Sequence[Callable[[], Graph]],
        *,
        runtime_bytes: Callable[[Sequence[Op]], int] = lambda steps: 0,
        setup_bytes: int = 0,
        swap_bandwidth: float | None = None,
    ) -> None:
        self._setup_bytes, self._slowest = setup_bytes, _SLOWEST
        self._graphs, self._runtime_bytes, self._swap_bandwidth = graphs, runtime_bytes, swap_bandwidth
        self._ladders: list[_Ladder] = []
        self._current: _Open | None = None
        self.fastest_seconds = self._ladder(0).schedules[0].seconds

    def plain(self) -> Plan:
        """The first graph with nothing recomputed. Each plan is of the graph that was asked for last."""
        return self._plan(self._ladders[0].schedules[0])

    def leanest(self, seconds: float) -> Plan:
        """The plan with the least memory among those that take at most `seconds`."""
        return self._plan(self._leanest(seconds))

    def fastest(self, budget: int, enough: float = 0.0, last_resort: Callable[[], Graph] | None = None) -> Plan:
        """The fastest plan whose peak is at most `budget`. Any plan that takes `enough` seconds or less will do.

        If none fits, `last_resort` adds one more graph, and means that even a very slow plan is better than none.
        """
        ample = self._leanest(enough)
        if ample.peak_bound <= budget and (plan := self._plan(ample)).peak_bytes <= budget:
            return plan
        schedules = [s for s in self._within(self._slowest * self.fastest_seconds) if s.peak_bound < ample.peak_bound]
        for schedule in sorted(schedules, key=lambda schedule: (schedule.seconds, schedule.peak_bound)):
            if schedule.peak_bound <= budget and (plan := self._plan(schedule)).peak_bytes <= budget:
                return plan
        if last_resort is not None:
            self._graphs, self._slowest = [*self._graphs, last_resort], _LAST_RESORT
            return self.fastest(budget, enough)
        first, *others = sorted([*schedules, ample], key=lambda schedule: schedule.peak_bound)
        least = self._plan(first)
        for schedule in others:
            if schedule.peak_bound < least.peak_bytes:
                least = min(least, self._plan(schedule), key=lambda plan: plan.peak_bytes)
        parts = ", ".join(f"{part.replace('_', ' ')} {size / 2**20:,.1f}" for part, size in least.parts.items() if size)
        raise BudgetError(
            f"The budget is {budget:,} bytes ({budget / 2**20:,.1f} MiB), but the smallest plan needs "
            f"{least.peak_bytes:,} ({least.peak_bytes / 2**20:,.1f} MiB). In MiB, that is: {parts}.",
            least.peak_bytes,
        )

    def _leanest(self, seconds: float) -> _Schedule:
        schedules = self._within(max(seconds, self.fastest_seconds))
        least = min(schedules, key=lambda schedule: schedule.peak_bound)
        enough = least.peak_bound + _WORTHWHILE * least.working_bound
        return min((s for s in schedules if s.peak_bound <= enough), key=lambda s: s.seconds)

    def _plan(self, schedule: _Schedule) -> Plan:
        graph = self._open(schedule.graph)
        steps = graph.steps(schedule.limit)
        assert steps is not None
        plan = place(steps, graph.declared)
        check(plan, graph.declared)
        runtime = max(self._runtime_bytes(steps), self._setup_bytes - (plan.peak_bytes - graph.held))
        return replace(plan, runtime_bytes=runtime, fastest_seconds=self.fastest_seconds)

    def _open(self, index: int) -> _Open:
        if self._current is None or self._current.index != index:
            self._current = None
            self._current = _Open(index, self._graphs[index](), self._swap_bandwidth)
        return self._current

    def _ladder(self, index: int) -> _Ladder:
        if index == len(self._ladders):
            work = self._open(index).work
            arena = most_alive(work.ops, work)
            self._ladders.append(_Ladder([self._summary(index, None, work.ops, arena)], arena, arena))
        return self._ladders[index]

    def _summary(self, index: int, limit: int | None, steps: Sequence[Op], arena: int) -> _Schedule:
        working = arena + max((step.scratch for step in steps), default=0) + self._runtime_bytes(steps)
        return _Schedule(index, limit, sum(step.cost for step in steps), working + self._open(index).held, working)

    def _descend(self, index: int) -> None:
        ladder, graph = self._ladders[index], self._open(index)
        limit = int(ladder.limit * ladder.rung)
        steps = graph.steps(limit)
        if steps is not None and (arena := most_alive(steps, graph.work)) < ladder.arena_bound:
            ladder.schedules.append(self._summary(index, limit, steps, arena))
            ladder.arena_bound, ladder.limit = arena, min(limit, arena)
        else:
            ladder.rung **= 0.5

    def _within(self, seconds: float) -> list[_Schedule]:
        found: list[_Schedule] = []
        least, fruitless = float("inf"), 0
        for index in range(len(self._graphs)):
            ladder = self._ladder(index)
            while ladder.schedules[-1].seconds <= seconds and not ladder.ended:
                self._descend(index)
            found += (schedule for schedule in ladder.schedules if schedule.seconds <= seconds)
            lowest = ladder.schedules[-1].peak_bound
            # Past some point finer tiles only add work, and it shows as graphs that get no lower than earlier ones.
            fruitless = fruitless + 1 if ladder.ended and lowest > least else 0
            least = min(least, lowest)
            if ladder.schedules[0].seconds > seconds or fruitless == _PATIENCE:
                break
        return found


def make_plan(graph: Graph, *, budget: int | None = None, swap_bandwidth: float | None = None) -> Plan:
    """Plan one graph. With a budget in bytes, tensors are recomputed as needed to keep `peak_bytes` within it.

    With `swap_bandwidth`, in bytes a second, they are swapped out instead where that is cheaper.
    """
    search = Search([lambda: graph], swap_bandwidth=swap_bandwidth)
    return replace(search.plain() if budget is None else search.fastest(budget), budget=budget, nodes=outline(graph))
