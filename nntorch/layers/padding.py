"""nntrainer's `padding` property."""

from collections.abc import Sequence
from typing import Annotated, Any

from nntorch.layers.properties import items, whole

Sides = list[tuple[int, int]]


def _padding(value: Any) -> str | tuple[int, ...]:
    if str(value).lower() in ("valid", "same", "causal"):
        return str(value).lower()
    try:
        return tuple(whole(size, 0) for size in items(value))
    except ValueError:
        raise ValueError("valid, same, causal, or sizes such as 1,1") from None


Padding = Annotated[str | tuple[int, ...], _padding]


def sides(padding: Padding, sizes: Sequence[int], windows: Sequence[int], strides: Sequence[int]) -> Sides:
    """The cells to add before and after each spatial axis. `windows` are kernel sizes after dilation."""
    rank = len(sizes)
    if padding == "valid":
        return [(0, 0)] * rank
    if padding in ("same", "causal"):
        if padding == "causal" and rank != 1:
            raise ValueError("causal padding is for conv1d only")
        totals = [max(k - 1 - (size - 1) % s, 0) for size, k, s in zip(sizes, windows, strides, strict=True)]
        return [(total, 0) if padding == "causal" else (total // 2, total - total // 2) for total in totals]
    assert isinstance(padding, tuple)
    if len(padding) == 2 * rank:
        return list(zip(padding[::2], padding[1::2], strict=True))
    if len(padding) in (1, rank):
        return [(size, size) for size in padding * (rank // len(padding))]
    raise ValueError(f"padding has {len(padding)} sizes, but must have one, one for each axis, or two for each axis")


def fitted_sides(padding: Padding, sizes: Sequence[int], windows: Sequence[int], strides: Sequence[int]) -> Sides:
    """As `sides`, checking that a window fits."""
    added = sides(padding, sizes, windows, strides)
    padded = tuple(size + sum(both) for size, both in zip(sizes, added, strict=True))
    if any(size < window for size, window in zip(padded, windows, strict=True)):
        raise ValueError(f"its window of {tuple(windows)} is larger than the padded input of {padded}")
    return added


def symmetric(added: Sides) -> list[int] | None:
    """The padding as torch's kernels take it, if they can."""
    return [before for before, _ in added] if all(before == after for before, after in added) else None


def for_pad(added: Sides) -> list[int]:
    """The padding as `F.pad` takes it."""
    return [size for both in reversed(added) for size in both]
