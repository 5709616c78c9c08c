"""Which batch shapes are worth a plan of their own."""

from collections import Counter

from nntorch.trace.batch import Sizes

#: So many shapes are planned as soon as they appear, and so many more that only have another number of samples.
_AT_ONCE, _OTHER_COUNTS = 3, 3
#: The next shape has to be seen this often, and each one after it that many times more.
_SIGHTINGS = 16
#: Counts start again when there are this many, so that they take bounded memory.
_MAX_COUNTED = 2048


class Admission:
    """Planning takes as long as many steps, and most lengths in an epoch of text come up only a few times.

    The rule counts calls and reads no clock, so two runs of one script round their numbers in the same way.
    """

    def __init__(self) -> None:
        self.admitted: set[Sizes] = set()
        self._seen: Counter[Sizes] = Counter()
        self._at_once, self._other_counts, self._sightings = _AT_ONCE, _OTHER_COUNTS, _SIGHTINGS
        self._crowded = False

    def admits(self, sizes: Sizes) -> bool:
        if sizes in self.admitted:
            return True
        if len(self._seen) == _MAX_COUNTED:
            self._seen.clear()
        self._seen[sizes] += 1
        if self._at_once:
            self._at_once -= 1
        elif self._other_counts and _sample(sizes) in map(_sample, self.admitted):
            self._other_counts -= 1
        elif self._seen[sizes] >= self._sightings:
            # Once plans push each other out, more of them gain nothing.
            self._sightings += self._sightings if self._crowded else _SIGHTINGS
        else:
            return False
        self.admitted.add(sizes)
        return True

    def forget(self, sizes: Sizes) -> None:
        """The shape has lost its plan, and has to earn another."""
        if sizes in self.admitted:
            self.admitted.remove(sizes)
            self._seen.pop(sizes, None)
            self._crowded = True


def _sample(sizes: Sizes) -> Sizes:
    return tuple(shape[1:] for shape in sizes)
