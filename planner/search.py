"""Choose among orders, recomputations and alternative graphs, by memory and by time."""

from collections.abc import Iterable, Iterator, Sequence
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
from planner.prune import Work, prune
from planner.recompute import Recomputer
from planner.records import Op

#: Each schedule of a graph is asked to hold this share of what the one before it held.
_RUNG = 0.85
#: Schedules this many times slower than the fastest are of no use to anyone.
_SLOWEST = 6.0
#: Saving less than this share of the memory that planning can affect is not worth any time.
_WORTHWHILE = 0.02


@dataclass(frozen=True)
class _Schedule:
    graph_index: int
    declared: Work
    steps: Sequence[Op]
    runtime_bytes: int

    @cached_property
    def seconds(self) -> float:
        return sum(step.cost for step in self.steps)

    @cached_property
    def arena_bound(self) -> int:
        return most_alive(self.steps, self.declared)

    @cached_property
    def working_bound(self) -> int:
        return self.arena_bound + max((step.scratch for step in self.steps), default=0) + self.runtime_bytes

    @cached_property
    def peak_bound(self) -> int:
        tensors = self.declared.tensors.values()
        return self.working_bound + sum(t.nbytes for t in tensors if t.external and t.base is None and not t.swapped)

    @cached_property
    def plan(self) -> Plan:
        return replace(place(self.steps, self.declared), runtime_bytes=self.runtime_bytes)


class Search:
    """The schedules of one computation, given as alternative graphs from the fastest to the most finely tiled.

    Graphs and schedules are made only as far as a question needs them. The set that can be reached does not depend
    on the question, so a tighter budget never gives a higher peak.
    """

    def __init__(self, graphs: Iterable[Graph], *, runtime_bytes: int = 0, swap_bandwidth: float | None = None) -> None:
        self._graphs = enumerate(graphs)
        self._runtime_bytes, self._swap_bandwidth = runtime_bytes, swap_bandwidth
        self._ladders: list[tuple[list[_Schedule], Iterator[_Schedule]]] = []
        #: Which of the graphs the last plan was made from.
        self.chosen = 0
        self._open_next()

    @property
    def fastest_seconds(self) -> float:
        return self._ladders[0][0][0].seconds

    def plain(self) -> Plan:
        """The first graph with nothing recomputed."""
        return self._finish(self._ladders[0][0][0])

    def leanest(self, seconds: float) -> Plan:
        """The plan with the least memory among those that take at most `seconds`."""
        schedules = self._within(max(seconds, self.fastest_seconds))
        least = min(schedules, key=lambda schedule: schedule.peak_bound)
        enough = least.peak_bound + _WORTHWHILE * least.working_bound
        return self._finish(min((s for s in schedules if s.peak_bound <= enough), key=lambda s: s.seconds))

    def fastest(self, budget: int) -> Plan:
        """The fastest plan whose peak is at most `budget`."""
        schedules = self._within(_SLOWEST * self.fastest_seconds)
        for schedule in sorted(schedules, key=lambda schedule: (schedule.seconds, schedule.peak_bound)):
            if schedule.peak_bound <= budget and schedule.plan.peak_bytes <= budget:
                return self._finish(schedule)
        schedules.sort(key=lambda schedule: schedule.peak_bound)
        least = schedules[0].plan
        for schedule in schedules:
            if schedule.peak_bound < least.peak_bytes and schedule.plan.peak_bytes < least.peak_bytes:
                least = schedule.plan
        parts = ", ".join(f"{part.replace('_', ' ')} {size / 2**20:,.1f}" for part, size in least.parts.items() if size)
        raise BudgetError(
            f"The budget is {budget:,} bytes ({budget / 2**20:,.1f} MiB), but the smallest plan needs "
            f"{least.peak_bytes:,} ({least.peak_bytes / 2**20:,.1f} MiB). In MiB, that is: {parts}.",
            least.peak_bytes,
        )

    def _finish(self, schedule: _Schedule) -> Plan:
        check(schedule.plan, schedule.declared)
        self.chosen = schedule.graph_index
        return replace(schedule.plan, fastest_seconds=self.fastest_seconds)

    def _open_next(self) -> bool:
        for index, graph in self._graphs:
            ladder = self._ladder(index, prune(graph))
            self._ladders.append(([next(ladder)], ladder))
            return True
        return False

    def _within(self, seconds: float) -> list[_Schedule]:
        found: list[_Schedule] = []
        index = 0
        while index < len(self._ladders) or self._open_next():
            made, ladder = self._ladders[index]
            while made[-1].seconds <= seconds and (schedule := next(ladder, None)):
                made.append(schedule)
            found += (schedule for schedule in made if schedule.seconds <= seconds)
            if made[0].seconds > seconds:
                break
            index += 1
        return found

    def _ladder(self, index: int, declared: Work) -> Iterator[_Schedule]:
        """Ever leaner schedules of one graph. After a limit that fails, the rungs get closer together."""
        work = reorder(declared)
        best = _Schedule(index, declared, work.ops, self._runtime_bytes)
        yield best
        recomputer = Recomputer(work, self._swap_bandwidth)
        limit, rung = float(best.arena_bound), _RUNG
        while rung < 0.98 and limit >= 1:
            steps = recomputer.schedule(int(limit * rung))
            schedule = best if steps is None else _Schedule(index, declared, steps, self._runtime_bytes)
            if schedule.arena_bound < best.arena_bound:
                best, limit = schedule, min(limit * rung, schedule.arena_bound)
                yield best
            else:
                rung **= 0.5


def make_plan(graph: Graph, *, budget: int | None = None, swap_bandwidth: float | None = None) -> Plan:
    """Plan one graph. With a budget in bytes, tensors are recomputed as needed to keep `peak_bytes` within it.

    With `swap_bandwidth`, in bytes a second, they are swapped out instead where that is cheaper.
    """
    search = Search([graph], swap_bandwidth=swap_bandwidth)
    return replace(search.plain() if budget is None else search.fastest(budget), budget=budget, nodes=outline(graph))
