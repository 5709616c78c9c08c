"""Choose an execution order that keeps few bytes alive."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from heapq import heappop, heappush

import networkx as nx

from planner.graph import dependencies
from planner.lifespans import most_alive
from planner.prune import Work
from planner.records import Op


def reorder(work: Work) -> Work:
    """The declared order, with ops that take memory run late and ops that give it back run early."""
    graph = dependencies(work.ops)
    early = _release_early(work.ops, graph, work)
    late = _release_early(_allocate_late(early, graph, work), graph, work)
    return replace(work, ops=tuple(min(late, early, work.ops, key=lambda ops: most_alive(ops, work))))


def _allocate_late(ops: Sequence[Op], graph: nx.DiGraph, work: Work) -> list[Op]:
    """Move an op to just before its first dependant, if its results are larger than the inputs that this retains."""
    # A moved op's key extends the key of its dependant, and the closing 0 sorts that dependant after it.
    key: dict[str, tuple[int, ...]] = {op.name: (index, 0) for index, op in enumerate(ops)}
    last_use = {name: index for index, op in enumerate(ops) for name in (*op.reads, *op.mutates)}
    for index, op in reversed(list(enumerate(ops))):
        target = min((key[name] for name in graph.successors(op.name)), default=None)
        if target is None or ops[target[0]].segment != op.segment or op.effect or op.mutates:
            continue
        retained = sum(work.sizes.get(name, 0) for name in op.reads if last_use[name] < target[0])
        if retained < sum(work.sizes.get(name, 0) for name in op.writes):
            key[op.name] = (*target[:-1], index - len(ops), 0)
            last_use.update((name, max(last_use[name], target[0])) for name in op.reads)
    return sorted(ops, key=lambda op: key[op.name])


def _release_early(ops: Sequence[Op], graph: nx.DiGraph, work: Work) -> list[Op]:
    """Follow `ops`, but run an op as soon as it is ready and frees at least what it takes."""
    by_name = {op.name: op for op in ops}
    waiting = dict(graph.in_degree)
    uses = Counter(name for op in ops for name in {*op.reads, *op.mutates})
    users: dict[str, list[Op]] = {}
    for op in ops:
        for name in {*op.reads, *op.mutates}:
            users.setdefault(name, []).append(op)

    def pays(op: Op) -> bool:
        freed = sum(work.sizes.get(name, 0) for name in op.reads if uses[name] == 1 and name not in work.kept)
        return freed >= sum(work.sizes.get(name, 0) for name in op.writes)

    def entry(op: Op) -> tuple[int, int, str]:
        return sum(work.sizes.get(name, 0) for name in op.writes), position[op.name], op.name

    position = {op.name: index for index, op in enumerate(ops)}
    done: dict[str, Op] = {}
    for first in ops:
        heap = [entry(first)]
        while heap:
            op = by_name[heappop(heap)[2]]
            if op.name in done or waiting[op.name] or op.segment != first.segment or not (op is first or pays(op)):
                continue
            done[op.name] = op
            for name in dict.fromkeys((*op.reads, *op.mutates)):
                uses[name] -= 1
                for user in users[name] if uses[name] == 1 else ():
                    heappush(heap, entry(user))
            for name in graph.successors(op.name):
                waiting[name] -= 1
                heappush(heap, entry(by_name[name]))
    return list(done.values())
