"""The exchange of gradients as calls of a program, each placed where the backward has what it needs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from nntorch.distributed.buckets import UNREACHED, Bucket, Layout
from nntorch.distributed.exchange import Exchange
from nntorch.ops.background import Background
from nntorch.ops.pointwise import MUL
from nntorch.ops.table import Builder, Thunks, kernel
from nntorch.program import Call, Origin, Program, Ref, Storage
from nntorch.runtime.views import own_start, window
from nntorch.tiling import is_gate
from planner.records import GRAD

NODE = "process_group"
#: In this phase, a call waits for the loss and for every check.
_ORIGIN = Origin(NODE, phase="apply_gradient")


@kernel(effect=True)
def vote(exchange: Exchange) -> Thunks:
    yield exchange.vote


@kernel()
def pack(out: Tensor, grads: list[Tensor], parts: tuple[Ref, ...], share: float) -> Thunks:
    for grad, part in zip(grads, parts, strict=True):
        yield partial(torch.mul, grad, share, out=window(out, part, own_start(out)))


def _start(room: Tensor, totals: list[Tensor], turn: Tensor, exchange: Exchange, index: int) -> Thunks:
    yield partial(exchange.start, index, room)


def _exchanged(call: Call) -> tuple[str, ...]:
    """Every start and wait changes `turn`, which is what keeps them in one order in every plan."""
    return "room", "totals", "turn"


all_reduce_start = Background("all_reduce_start", _start, mutates=_exchanged)


@kernel(mutates=_exchanged)
def all_reduce_wait(room: Tensor, totals: list[Tensor], turn: Tensor, exchange: Exchange, index: int) -> Thunks:
    yield partial(exchange.wait, index, room)


def readiness(program: Program, layout: Layout, gradients: Mapping[int, Ref]) -> list[int]:
    """An order for the layout: how many gradients the backward completes before each weight's."""
    done = _completed(program.calls)
    turns = {at: turn for turn, at in enumerate(sorted(gradients, key=lambda at: done.get(gradients[at].storage, 0)))}
    return [turns.get(position, UNREACHED) for position in range(len(layout.weights))]


def with_means(
    program: Program, exchange: Exchange, layout: Layout, gradients: Mapping[int, Ref], overlap: bool
) -> tuple[Program, dict[int, Ref]]:
    """Average the gradients in the arena. Returns where each mean is, by the position of its weight."""
    packing, means = [], dict[int, Ref]()
    for shared in layout.buckets:
        bucket, build = Bucket.of(shared.parts), Builder(origin=_ORIGIN)
        own = {position: part for position, part in bucket.parts.items() if position in gradients}
        if bucket.sole in own:  # As an elementwise call, it takes over the gradient's memory.
            build.call(MUL, own[bucket.sole], self=gradients[bucket.sole], other=exchange.share)
        else:
            grads, parts = [gradients[position] for position in own], tuple(own.values())
            build.call(pack, bucket.flat, grads=grads, parts=parts, share=exchange.share)
        packing.append((build.calls, bucket.flat, list[Ref]()))
        means |= own
    return _interleaved(program, exchange, packing, overlap), means


def with_mean_totals(
    program: Program, exchange: Exchange, layout: Layout, totals: Mapping[int, Ref], overlap: bool
) -> Program:
    """Average the totals that the program's last calls add to, each as soon as it has this call's gradient."""
    storages = {total.storage for total in totals.values()}
    adding = {ref.storage: call for call in program.calls for ref in call.mutated if ref.storage in storages}
    packing = []
    for bucket in layout.buckets:
        own = [totals[position] for position in bucket.parts if position in totals]
        build = Builder([adding[total.storage] for total in own], _ORIGIN)
        in_place = bucket.sole is not None and own
        room = own[0] if in_place else build.call(pack, bucket.flat.like(), grads=[], parts=(), share=exchange.share)
        packing.append((build.calls, room, own))
    moved = set(adding.values())
    return _interleaved(program.with_calls([c for c in program.calls if c not in moved]), exchange, packing, overlap)


def _completed(calls: Sequence[Call]) -> dict[Storage, int]:
    return {ref.storage: index for index, call in enumerate(calls) for ref in call.results + call.mutated}


def _interleaved(
    program: Program, exchange: Exchange, packing: Sequence[tuple[list[Call], Ref, list[Ref]]], overlap: bool
) -> Program:
    """`packing` has, for each bucket: the calls that fill it, its memory, and the totals that go with it."""
    turn = Ref.constant(torch.zeros(1, device=program.device))

    def collective(index: int) -> Iterator[Call]:
        _, room, totals = packing[index]
        args = {"room": room, "totals": totals, "turn": turn, "exchange": exchange, "index": index}
        return (Call(each, args, (), _ORIGIN) for each in (all_reduce_start, all_reduce_wait))

    outputs, done = {ref.storage for ref in program.outputs}, _completed(program.calls)
    at = max((index for index, call in enumerate(program.calls) if is_gate(call, outputs)), default=0)
    after = {at: [Call(vote, {"exchange": exchange}, (), _ORIGIN)]}
    waiting: list[Call] = []
    for index, (filling, _, _) in enumerate(packing):
        at = max([at, *(done.get(ref.storage, 0) for call in filling for ref in call.inputs)])
        start, wait = collective(index)
        # A bucket travels while the backward computes the next.
        after.setdefault(at, []).extend([*filling, start, *(waiting if overlap else [wait])])
        waiting = [wait] if overlap else []
    calls = [each for index, call in enumerate(program.calls) for each in (call, *after.pop(index, ()))]
    calls += [*after.get(0, ()), *waiting]
    rooms = {f"{NODE}:bucket{i}{GRAD}": room for i, (_, room, _) in enumerate(packing) if not room.storage.late}
    return replace(program, calls=calls, names={**program.names, **rooms, f"{NODE}:turn": turn})
