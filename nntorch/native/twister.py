"""torch's Bernoulli draws on the CPU, a vector at a time.

torch takes two words of a Mersenne Twister for each draw, and compares their low 53 bits with the probability.
"""

import math
from collections.abc import Callable

import torch
from llvmlite import ir
from torch import Tensor

from nntorch.native.emit import INDEX, LANE, Code, Pointer, Value, Variable
from nntorch.native.launch import launch

#: The twister's words, and the distance to the middle one of its recurrence.
_WORDS, _MIDDLE = 624, 397
#: Draws are made this many at a time, so that their words stay in the first-level cache.
_CHUNK = 2048
# A generator's state begins with the seed (8 bytes), the words left plus one (4), a flag (4), the position (8) and
# the words (8 each). These are its places in units of 4 bytes.
_LEFT, _POSITION, _FIRST_WORD = 2, 4, 6


def bernoulli(mask: Tensor, p: float, generator: torch.Generator | None) -> Callable[[], None]:
    """A call that fills a dense mask in the order of its memory, and moves the generator on as torch would."""
    source, below = generator or torch.default_generator, math.ceil(p * 2**53)

    def run() -> None:
        state = source.get_state()
        launch(_draw, 1, (mask, state.view(torch.int32)), (mask.numel(), below))()
        source.set_state(state)

    launch(_draw, 1, (mask, source.get_state().view(torch.int32)), (0, 0))  # Compiles it now, not in a step.
    return run


def _tempered(word: Value) -> Value:
    word ^= word >> 11
    word ^= (word << 7) & 0x9D2C5680
    word ^= (word << 15) & 0xEFC60000
    return word ^ (word >> 18)


def _draw(code: Code, task: Value, scratch: Pointer, mask: Pointer, state: Pointer, count: Value, below: Value) -> None:
    """`words` holds the twister's state and then the words that follow it, of which `used` have been drawn."""
    words, stored = Pointer(code, scratch.raw, LANE), state + _FIRST_WORD
    with code.loop(_WORDS) as at:
        (words + at).store((stored + at * 2).item())
    used = Variable(code.constant(_WORDS + 1) - (state + _LEFT).item().cast("sext", INDEX))

    with code.loop(count, _CHUNK) as done:
        draws = (count - done).min(_CHUNK)
        end = used.value + draws * 2
        last_state = (end - 1) // _WORDS * _WORDS
        with code.loop(last_state, code.lanes) as at:
            following = (words + (at + 1)).load()
            mixed = ((words + at).load() & 0x80000000) | (following & 0x7FFFFFFF)
            twisted = (mixed >> 1) ^ (following & 1).equals(1).select(following.like(0x9908B0DF), 0)
            (words + (at + _WORDS)).store((words + (at + _MIDDLE)).load() ^ twisted)
        with code.loop(draws, code.lanes) as at:
            pairs = [(words + (used.value + at * 2 + half)).load() for half in (0, code.lanes)]
            high, low = (_tempered(pairs[0].shuffle(pairs[1], range(odd, 2 * code.lanes, 2))) for odd in (0, 1))
            bits = ((high & 0x1FFFFF).cast("zext", INDEX) << 32) | low.cast("zext", INDEX)
            drawn, to = (bits < below.splat()).cast("zext", ir.IntType(8)), mask + (done + at)
            with code.when(draws - at >= code.lanes):
                to.store(drawn)
            with code.when(draws - at < code.lanes):
                to.store(drawn, code.first_lanes(draws - at))
        with code.loop(_WORDS, code.lanes) as at:
            (words + at).store((words + (last_state + at)).load())
        used.value = end - last_state

    with code.loop(_WORDS) as at:
        (stored + at * 2).store((words + at).item())
    (state + _LEFT).store((code.constant(_WORDS + 1) - used.value).cast("trunc", LANE))
    (state + _POSITION).store(used.value.cast("trunc", LANE))
