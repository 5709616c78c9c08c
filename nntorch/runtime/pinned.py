"""Swapping on a GPU: activations wait in pinned host memory, and travel on a side stream while the step computes.

A copy ends at its step of the plan. It starts as early as the plan leaves its bytes alone, which takes no more memory.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, cuda

from nntorch.ops.table import Thunk
from planner import Plan

SWAPS = ("swap_out", "swap_in")


def swaps_to_host(device: torch.device) -> bool:
    return device.type == "cuda"


class SideStream:
    """The copies of one bound plan. They run in the order in which they start, so they need no events among them.

    A run of the plan goes inside it, as a context.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, cuda.Stream(device)
        self._pinned: dict[str, Tensor] = {}

    def bind(self, plan: Plan, calls: list[list[Thunk]], data: Callable[[str, int], Tensor]) -> None:
        """Add the plan's swaps to the `calls` of its steps. `data` gives a tensor's bytes in the arena at a step."""
        # Backwards, so that copies which start at one step do so in the order in which they are needed.
        for first, index, name in reversed(list(_windows(plan))):
            own, done = data(name, index), cuda.Event()
            if name not in self._pinned:
                self._pinned[name] = torch.empty(len(own), dtype=own.dtype, device="cpu", pin_memory=own.is_cuda)
            ends = (self._pinned[name], own) if plan.steps[index].added == "swap_out" else (own, self._pinned[name])
            calls[index].append(partial(self._wait, done))
            calls[first].insert(0, partial(self._start, *ends, done))

    def _start(self, target: Tensor, source: Tensor, done: cuda.Event) -> None:
        # Earlier kernels may still be writing the source, or using the target's bytes for another tensor.
        self._stream.wait_stream(cuda.current_stream(self._device))
        with cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        done.record(self._stream)

    def _wait(self, done: cuda.Event) -> None:
        cuda.current_stream(self._device).wait_event(done)

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: type | None, *details: object) -> None:
        if failure:  # A copy that nothing has waited for must not land in the arena's next use.
            cuda.current_stream(self._device).wait_stream(self._stream)


def _windows(plan: Plan) -> Iterator[tuple[int, int, str]]:
    """For each swap: the first step at which its copy may start, its own step, and the tensor."""
    stays = [(t, place) for t in plan.tensors.values() if t.base is None for place in t.placements]
    segments = [step.segment for step in plan.steps]
    written: dict[str, int] = {}
    for index, step in enumerate(plan.steps):
        if step.added in SWAPS:
            (name,) = step.reads + step.writes
            if step.added == "swap_out":
                first = written.get(name, -1) + 1
            else:
                tensor = plan.tensors[name]
                low = next(place.offset for place in tensor.placements if place.start == index)
                first = max(
                    place.stop
                    for other, place in stays
                    if place.stop <= index and (other is tensor or -other.nbytes < place.offset - low < tensor.nbytes)
                )
            # Between two segments the caller may do anything, such as give the arena to another forward.
            yield max(first, bisect_left(segments, step.segment)), index, name
        written.update(dict.fromkeys((*step.writes, *step.mutates), index))
