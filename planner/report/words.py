"""The wording and colours that every form of the report shares."""

from collections.abc import Sequence
from pathlib import Path

from humanfriendly import format_size

#: Labels and colours of roles, parts of the peak and kinds of step. Each colour reads on white and on near-black.
LEGEND = {
    "weight": ("weights", "#8b6fd6"),
    "buffer": ("buffers", "#b9a6e8"),
    "optimizer_state": ("optimizer state", "#d66fa8"),
    "input": ("inputs", "#d9b53f"),
    "constant": ("constants", "#a89a72"),
    "activation": ("activations", "#4c8fe0"),
    "recompute": ("recomputed", "#35b59a"),
    "swap_in": ("swapped in", "#8fbf4d"),
    "gradient": ("gradients", "#f08c42"),
    "scratch": ("scratch", "#94a0b2"),
    "arena": ("arena", "#4c8fe0"),
    "kernel_scratch": ("kernel scratch", "#94a0b2"),
    "runtime": ("runtime", "#66728a"),
    "other": ("other", "#a89a72"),
    "forward": ("forward", "#4c8fe0"),
    "calc_derivative": ("input gradient", "#f08c42"),
    "calc_gradient": ("weight gradient", "#d9534f"),
    "apply_gradient": ("update", "#8b6fd6"),
    "swap_out": ("swapped out", "#5f8a2b"),
}
#: By rank, and then again from the start. The first four are SINGA's black, red, yellow and blue.
PARTITIONS = ("#66728a", "#d9534f", "#d9b53f", "#4c8fe0", "#35b59a", "#d66fa8", "#8fbf4d", "#f08c42")


def label(key: str) -> str:
    return LEGEND[key][0]


def colour(key: str) -> str:
    return LEGEND[key][1]


def size(nbytes: int) -> str:
    return format_size(nbytes, binary=True)


def duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.{0 if seconds >= 0.1 else 2}f} ms"


def shape(sizes: Sequence[int]) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, sizes)) or "scalar"


def printable(name: str) -> str:
    """`name` with control characters spelled out, so that it cannot steer a terminal or break a file."""
    return name if name.isprintable() else repr(name)[1:-1]


def short_source(source: str) -> str:
    """A "file:line" from the top of its installed package, or from the current folder."""
    return source.rpartition("site-packages/")[2].removeprefix(f"{Path.cwd()}/")
