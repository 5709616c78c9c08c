"""A finished plan: what runs at each step, where every tensor is, and what it all adds up to."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from os import PathLike

from planner.outline import Node
from planner.records import Op, Tensor


@dataclass(frozen=True)
class Plan:
    """Steps are numbered from 0, and lifespans are half-open.

    A view has its base's placements, shifted by its `base_offset`. External tensors, and those that exist only a
    tile at a time, have none.
    """

    steps: tuple[Op, ...] = field(repr=False)
    tensors: Mapping[str, Tensor] = field(repr=False)
    arena_bytes: int
    #: The most bytes alive in the arena at once, each tensor rounded up to the alignment.
    lower_bound_bytes: int
    #: (step, written, read): the written tensor takes over the memory of one that dies at that step.
    in_place: tuple[tuple[int, str, str], ...] = field(default=(), repr=False)
    #: Gradients that nothing needs, which have no buffer and no op.
    elided: tuple[str, ...] = field(default=(), repr=False)
    #: An allowance for the runtime itself: code, library caches and the plan.
    runtime_bytes: int = 0
    budget: int | None = None
    device: str = "cpu"
    #: The most bytes of tensors that the same step holds in plain PyTorch, state included. 0 if unknown.
    unplanned_bytes: int = 0
    #: Estimated seconds of the fastest plan of this step, to set beside `seconds`. 0 if unknown.
    fastest_seconds: float = 0.0
    #: The forward pass as a graph of nodes, for drawing.
    nodes: tuple[Node, ...] = field(default=(), repr=False)

    @cached_property
    def parts(self) -> dict[str, int]:
        """The peak by part: external tensors by role, then "arena", "kernel_scratch" and "runtime"."""
        held: Counter[str] = Counter()
        for tensor in self.tensors.values():
            if tensor.external and tensor.base is None and not tensor.swapped:
                held[tensor.role] += tensor.nbytes
        scratch = max((step.scratch for step in self.steps), default=0)
        return {**held, "arena": self.arena_bytes, "kernel_scratch": scratch, "runtime": self.runtime_bytes}

    @property
    def peak_bytes(self) -> int:
        """Everything that training holds on the device."""
        return sum(self.parts.values())

    @property
    def seconds(self) -> float:
        """Estimated time of one run."""
        return sum(step.cost for step in self.steps)

    @cached_property
    def live_bytes(self) -> list[int]:
        """Bytes alive in the arena at each step."""
        change = [0] * (len(self.steps) + 1)
        for tensor in self.tensors.values():
            for placement in tensor.placements if tensor.base is None else ():
                change[placement.start] += tensor.nbytes
                change[placement.stop] -= tensor.nbytes
        for step, written, _ in self.in_place:
            change[step] -= self.tensors[written].nbytes
            change[step + 1] += self.tensors[written].nbytes
        return list(accumulate(change[:-1]))

    @property
    def peak_step(self) -> int:
        """The first step at which the arena is fullest."""
        return max(range(len(self.steps)), key=self.live_bytes.__getitem__, default=0)

    def alive_at(self, step: int) -> list[Tensor]:
        """The tensors that hold arena memory at `step`, largest first."""
        sharing = {written for at, written, _ in self.in_place if at == step}
        alive = [
            tensor
            for tensor in self.tensors.values()
            if tensor.base is None
            and tensor.name not in sharing
            and any(placement.start <= step < placement.stop for placement in tensor.placements)
        ]
        return sorted(alive, key=lambda tensor: -tensor.nbytes)

    # The methods below import on use, so that planning does not pay for the libraries that validate and draw.

    def to_json(self) -> str:
        """The whole plan as versioned JSON, which `from_json` reads back."""
        from planner.planfile import dumps

        return dumps(self)

    @staticmethod
    def from_json(text: str | bytes) -> "Plan":
        """Raises ValueError, naming the cause, unless `text` is a consistent plan."""
        from planner.planfile import loads

        return loads(text)

    @staticmethod
    def load(path: str | PathLike[str]) -> "Plan":
        """Read a plan that was saved as .json."""
        from planner.planfile import load

        return load(path)

    def save(self, path: str | PathLike[str], *, title: str = "Memory plan") -> None:
        """Write the plan in the format of the file's suffix: .html, .svg, .png, .dot or .json."""
        from planner.report import save

        save(self, path, title=title)

    def show(self, *, title: str = "Memory plan") -> None:
        """Print the report in the terminal."""
        from planner.report.terminal import show

        show(self, title)

    def _repr_html_(self) -> str:
        from planner.report.page import frame

        return frame(self)
