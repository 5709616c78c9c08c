"""How much memory a shape takes as plain PyTorch, judged from the traces of other shapes."""

import math
import operator

from nntorch.program import Call
from nntorch.trace.batch import Sizes
from nntorch.trace.tracing import Trace
from planner import Plan

#: An allocator holds up to this many times the bytes that are alive. CUDA's also rounds each block up by that much.
_SLACK = 1.5
#: A kernel's own copies, as a multiple of its operands. oneDNN reorders them all, and pads their channels.
_TEMPORARIES = 2


def allocated_bytes(trace: Trace) -> float:
    """A bound on what plain PyTorch allocates while it runs the traced calls. Infinite if there is none.

    No two results are taken to share memory, so it holds whatever the allocator does, and whenever Python lets go.
    """
    calls = trace.program.calls
    if trace.branches or trace.program.device.type not in ("cpu", "cuda"):
        return math.inf
    results = sum(storage.nbytes for storage in {ref.storage for call in calls for ref in call.results})
    total = results + _TEMPORARIES * max(map(_operand_bytes, calls), default=0)
    return total if trace.program.device.type == "cpu" else _SLACK * total


def _operand_bytes(call: Call) -> float:
    name = call.kernel.name
    foreign = "." in name and not name.startswith("aten.")
    if foreign or "rnn" in name or ("convolution" in name and not all(r.device.type == "cpu" for r in call.inputs)):
        return math.inf  # Another library chooses the size of its workspace.
    nbytes = sum(ref.numel * ref.dtype.itemsize for ref in call.inputs + call.results)
    if name == "aten.convolution":  # torch's own kernel unfolds an image into a column for each pixel.
        image, weight = call["input"] if call["transposed"] else call.out, call["weight"]
        nbytes += image.numel // max(image.shape[1], 1) * math.prod(weight.shape[1:]) * weight.dtype.itemsize
    return nbytes


def covers(large: Sizes, small: Sizes) -> bool:
    """Whether every tensor is at least as large on every axis."""
    return list(map(len, large)) == list(map(len, small)) and all(
        all(map(operator.ge, ours, theirs)) for ours, theirs in zip(large, small, strict=True)
    )


def estimated_bytes(plan: Plan, planned: Sizes, sizes: Sizes) -> float:
    """About what plain PyTorch adds to the state for `sizes`. Attention makes that grow with the square."""
    state = sum(plan.parts.get(role, 0) for role in ("weight", "buffer", "optimizer_state"))
    growths = [sum(map(math.prod, sizes)) / max(sum(map(math.prod, planned)), 1)]
    for old, new in zip(planned, sizes, strict=False):
        growths.append(math.prod(max(now / max(then, 1), 1) for then, now in zip(old, new, strict=False)))
    return _SLACK * max(plan.unplanned_bytes - state, plan.arena_bytes) * max(1, *growths) ** 2
