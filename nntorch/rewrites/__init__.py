"""Passes from program to program that keep its results and make it cheaper. To add one, list it here."""

from dataclasses import replace

from nntorch.program import Program
from nntorch.rewrites.cross_entropy import fuse_cross_entropy
from nntorch.rewrites.layout import channels_last
from nntorch.rewrites.lower import lower
from nntorch.rewrites.masks import compact_masks
from nntorch.rewrites.simplify import drop_copies, drop_dead, fold_fills, outputs_for_inputs
from planner.records import GRAD


def mark_phases(program: Program) -> Program:
    """A backward call that leads to no layer's incoming gradient serves only the gradients of weights."""
    flowing = {ref.storage for name, ref in program.names.items() if name.endswith(GRAD) and ":output" in name}
    calls = []
    for call in reversed(program.calls):
        if any(ref.storage in flowing for ref in call.results + call.mutated):
            flowing.update(ref.storage for ref in call.inputs)
        elif call.origin.phase == "calc_derivative":
            call = replace(call, origin=call.origin._replace(phase="calc_gradient"))
        calls.append(call)
    return program.with_calls(calls[::-1])


PASSES = (
    lower,
    drop_copies,
    fuse_cross_entropy,
    outputs_for_inputs,
    drop_dead,
    fold_fills,
    drop_dead,
    channels_last,
    compact_masks,
    mark_phases,
)


def rewrite(program: Program) -> Program:
    for each in PASSES:
        program = each(program)
    return program
