"""Rewrites that remove work or tensors and cost nothing."""

from dataclasses import replace
from functools import cache

import torch

from nntorch.ops.assembly import concatenate
from nntorch.ops.pointwise import copy, elementwise_axes, fill
from nntorch.program import Call, Program, Ref, Storage, Uses


def drop_dead(program: Program) -> Program:
    live = {ref.storage for ref in program.outputs}
    kept = []
    for call in reversed(program.calls):
        written = (ref.storage for ref in call.results + call.mutated)
        if call.kernel.effect or call.kernel.random(call) or any(s in live or s.external for s in written):
            live.update(ref.storage for ref in call.inputs)
            kept.append(call)
    return program.with_calls(kept[::-1])


def drop_copies(program: Program) -> Program:
    """A copy in the same layout is its source, as long as neither ever changes."""
    uses = Uses(program)
    sources: dict[Storage, Storage] = {}
    kept = []
    for call in program.calls:
        if call.kernel is copy and uses.private(call.out.storage):
            out, source = call.out, call["source"]
            alike = (out.layout, *out[4:], out.device) == (source.layout, *source[4:], source.device)
            steady = (
                not source.storage.opaque and source.storage not in uses.mutators and source.storage.role != "weight"
            )
            if alike and steady and out.whole and source.whole:
                sources[out.storage] = sources.get(source.storage, source.storage)
                continue
        kept.append(call)
    return program.with_calls(kept).with_refs(lambda ref: ref._replace(storage=sources[ref.storage]), sources)


def fold_fills(program: Program) -> Program:
    """A tensor of one repeated value needs no buffer. This is what removes the zeros for a dangled output."""
    uses = Uses(program)
    fills = {call.out.storage: call for call in program.calls if call.kernel is fill and uses.private(call.out.storage)}

    def zeros_as_lengths(call: Call) -> Call:
        def is_zero(part: Ref | int) -> bool:
            value = fills[part.storage]["value"] if isinstance(part, Ref) and part.storage in fills else None
            return value == 0 and repr(value) != "-0.0"

        return call.with_args(parts=[part.shape[call["dim"]] if is_zero(part) else part for part in call["parts"]])

    @cache
    def constant(text: str, value: complex, dtype: torch.dtype, device: torch.device) -> Ref:
        return Ref.constant(torch.full((), value, dtype=dtype, device=device))

    program = program.with_calls([zeros_as_lengths(c) if c.kernel is concatenate else c for c in program.calls])
    uses = Uses(program)
    folded = {}
    for storage, call in fills.items():
        readers = uses.readers_of(storage)
        as_is = all(ref.dtype == call.out.dtype for c in readers for ref in c.inputs if ref.storage is storage)
        if as_is and (call.out.numel == 1 or all(reader.kernel.axes is elementwise_axes for reader in readers)):
            # The text tells -0.0 from 0.0.
            folded[storage] = constant(repr(call["value"]), call["value"], call.out.dtype, storage.device).storage

    def broadcast(ref: Ref) -> Ref:
        return ref._replace(storage=folded[ref.storage], strides=(0,) * ref.ndim, offset=0)

    names = {name: ref for name, ref in program.names.items() if ref.storage not in folded}
    calls = [call for call in program.calls if not (call.kernel is fill and call.out.storage in folded)]
    return replace(program, calls=calls, names=names).with_refs(broadcast, folded)


def outputs_for_inputs(program: Program) -> Program:
    """The backward of a clamp can read the clamp's output, which the next layer keeps anyway, in place of its input."""
    uses = Uses(program)
    outputs: dict[tuple[Ref, float, float], Ref] = {}
    calls = []
    for call in program.calls:
        if call.kernel.name in ("aten.hardtanh", "aten.hardtanh_backward"):
            key = call["self"], call["min_val"], call["max_val"]
            if call.kernel.name == "aten.hardtanh":
                exact = all(
                    torch.tensor(bound, dtype=call.out.dtype, device="cpu").item() == bound for bound in key[1:]
                )
                if exact and uses.private(call.out.storage) and uses.private(call["self"].storage):
                    outputs[key] = call.out
            elif key in outputs:
                call = call.with_args(self=outputs[key])
        calls.append(call)
    return program.with_calls(calls)
