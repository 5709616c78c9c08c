"""Which batch shapes are worth a plan of their own."""

from collections import Counter

#: The shape of each tensor of a batch.
Sizes = tuple[tuple[int, ...], ...]

#: So many shapes are planned as soon as they appear, and so many more that only have another number of samples.
_AT_ONCE, _OTHER_COUNTS = 2, 3
#: The next shape has to be seen this often, and each one after it twice as often as the one before.
_SIGHTINGS = 16
#: Counts start again when there are this many, so that they take bounded memory.
_MAX_COUNTED = 2048


class Admission:
    """Planning takes as long as many steps, and most lengths in an epoch of text come up only a few times.

    The rule counts calls and reads no clock, so two runs of one script round their numbers in the same way.
    """

    def __init__(self) -> None:
        self._admitted: set[Sizes] = set()
        self._samples: set[Sizes] = set()
        self._seen: Counter[Sizes] = Counter()
        self._at_once, self._other_counts, self._sightings = _AT_ONCE, _OTHER_COUNTS, _SIGHTINGS

    def admits(self, sizes: Sizes) -> bool:
        if sizes in self._admitted:
            return True
        if len(self._seen) == _MAX_COUNTED:
            self._seen.clear()
        self._seen[sizes] += 1
        sample = tuple(shape[1:] for shape in sizes)
        if self._other_counts and sample in self._samples:
            self._other_counts -= 1
        elif self._at_once:
            self._at_once -= 1
        elif self._seen[sizes] >= self._sightings:
            self._sightings *= 2
        else:
            return False
        self._admitted.add(sizes)
        self._samples.add(sample)
        return True
