"""What the runtime holds beside tensors: library code and caches, the plan itself, and the allocator's slack."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from nntorch.machine import KIB, MIB, machine_for
from nntorch.native.compiler import COMPILED_BYTES, COMPILING_BYTES, target
from nntorch.ops.background import Background
from nntorch.program import Program, Storage
from nntorch.tiling.fusing import fusable
from nntorch.tiling.loop import Unit
from planner import Op


def heap_slack(scratch: int) -> int:
    """The freed kernel scratch that a step lets glibc keep."""
    return min(4 * scratch, 24 * MIB)


class Allowance:
    """The figures are upper estimates from measured runs; `python -m benchmarks.run` compares them with the truth."""

    def __init__(self, program: Program, storages: Iterable[Storage]) -> None:
        self._on_cpu = program.device.type == "cpu"
        self._communicates = any(isinstance(call.kernel, Background) for call in program.calls)
        external = [storage for storage in storages if storage.external]
        staged = machine_for(program.device).staged_bytes
        self._fixed = sum(
            storage.nbytes for storage in external if storage.role == "input" and storage.nbytes <= staged
        )
        #: What binding takes, before the arena is first touched.
        self.setup_bytes = 0
        if self._on_cpu:
            if target() and any(call.kernel.compiles or fusable(call) for call in program.calls):
                self._fixed += COMPILED_BYTES
                self.setup_bytes = COMPILING_BYTES + 24 * MIB + 20 * KIB * len(program.calls)
            heavy = (call for call in program.calls if call.kernel.heavy and call.kernel.scratch(call))
            generated = {(call.kernel, *(ref.shape for ref in call.inputs)) for call in heavy}
            # Code pages, BLAS buffers for each thread, the trace, and the code that oneDNN generates for each shape.
            self._fixed += 30 * MIB + 5 * MIB * torch.get_num_threads()
            self._fixed += 20 * KIB * len(program.calls) + 128 * KIB * len(generated)
        else:
            # cuBLAS workspaces, and the ends of the allocator's blocks.
            self._fixed += 128 * MIB + sum(min(storage.nbytes // 4, 2 * MIB) + 512 for storage in external)

    def __call__(self, steps: Sequence[Op], units: Mapping[str, Unit]) -> int:
        scratch = max((units[step.name].scratch for step in steps if step.scratch and step.name in units), default=0)
        if not self._on_cpu:
            return self._fixed + 2 * scratch
        bound = sum(step.tiles * len(units[step.name].calls) for step in steps if step.name in units)
        # glibc cannot reuse a freed aligned block for the next one of the same size, so several pile up.
        piled = min(6 * scratch, 32 * MIB)
        # A collective's own small blocks land in those gaps, and outlive the kernels around them.
        return self._fixed + KIB * bound + piled + (piled // 2 if self._communicates else 0)
