"""Gather cones into loops, so that what they stream is computed once and what they pass on stays in cache."""

from collections.abc import Iterable
from dataclasses import dataclass

import networkx as nx

from nntorch.program import Storage
from nntorch.tiling.cuts import Cut
from nntorch.tiling.price import Price, Pricer
from nntorch.tiling.streams import Cone, Level

#: How many regions may lie between two that merge, and how many earlier regions each new one tries to join.
_MAX_BETWEEN, _MAX_PARTNERS = 3, 4


@dataclass(eq=False, slots=True)
class Region:
    #: The members that run only here. The rest are streamed, and may run in other regions too.
    sinks: frozenset[int]
    members: frozenset[int]
    cuts: list[Cut]
    local: frozenset[Storage]
    price: Price


class Merger:
    """Takes the cones in program order. `order` holds the dependencies between them, by the position of each."""

    def __init__(self, cones: dict[int, Cone], order: nx.DiGraph, pricer: Pricer, level: Level) -> None:
        self.pricer, self.level, self.uses = pricer, level, pricer.uses
        self.consumers: dict[Storage, set[int]] = {}
        for sink, cone in cones.items():
            for member in cone.members:
                for ref in self.uses.calls[member].inputs:
                    self.consumers.setdefault(ref.storage, set()).add(sink)
        self.graph: nx.DiGraph = nx.DiGraph()
        self.home: dict[int, Region] = {}
        #: The sinks that each region depends on, its own included, as a set of bits.
        self.upstream: dict[Region, int] = {}
        sharing: dict[int, list[int]] = {}
        for sink, cone in cones.items():
            region = self._region(frozenset([sink]), cone.members, cone.cuts)
            self._enter(region, {self.home[before] for before in order.predecessors(sink)}, set())
            partners = {other for member in cone.members for other in sharing.get(member, ())[-_MAX_PARTNERS:]}
            for member in cone.members:
                sharing.setdefault(member, []).append(sink)
            for other in sorted(partners | self._feeders(sink, cone), reverse=True) if cone.cuts else ():
                self._merge(self.home[other], self.home[sink])

    def regions(self) -> list[Region]:
        def position(region: Region) -> tuple[int, int]:
            # Updates come last in the program, and must not drag the rest of their region there.
            calls = self.uses.calls
            own = [sink for sink in region.sinks if calls[sink].origin.phase != "apply_gradient"] or region.sinks
            return calls[max(own)].origin.segment, max(own)

        return list(nx.lexicographical_topological_sort(self.graph, key=position))

    def _feeders(self, sink: int, cone: Cone) -> set[int]:
        """The writers of a light cone's large inputs, which it can read while each tile is still in cache.

        Not if both the input and the result are kept: then either could no longer be recomputed without the other.
        """
        calls = [self.uses.calls[member] for member in cone.members]
        if any(call.kernel.heavy for call in calls):
            return set()
        made = sum(ref.nbytes for ref in self.uses.calls[sink].results if ref.storage in self.uses.readers)
        large = (ref.storage for call in calls for ref in call.inputs if ref.nbytes > self.level.tile)
        passed = (storage for storage in large if 2 * made <= storage.nbytes or self.consumers[storage] == {sink})
        return {writer for storage in passed if (writer := self.uses.writer.get(storage, -1)) in self.home}

    def _region(self, sinks: frozenset[int], members: frozenset[int], cuts: list[Cut]) -> Region:
        local = frozenset(
            ref.storage
            for member in members
            for ref in self.uses.calls[member].results
            if member not in sinks
            or (self.uses.private(ref.storage) and self.consumers.get(ref.storage, set()) <= sinks)
        )
        return Region(sinks, members, cuts, local, self.pricer.best(members, cuts, local, self.level))

    def _enter(self, region: Region, before: set[Region], after: set[Region]) -> None:
        self.home.update(dict.fromkeys(region.sinks, region))
        self.graph.add_node(region)
        self.graph.add_edges_from([*((other, region) for other in before), *((region, other) for other in after)])
        bits = sum(1 << sink for sink in region.sinks)
        for other in before:
            bits |= self.upstream[other]
        stack = [region]
        while stack:
            known = self.upstream.get(top := stack.pop(), 0)
            if known | bits != known:
                self.upstream[top] = known | bits
                stack += self.graph.successors(top)

    def _merge(self, first: Region, second: Region) -> None:
        if first is second or not first.cuts:
            return
        group = self._with_between(first, second) or self._with_between(second, first)
        if group is None:
            return
        cuts = group[0].cuts
        for region in group[1:]:
            cuts = [both for cut in cuts for other in region.cuts if (both := cut.join(other))]
        sinks = frozenset(sink for region in group for sink in region.sinks)
        if not cuts or len({self.uses.calls[sink].origin.segment for sink in sinks}) > 1 or self._gated(group):
            return
        merged = self._region(sinks, frozenset(m for region in group for m in region.members), cuts)
        if merged.price.score <= sum(region.price.score for region in group):
            before = {other for region in group for other in self.graph.predecessors(region)}.difference(group)
            after = {other for region in group for other in self.graph.successors(region)}.difference(group)
            self.graph.remove_nodes_from(group)
            self._enter(merged, before, after)

    def _depends(self, region: Region, on: Region) -> bool:
        return bool(self.upstream[region] >> min(on.sinks) & 1)

    def _with_between(self, first: Region, second: Region) -> list[Region] | None:
        """The two, and every region on a path from the first to the second. None if those are too many."""
        if self._depends(first, second):
            return None
        group, stack = {second: None}, [second]
        while stack:
            for other in self.graph.predecessors(stack.pop()):
                if other is not first and other not in group and self._depends(other, first):
                    if len(group) > _MAX_BETWEEN or len(other.members) > 1:
                        return None
                    group[other] = None
                    stack.append(other)
        return [first, *group]

    def _gated(self, group: Iterable[Region]) -> bool:
        """No weight may change in a loop that is still computing the loss."""
        calls = [self.uses.calls[sink] for region in group for sink in region.sinks]
        gates = any(ref.storage in self.uses.outputs for call in calls for ref in call.results + call.mutated)
        return gates and any(call.origin.phase == "apply_gradient" for call in calls)
