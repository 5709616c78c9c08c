"""Decide which calls are streamed: their results never exist whole, and each reader computes the tiles it needs."""

import math
from dataclasses import dataclass

from nntorch.program import Call, Storage, Uses
from nntorch.tiling.cuts import Cut

#: The most calls, and heavy calls, that one reader repeats.
_MAX_CALLS, _MAX_HEAVY = 48, 4


@dataclass(frozen=True)
class Level:
    """How finely to tile."""

    #: Tensors of at least this size are streamed at any price. Smaller ones are where it is nearly free.
    stream_from: float
    #: Tensors below this size are left whole.
    smallest: int
    #: The range of tile sizes to choose from.
    tile: int
    largest_tile: float


@dataclass(frozen=True, slots=True)
class Cone:
    """A call, with the streamed calls that it runs again."""

    members: frozenset[int]
    cuts: list[Cut]
    #: The last position in the program at which the members still give the same results.
    deadline: float


def cones(uses: Uses, cuts: list[list[Cut]], level: Level) -> dict[int, Cone]:
    """The cone of every call that is not streamed, by position."""
    refused: set[int] = set()
    while True:
        attempt = _Attempt(uses, cuts, level, refused)
        if attempt.settled:
            return {index: cone for index, cone in enumerate(attempt.cones) if index not in attempt.streamed}


class _Attempt:
    """One pass in program order. A reader that cannot stream an input refuses it, and earlier cones are then stale."""

    def __init__(self, uses: Uses, cuts: list[list[Cut]], level: Level, refused: set[int]) -> None:
        self.uses, self.level, self.refused = uses, level, refused
        self.cones: list[Cone] = []
        self.streamed: set[int] = set()
        self.settled = True
        for index, call in enumerate(uses.calls):
            self.cones.append(self._cone(index, call, cuts[index]))
            if index not in refused and self._streams(index, call):
                self.streamed.add(index)

    def _size(self, index: int) -> int:
        results = self.uses.calls[index].results
        return max((ref.storage.nbytes for ref in results if ref.storage in self.uses.readers), default=0)

    def _cone(self, index: int, call: Call, own: list[Cut]) -> Cone:
        writers = dict.fromkeys(self.uses.writer.get(ref.storage) for ref in call.inputs)
        sources = sorted((w for w in writers if w in self.streamed), key=self._size, reverse=True)  # type: ignore[arg-type]
        cuts, members, deadline = own, frozenset([index]), math.inf
        for source in sources:
            assert source is not None
            cone = self.cones[source]
            joined = [both for cut in cuts if (both := next(filter(None, map(cut.join, cone.cuts)), None))]
            wider = members | cone.members
            heavy = sum(self.uses.calls[member].kernel.heavy for member in wider)
            if joined and index <= cone.deadline and len(wider) <= _MAX_CALLS and heavy <= _MAX_HEAVY:
                cuts, members, deadline = joined, wider, min(deadline, cone.deadline)
            else:
                self.refused.add(source)
                self.streamed.discard(source)
                self.settled = False
        deadline = min([deadline, *(self.uses.next_mutation(ref.storage, index) for ref in call.inputs)])
        return Cone(members, cuts, deadline)

    def _streams(self, index: int, call: Call) -> bool:
        size, cone = self._size(index), self.cones[index]
        if size < self.level.smallest or not call.pure or not all(self.uses.private(r.storage) for r in call.results):
            return False
        if not any(all(cut.spans[ref.storage] for ref in call.results) for cut in cone.cuts):
            return False
        if size >= self.level.stream_from:
            return True
        readers = {reader for ref in call.results for reader in self.uses.readers.get(ref.storage, ())}
        if any(self.uses.calls[reader].kernel.best_whole for reader in readers):
            return False
        if any(self.uses.calls[member].kernel.heavy for member in cone.members):
            return False
        if any(ref.nbytes > size for ref in call.inputs):  # It makes things smaller, so it is the thing to keep.
            return False
        return len(readers) == 1 or self._is_free(cone, size, max(readers))

    def _is_free(self, cone: Cone, size: int, last_reader: int) -> bool:
        """Whether its readers can compute it from little more than its own size, in tensors that are kept anyway."""
        leaves: set[Storage] = {ref.storage for member in cone.members for ref in self.uses.calls[member].inputs}
        leaves = {leaf for leaf in leaves if self.uses.writer.get(leaf) not in cone.members}
        retained = (leaf for leaf in leaves if not leaf.external and self.uses.readers[leaf][-1] < last_reader)
        return sum(leaf.nbytes for leaf in leaves) <= 1.5 * size and sum(leaf.nbytes for leaf in retained) <= size / 2
