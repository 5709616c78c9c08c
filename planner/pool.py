"""The one buffer that a plan's tensors live in. This is the only part of the planner that uses torch."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch

from planner.errors import BudgetError
from planner.plan import Plan

_HUGE_PAGE = 2 << 20


class Pool:
    """One allocation on the CPU or a CUDA device, which any number of plans may use in turn.

    >>> pool = Pool(plan.arena_bytes)
    >>> pool.view(plan, "fc1:output0")
    """

    def __init__(self, nbytes: int, device: torch.device | str = "cpu") -> None:
        self.nbytes, self.device = nbytes, torch.device(device)
        try:
            self.buffer = _allocate(max(nbytes, 64), self.device)
        except (OSError, OverflowError, torch.OutOfMemoryError) as error:
            raise BudgetError(
                f"Could not allocate an arena of {nbytes:,} bytes on {self.device}: {error}. "
                "Set a budget that the device can hold, or use a smaller batch."
            ) from error
        self._typed: dict[torch.dtype, torch.Tensor] = {}

    def view(self, plan: Plan, name: str, step: int | None = None) -> torch.Tensor:
        """The tensor `name` where it sits at `step`, or at its first placement."""
        tensor = plan.tensors[name]
        spans = [span for span in tensor.placements if step is None or span.start <= step < span.stop]
        if not spans:
            raise KeyError(
                f"Tensor {name!r} has no place in the arena" + ("." if step is None else f" at step {step}.")
            )
        if plan.arena_bytes > self.nbytes:
            raise BudgetError(
                f"The plan needs {plan.arena_bytes:,} bytes of a pool of {self.nbytes:,}.", plan.arena_bytes
            )
        strides = tensor.strides or [math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape))]
        return self.at(spans[0].offset, tensor.shape, strides, getattr(torch, tensor.dtype))

    def at(self, offset: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A view that begins `offset` bytes into the pool."""
        if dtype not in self._typed:
            self._typed[dtype] = self.buffer[: self.buffer.numel() // 16 * 16].view(dtype)
        return self._typed[dtype].as_strided(shape, strides, offset // dtype.itemsize)


def _allocate(nbytes: int, device: torch.device) -> torch.Tensor:
    nbytes = -(-nbytes // 64) * 64
    if device.type != "cpu" or nbytes < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    # A private mapping goes back to the system when dropped, and a forked worker cannot write to the parent's.
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # Kernels built without huge pages reject the advice.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
