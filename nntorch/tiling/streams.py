"""Decide which calls are streamed: their results never exist whole, and each reader computes the tiles it needs."""

import math
from dataclasses import dataclass

from nntorch.program import Call, Storage, Uses
from nntorch.tiling.cuts import Cut

#: The most calls, and heavy calls, that one reader repeats.
_MAX_CALLS, _MAX_HEAVY = 48, 6
#: Over so few calls, it does not matter that a streamed call's inputs stay alive until its reader.
_NEARBY = 16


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
        self.uses, self.cuts, self.level, self.refused = uses, cuts, level, refused
        self.cones: list[Cone] = []
        self.streamed: set[int] = set()
        self.settled = True
        for index, call in enumerate(uses.calls):
            self.cones.append(self._bounded_cone(index))
            if index not in refused and self._streams(index, call):
                self.streamed.add(index)

    def _size(self, index: int) -> int:
        results = self.uses.calls[index].results
        return max((ref.storage.nbytes for ref in results if ref.storage in self.uses.readers), default=0)

    def _heavy(self, cone: Cone) -> int:
        return sum(self.uses.calls[member].kernel.heavy for member in cone.members)

    def _refuse(self, index: int) -> None:
        self.refused.add(index)
        self.streamed.discard(index)
        self.settled = False

    def _bounded_cone(self, index: int) -> Cone:
        """A cone that repeats too much is cut where the tensor is smallest, and of those where it is most used."""
        cone = self._cone(index)
        while self._heavy(cone) > _MAX_HEAVY or len(cone.members) > _MAX_CALLS:
            members = sorted(cone.members - {index})
            deep = [member for member in members if len(self.cones[member].members) * 4 >= len(members)] or members
            self._refuse(min(deep, key=lambda member: (self._size(member), -len(self._readers(member)), -member)))
            for member in members:
                self.cones[member] = self._cone(member)
            cone = self._cone(index)
        return cone

    def _readers(self, index: int) -> set[int]:
        return {reader for ref in self.uses.calls[index].results for reader in self.uses.readers.get(ref.storage, ())}

    def _cone(self, index: int) -> Cone:
        call = self.uses.calls[index]
        writers = dict.fromkeys(self.uses.writer.get(ref.storage, -1) for ref in call.inputs)
        cuts, members, deadline = self.cuts[index], frozenset([index]), math.inf
        for source in sorted((writer for writer in writers if writer in self.streamed), key=self._size, reverse=True):
            cone = self.cones[source]
            joined = [both for cut in cuts if (both := next(filter(None, map(cut.join, cone.cuts)), None))]
            if joined and index <= cone.deadline:
                cuts, members, deadline = joined, members | cone.members, min(deadline, cone.deadline)
            else:
                self._refuse(source)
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
        readers = self._readers(index)
        if self._heavy(cone) or any(self.uses.calls[reader].kernel.best_whole for reader in readers):
            return False
        if any(ref.nbytes > size for ref in call.inputs):  # It makes things smaller, so it is the thing to keep.
            return False
        read, retained = self._leaves(cone, max(readers))
        if len(readers) == 1:
            return max(readers) - index <= _NEARBY or retained <= size
        # Several readers each compute it again, so it must come from little, and from what is kept anyway.
        return read <= 1.5 * size and retained <= size / 2

    def _leaves(self, cone: Cone, last_reader: int) -> tuple[int, int]:
        """The bytes that the cone starts from, and those of them that would die before its last reader."""
        leaves: set[Storage] = {ref.storage for member in cone.members for ref in self.uses.calls[member].inputs}
        leaves = {leaf for leaf in leaves if self.uses.writer.get(leaf) not in cone.members}
        retained = (leaf for leaf in leaves if not leaf.external and self.uses.readers[leaf][-1] < last_reader)
        return sum(leaf.nbytes for leaf in leaves), sum(leaf.nbytes for leaf in retained)
