"""Keep an activation's mask in place of its output, where the backward needs nothing more."""

import torch

from nntorch.ops.draws import through_bits
from nntorch.ops.pointwise import copy, pointwise
from nntorch.ops.table import Builder, aten
from nntorch.program import Call, Program, Uses

#: Below this many bytes, making the mask costs more than the bytes are worth.
_COMPACT_FROM = 4 << 20


def compact_masks(program: Program) -> Program:
    uses = Uses(program)
    replacements: dict[Call, list[Call]] = {}
    for call in program.calls:
        if call.kernel.name == "aten.threshold_backward" and _only_for_its_mask(call, uses):
            y = call["self"]
            relu = program.calls[uses.writer[y.storage]]
            forward, backward = Builder([relu], relu.origin), Builder(origin=call.origin)
            # Not `y > threshold`, because torch lets the gradient through where y is NaN.
            blocked = forward.call(pointwise(aten.le.Scalar), y.like(torch.bool), self=y, other=call["threshold"])
            passes = through_bits(
                forward, forward.call(pointwise(aten.logical_not.default), blocked.like(), self=blocked)
            )
            ones = backward.call(copy, y.like(), source=passes)
            replacements |= {relu: forward.calls, call: [*backward.calls, call.with_args(self=ones, threshold=0)]}
    return program.with_calls([new for call in program.calls for new in replacements.get(call, [call])])


def _only_for_its_mask(call: Call, uses: Uses) -> bool:
    y = call["self"]
    if y.nbytes < _COMPACT_FROM or not y.whole or not uses.private(y.storage):
        return False
    if [reader for reader in uses.readers_of(y.storage) if reader.origin.phase != "forward"] != [call]:
        return False
    # After a light op such as a normalization, it is computed again from what that op keeps.
    sources = (uses.writer.get(ref.storage) for ref in uses.calls[uses.writer[y.storage]].inputs)
    return any(source is not None and uses.calls[source].kernel.heavy for source in sources)
