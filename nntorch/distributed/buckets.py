"""Which gradients travel together, and in what order.

It depends on the weights alone, never on a batch or a plan, so ranks that run different plans still send alike.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from nntorch.machine import machine_for
from nntorch.program import Ref, Storage

#: In an order, the turn of a weight that the loss did not reach.
UNREACHED = -1


@dataclass(frozen=True)
class Bucket:
    """Gradients side by side, each laid out like its weight."""

    flat: Ref
    #: Windows onto `flat`, by the position of the weight.
    parts: dict[int, Ref]

    @classmethod
    def of(cls, weights: dict[int, Ref]) -> "Bucket":
        like = next(iter(weights.values()))
        flat = Ref.new((sum(ref.numel for ref in weights.values()),), like.dtype, like.device)
        parts, offset = {}, 0
        for position, ref in weights.items():
            parts[position] = ref.like()._replace(storage=flat.storage, offset=offset)
            offset += ref.numel
        return cls(flat, parts)

    @property
    def sole(self) -> int | None:
        """The position of its weight, if it has only one. That gradient can travel where it lies."""
        return next(iter(self.parts)) if len(self.parts) == 1 else None


@dataclass(eq=False)
class Layout:
    """The buckets of the weights that are being trained."""

    weights: Sequence[Tensor]
    #: For each weight, when its gradient is ready. The first trace proposes it, and rank 0's proposal is taken.
    order: list[int] = field(default_factory=list)
    settled: bool = False
    #: The device that weights on the meta device are planned for.
    planned_for: torch.device | None = None

    @cached_property
    def positions(self) -> dict[int, int]:
        return {id(weight): position for position, weight in enumerate(self.weights)}

    @cached_property
    def buckets(self) -> list[Bucket]:
        """Small gradients wait for each other. Unreached weights keep apart, so that their buckets can be left out."""
        turns = sorted(range(len(self.weights)), key=lambda at: (self.order[at] == UNREACHED, self.order[at]))
        groups: list[dict[int, Ref]] = []
        filling: dict[object, tuple[dict[int, Ref], int]] = {}
        for position in turns:
            weight = self.weights[position]
            device = self.planned_for if weight.is_meta and self.planned_for else weight.device
            ref, enough = Ref.of(weight, Storage(0, device)), machine_for(device).tile_bytes
            kind = position if weight.nbytes >= enough else (ref.dtype, ref.device, self.order[position] == UNREACHED)
            group, nbytes = filling.pop(kind, ({}, 0))
            if not group:
                groups.append(group)
            group[position] = ref
            if nbytes + weight.nbytes < 2 * enough:
                filling[kind] = group, nbytes + weight.nbytes
        turn_of = {position: turn for turn, position in enumerate(turns)}
        return [Bucket.of(group) for group in sorted(groups, key=lambda group: turn_of[next(reversed(group))])]
