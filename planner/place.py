"""Turn a schedule into a plan by giving every lifespan an offset."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from planner.lifespans import lifespans
from planner.packing import Buffer, lower_bound, pack
from planner.plan import Plan
from planner.prune import ALIGNMENT, Work
from planner.records import Op, Placement, Tensor


def place(steps: Sequence[Op], work: Work) -> Plan:
    chains = lifespans(steps, work)
    buffers = [
        Buffer(str(index), work.sizes[chain[0].name], chain[0].start, chain[-1].stop)
        for index, chain in enumerate(chains)
    ]
    offsets = pack(buffers, alignment=ALIGNMENT)
    placements: defaultdict[str, list[Placement]] = defaultdict(list)
    for buffer, chain in zip(buffers, chains, strict=True):
        for life in chain:
            placements[life.name].append(Placement(offsets[buffer.name], life.start, life.stop))

    def placed(tensor: Tensor) -> Tensor:
        owner, shift = tensor, 0
        while owner.base is not None:
            owner, shift = work.tensors[owner.base], shift + owner.base_offset
        spans = sorted(placements.get(owner.name, ()), key=lambda span: span.start)
        shifted = tuple(Placement(span.offset + shift, span.start, span.stop) for span in spans)
        return replace(tensor, placements=shifted) if shifted else tensor

    return Plan(
        steps=tuple(steps),
        tensors={name: placed(tensor) for name, tensor in work.tensors.items()},
        arena_bytes=max((offsets[buffer.name] + buffer.nbytes for buffer in buffers), default=0),
        lower_bound_bytes=lower_bound(buffers, alignment=ALIGNMENT),
        in_place=tuple(sorted((new.start, new.name, old.name) for chain in chains for old, new in pairwise(chain))),
        elided=work.elided,
    )
