"""Replay a run of CUDA kernels as one graph. Every address in a plan is fixed, so there is nothing to patch."""

import warnings
from collections.abc import Callable, Hashable

import torch

from nntorch.budget import Planned
from nntorch.machine import machine_for

#: Launching must be at least this share of the time for a graph to be worth its memory.
_LAUNCH_BOUND = 0.1
#: Runs with the same constants before a capture. Libraries choose their kernels in the first.
_WARM_UP = 3


def can_replay(planned: Planned) -> bool:
    """Whether all work is on the device, and known to be the same kernels at every step."""
    device, calls = planned.program.device, planned.program.calls
    if device.type != "cuda" or len(calls) * machine_for(device).call_seconds < _LAUNCH_BOUND * planned.plan.seconds:
        return False
    if any(step.added == "swap_out" for step in planned.plan.steps):  # Its copies are on another stream.
        return False
    storages = {ref.storage for call in calls for ref in call.inputs + call.results}
    on_device = all(s.device == device or s.opaque or (s.role == "constant" and s.nbytes <= 16) for s in storages)
    own_generator = any(call.args.get("generator") is not None for call in calls)
    return on_device and not own_generator and all(call.kernel.replayable for call in calls)


class Replay:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graph: torch.cuda.CUDAGraph | None = None
        self._constants: Hashable = None
        self._runs = 0
        self._synchronizes = False

    def __call__(self, run: Callable[[], None], constants: Hashable) -> None:
        """`constants` are the Python numbers that the kernels get. A graph has them baked in."""
        if constants != self._constants:
            self._graph, self._constants, self._runs = None, constants, 0
        self._runs += 1
        if self._synchronizes or self._runs < _WARM_UP:
            run()
        elif self._runs == _WARM_UP:
            self._rehearse(run)
        else:
            self._captured(run).replay()

    def _captured(self, run: Callable[[], None]) -> torch.cuda.CUDAGraph:
        if self._graph is None:
            graph = torch.cuda.CUDAGraph()
            # Other threads, such as a DataLoader's pinning one, may go on using CUDA meanwhile.
            with torch.cuda.device(self._device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
                run()
            self._graph = graph
        return self._graph

    def _rehearse(self, run: Callable[[], None]) -> None:
        """A kernel that waits for the device cannot be captured, and torch can report such waits."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            caught.clear()
            try:
                run()
            finally:
                self._synchronizes = any("synchroniz" in str(warning.message) for warning in caught)
                torch.cuda.set_sync_debug_mode(mode)
