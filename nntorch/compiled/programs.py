"""From one trace, the program for the outputs that the loss really uses, with results that the user owns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from nntorch.machine import MIB
from nntorch.ops.pointwise import ADD, add_to, copy, fill
from nntorch.ops.table import Builder, Thunks, kernel
from nntorch.program import Call, Origin, Program, Ref, Storage, Uses
from nntorch.rewrites import rewrite
from nntorch.trace.forward import BACKWARD, ForwardTrace
from nntorch.trace.scopes import ROOT
from planner.records import GRAD, Role

#: Results and gradients count as tiny up to this size in all.
_TINY_BYTES = MIB


@dataclass(eq=False)
class Handover:
    """A gradient on its way to the user: written into a new tensor, or added to a `.grad` that is there already."""

    #: The position in the trace's `owners`.
    owner: int
    ref: Ref
    adds: bool = False


@dataclass(frozen=True)
class Segments:
    """Results and gradients are written into late storages, which the user then owns.

    If they are all tiny, they stay outputs of the program, since a clone is quicker than binding a call.
    """

    program: Program
    #: The same work as plain PyTorch does it.
    eager: Program
    results: Sequence[Ref]
    handovers: list[Handover]
    #: The gradients that are outputs, by the position of each one's owner.
    cloned: dict[int, Ref]


@kernel(axes=add_to.axes, mutates=add_to.mutates)
def hand_over(total: Tensor, term: Tensor, handover: Handover) -> Thunks:
    yield partial(total.add_ if handover.adds else total.copy_, term)


@kernel(mutates=lambda call: ["tensors"], unversioned=True, any_layout=True)
def release(tensors: list[Tensor]) -> Thunks:
    """Counts as a change, so that no forward call that reads these tensors is repeated after it."""
    yield from ()


def segments(trace: ForwardTrace, used: int) -> Segments:
    """`used` is the set of outputs that get a gradient. If it is empty, the program is the forward alone."""
    eager, owners = _only(trace, used)
    count = len(eager.outputs) - len(owners)
    if sum(ref.storage.nbytes for ref in eager.outputs) <= _TINY_BYTES:
        program = rewrite(_releasing(eager))
        cloned = dict(zip(owners, program.outputs[count:], strict=True))
        return Segments(program, eager, program.outputs[:count], [], cloned)
    results = [_late(ref, "activation") for ref in eager.outputs[:count]]
    program = _with_results(replace(eager, outputs=eager.outputs[count:]), eager.outputs[:count], results)
    program = rewrite(_releasing(program))

    build, names, handovers = Builder(), dict(program.names), []
    name_of, owner_refs = {ref: name for name, ref in reversed(names.items())}, trace.owner_refs()
    for owner, gradient in zip(owners, program.outputs, strict=True):
        handovers.append(handover := Handover(owner, _late(owner_refs[owner], "gradient")))
        name = name_of.get(owner_refs[owner], f"{ROOT}:weight{owner}")
        names[f"{name}:total"] = handover.ref
        build.origin = Origin(name.rpartition(":")[0], phase="apply_gradient", segment=BACKWARD)
        build.call(hand_over, total=handover.ref, term=gradient, handover=handover)
    return Segments(Program([*program.calls, *build.calls], (), names, program.device), eager, results, handovers, {})


def _late(like: Ref, role: Role) -> Ref:
    ref = like.like()
    ref.storage.role, ref.storage.late = role, True
    return ref


def _with_results(program: Program, outputs: Sequence[Ref], results: Sequence[Ref]) -> Program:
    """Copy each output as soon as it is final. The backward never reads the copy, so the user may change it."""
    forward = [call for call in program.calls if call.origin.segment != BACKWARD]
    uses = Uses(program.with_calls(forward))
    following: dict[int, list[Call]] = {}
    for output, result in zip(outputs, results, strict=True):
        final = max([uses.writer.get(output.storage, -1), *uses.mutators.get(output.storage, ())])
        origin = forward[final].origin if final >= 0 else Origin(ROOT)
        following.setdefault(final, []).append(Call(copy, {"source": output}, (result,), origin))
    calls = [*following.get(-1, ())]
    for index, call in enumerate(forward):
        calls += [call, *following.get(index, ())]
    names = {**program.names, **{f"result{position}": result for position, result in enumerate(results)}}
    return replace(program, calls=[*calls, *program.calls[len(forward) :]], names=names)


def _releasing(program: Program) -> Program:
    """Another forward may update the buffers again before this one's backward."""
    forward = [call for call in program.calls if call.origin.segment != BACKWARD]
    buffers = list(dict.fromkeys(ref for call in forward for ref in call.mutated if ref.storage.external))
    if not buffers or len(forward) == len(program.calls):
        return program
    barrier = Call(release, {"tensors": buffers}, (), Origin(ROOT))
    return program.with_calls([*forward, barrier, *program.calls[len(forward) :]])


def _only(trace: ForwardTrace, used: int) -> tuple[Program, list[int]]:
    """The traced program without the backward of unused outputs, and the positions of the owners that are left.

    Autograd would not run a node that no used output leads to. The gradients of such nodes are absent: a sum leaves
    them out, and any other call that does run gets zeros, as it would from autograd.
    """
    program = trace.program
    absent = {seed.storage: seed for position, seed in enumerate(trace.seeds) if not used >> position & 1}
    flowing = {seed.storage for seed in trace.seeds if seed.storage not in absent}
    zeroed: set[Storage] = set()
    calls = []
    for call in program.calls:
        if call.origin.segment != BACKWARD:
            calls.append(call)
        # Autograd sums a node's gradient with those that came before it while that node is the current one.
        elif trace.serves[call] & used or (call.kernel is ADD and any(r.storage in flowing for r in call.inputs)):
            terms = [ref for ref in call.inputs if ref.storage not in absent]
            if call.kernel is ADD and len(terms) == 1 < len(call.inputs) and _is_sum(call, terms[0]):
                call = Call(copy, {"source": terms[0]}, call.outs, call.origin)
            for storage in [ref.storage for ref in call.inputs if ref.storage in absent]:
                calls += _zeros(absent[storage], call.origin, zeroed)
            flowing.update(ref.storage for ref in call.results)
            calls.append(call)
        else:
            absent |= {ref.storage: ref for ref in call.results}

    count = len(program.outputs) - len(trace.owners)
    owners = [
        owner
        for owner, gradient in enumerate(program.outputs[count:])
        if trace.reached[owner] & used and gradient.storage not in absent
    ]
    outputs = (*program.outputs[:count], *(program.outputs[count + owner] for owner in owners))
    names = {name: ref for name, ref in program.names.items() if ref.storage not in absent}
    for position, (output, seed) in enumerate(zip(trace.differentiable, trace.seeds, strict=True)):
        if used >> position & 1:
            names[f"result{output}{GRAD}"] = seed
    # The zeros for a seed go in the arena, and not where the caller would have supplied it.
    own = {storage: Storage(storage.nbytes, storage.device) for storage in zeroed if storage.late}
    program = Program(calls, outputs, names, program.device)
    return program.with_refs(lambda ref: ref._replace(storage=own[ref.storage]), own), owners


def _is_sum(call: Call, term: Ref) -> bool:
    return call.args.get("alpha", 1) == 1 and (term.shape, term.dtype) == (call.out.shape, call.out.dtype)


def _zeros(ref: Ref, origin: Origin, zeroed: set[Storage]) -> list[Call]:
    if ref.storage in zeroed:
        return []
    zeroed.add(ref.storage)
    return [Call(fill, {"value": 0}, (ref,), origin)]
