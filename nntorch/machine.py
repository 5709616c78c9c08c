"""Rough figures for each kind of device. Plans are chosen by ratios between them, so they need not be exact."""

from dataclasses import dataclass

import torch

from nntorch.program import Program

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Machine:
    flops: float
    #: Bytes a second from memory, from cache, and into memory that was just allocated.
    bandwidth: float
    cache_bandwidth: float
    fresh_bandwidth: float
    #: Bytes a second to and from where swapped tensors wait: a file, or for a GPU the host's memory.
    swap_bandwidth: float
    call_seconds: float
    #: A tile of this size stays in cache and is worth a call.
    tile_bytes: int
    #: Tensors below this size are left whole.
    smallest_bytes: int
    #: A batch up to this size is copied to a fixed place, which is quicker than binding its readers at every step.
    staged_bytes: int

    def eager_seconds(self, traced: Program, rewritten: Program, state_bytes: int) -> float:
        """What plain PyTorch would take: every result is newly allocated, and an update is many passes."""
        fresh = sum(ref.nbytes for call in traced.calls for ref in call.results if ref.nbytes > self.tile_bytes)
        moved = sum(ref.nbytes for call in traced.calls for ref in call.inputs + call.results)
        return (
            sum(call.kernel.flops(call) for call in rewritten.calls) / self.flops
            + (moved + 8 * state_bytes) / self.bandwidth
            + (fresh + state_bytes / 2) / self.fresh_bandwidth
            + 2 * self.call_seconds * len(traced.calls)
        )


CPU = Machine(
    flops=175e9,
    bandwidth=20e9,
    cache_bandwidth=60e9,
    fresh_bandwidth=4e9,
    swap_bandwidth=2e9,
    call_seconds=10e-6,
    tile_bytes=2 * MIB,
    smallest_bytes=256 * KIB,
    staged_bytes=32 * KIB,
)
GPU = Machine(
    flops=30e12,
    bandwidth=1.5e12,
    cache_bandwidth=1.5e12,
    fresh_bandwidth=float("inf"),
    swap_bandwidth=20e9,
    call_seconds=6e-6,
    tile_bytes=16 * MIB,
    smallest_bytes=1 * MIB,
    staged_bytes=32 * MIB,
)


def machine_for(device: torch.device) -> Machine:
    return CPU if device.type == "cpu" else GPU
