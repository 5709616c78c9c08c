"""What a budget means, and the plan that it gets."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import humanfriendly

from nntorch.errors import BudgetError
from nntorch.machine import MIB, machine_for
from nntorch.program import Program, Storage
from nntorch.runtime.allowance import Allowance
from nntorch.runtime.describe import Catalogue, describe
from nntorch.runtime.outline import outline
from nntorch.runtime.process import resident_bytes
from nntorch.tiling import Tiler
from nntorch.tiling.loop import Unit
from nntorch.tiling.streams import Level
from planner import Graph, Plan, Search
from planner.records import GRAD, Role

Budget = int | Literal["min"] | None

#: With no budget, a plan may be this much slower than the fastest.
_NEARLY_FASTEST = 1.05
#: At "min", it may take this many times plain PyTorch's time, without and with swapping.
_MIN_SLOWDOWN, _MIN_SLOWDOWN_SWAPPING = 1.5, 2.0


def parse_budget(budget: float | str | None) -> Budget:
    if budget is None or (isinstance(budget, str) and budget.strip().lower() == "min"):
        return budget and "min"  # type: ignore[return-value]
    try:
        nbytes = humanfriendly.parse_size(budget) if isinstance(budget, str) else budget
    except humanfriendly.InvalidSize:
        nbytes = math.nan
    if isinstance(nbytes, bool) or not 0 <= nbytes < math.inf:
        raise ValueError(f'The budget is {budget!r}. Give bytes, a size such as "1.5GiB" or "800MB", "min" or None.')
    return int(nbytes)


@dataclass(frozen=True)
class Planned:
    """A plan, and what its names stand for."""

    plan: Plan
    program: Program
    units: Mapping[str, Unit]
    names: Mapping[Storage, str]
    swapped: Collection[Storage]


def plan_program(
    program: Program,
    budget: Budget,
    *,
    eager: Program,
    held: Mapping[str, tuple[Role, int]],
    swapped: Collection[Storage] | None = None,
    started: bool = False,
) -> Planned:
    """`eager` is the same work as plain PyTorch does it. With `swapped`, even if empty, activations may be swapped.

    Once training has `started`, a slow plan for a new shape, such as a short last batch, is better than a refusal.
    """
    machine = machine_for(program.device)
    on_file = swapped or ()
    catalogue = Catalogue.of(program, on_file, held)
    tiler = Tiler(program, machine, on_file)
    units: dict[str, Unit] = {}

    def graph(level: Level) -> Graph:
        units.clear()
        made, by_name = describe(program, tiler.units(level), catalogue, on_file)
        units.update(by_name)
        return made

    allowance = Allowance(program, catalogue.names)
    search = Search(
        [partial(graph, level) for level in tiler.levels],
        runtime_bytes=lambda steps: allowance(steps, units),
        setup_bytes=allowance.setup_bytes,
        swap_bandwidth=None if swapped is None else machine.swap_bandwidth,
    )
    nearly_fastest = _NEARLY_FASTEST * search.fastest_seconds
    if budget is None:
        plan = search.leanest(nearly_fastest)
    elif budget == "min":
        state = sum(storage.nbytes for storage in catalogue.names if storage.role == "optimizer_state")
        slowdown = _MIN_SLOWDOWN if swapped is None else _MIN_SLOWDOWN_SWAPPING
        plan = search.leanest(max(slowdown * machine.eager_seconds(eager, program, state), nearly_fastest))
    else:
        try:
            plan = search.fastest(budget, nearly_fastest, partial(graph, tiler.finest) if started else None)
        except BudgetError as error:
            raise BudgetError(f"{error} {_remedies(program, swapped is not None)}", error.minimum_bytes) from None

    outputs = [name for name in program.names if ":output" in name and not name.endswith(GRAD)]
    plan = replace(
        plan,
        budget=budget if isinstance(budget, int) else None,
        device=str(program.device),
        nodes=outline(eager),
        elided=tuple(name + GRAD for name in outputs if name + GRAD not in eager.names),
        unplanned_bytes=_unplanned_bytes(eager, catalogue),
    )
    return Planned(plan, program, units, catalogue.names, on_file)


def _remedies(program: Program, swapping: bool) -> str:
    kept = "weights and optimizer state in a file" if program.device.type == "cpu" else "activations in host memory"
    swap = "" if swapping else f" pass swap_dir to keep {kept},"
    now = f" This process holds {resident / MIB:,.0f} MiB now;" if (resident := resident_bytes()) else ""
    return (
        f"Raise the budget to that,{swap} use a smaller batch (nntorch.largest_batch finds the largest that fits), "
        f"freeze weights, or choose an optimizer with less state.{now} Python and its libraries are outside the budget."
    )


def _unplanned_bytes(eager: Program, catalogue: Catalogue) -> int:
    """Plain PyTorch frees a tensor after its last use, and keeps every gradient until the update."""
    last_use = {ref.storage: call for call in eager.calls for ref in call.results + call.inputs}
    for ref in eager.outputs:
        last_use.pop(ref.storage, None)
    live = most = 0
    for call in eager.calls:
        live += sum(storage.nbytes for storage in {ref.storage for ref in call.results})
        used = {ref.storage for ref in call.inputs + call.results}
        most = max(most, live)
        live -= sum(s.nbytes for s in used if not s.external and last_use.get(s) is call)
    return most + sum(t.nbytes for t in catalogue.tensors.values() if t.external and t.role != "gradient")
