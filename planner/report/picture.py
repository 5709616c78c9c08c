"""The plan as a still picture: live bytes above the map of the arena."""

from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator, MultipleLocator

from planner.plan import Plan
from planner.report import facts, layout, words

_INK, _FAINT, _ALARM = "#1c2433", "#66728a", "#d9534f"
_STYLE: dict = {
    "text.parse_math": False,  # A name may hold dollar signs.
    "svg.fonttype": "none",
    "svg.hashsalt": "plan",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _FAINT,
}
_WIDTH_INCHES, _NAMED_BLOCKS = 12, 60


def write(plan: Plan, path: Path, title: str) -> None:
    with rc_context(_STYLE):
        figure = Figure(figsize=(_WIDTH_INCHES, 7), layout="constrained")
        strip, live, arena = figure.subplots(3, 1, sharex=True, height_ratios=(1, 12, 30))
        placed = layout.blocks(plan)
        by_kind = layout.live_by_kind(plan, placed)
        _draw_phases(strip, plan)
        _draw_live(live, plan, by_kind)
        _draw_blocks(arena, plan, placed)
        for axes in (live, arena):
            for _, start, _ in layout.passes(plan)[1:]:
                axes.axvline(start, color=_FAINT, linewidth=0.6, zorder=0)
            axes.axvline(plan.peak_step + 0.5, color=_INK, linewidth=0.7, linestyle=":", zorder=0)
            axes.yaxis.set_major_formatter(FuncFormatter(lambda nbytes, _: words.size(int(nbytes))))
        heading = f"{words.printable(title)}\nPeak {words.size(plan.peak_bytes)}"
        heading += f", unplanned {words.size(facts.unplanned(plan))}" if facts.unplanned(plan) else ""
        figure.suptitle(f"{heading}. {facts.verdict(plan)}", x=0.01, ha="left", fontsize=11)
        handles = [Patch(color=words.colour(kind), label=words.label(kind)) for kind in by_kind]
        figure.legend(handles=handles, loc="outside lower center", ncols=max(len(handles), 1), frameon=False)
        figure.savefig(path, dpi=150, metadata={"Date": None})


def _draw_phases(axes: Axes, plan: Plan) -> None:
    axes.set_axis_off()
    if not (passes := layout.passes(plan)):
        return
    runs = layout.phases(plan)
    spans = [(start, stop - start) for _, start, stop in runs]
    axes.broken_barh(spans, (0, 1), facecolors=[words.colour(phase) for phase, _, _ in runs])
    for name, start, _ in passes:
        axes.text(start, 1.3, name, color=_FAINT)


def _draw_live(axes: Axes, plan: Plan, by_kind: dict[str, list[int]]) -> None:
    if by_kind and plan.steps:
        series = [[*values, values[-1]] for values in by_kind.values()]
        colours = [words.colour(kind) for kind in by_kind]
        axes.stackplot(np.arange(len(plan.steps) + 1), series, colors=colours, step="post", linewidth=0)
    top = layout.ceiling(plan)
    for key, name, nbytes in layout.levels(plan):
        level, colour = min(nbytes, top), {"budget": _ALARM, "peak": _INK}.get(key, _FAINT)
        axes.axhline(level, color=colour, linewidth=0.8, linestyle="-" if key == "peak" else "--")
        x, side = (0.995, "right") if key == "budget" else (0.005, "left")
        above = "top" if key == "bound" else "bottom"
        lift = (0, -3 if key == "bound" else 2)
        axes.annotate(
            name, (x, level), lift, ("axes fraction", "data"), "offset points", color=colour, ha=side, va=above
        )
    axes.set(ylim=(0, top * 1.15), ylabel="live bytes")
    axes.yaxis.set_major_locator(_binary_ticks(top, 4))


def _draw_blocks(axes: Axes, plan: Plan, placed: list[layout.Block]) -> None:
    steps, top = max(len(plan.steps), 1), max(plan.arena_bytes, 1)
    corners = [
        [(b.start, b.offset), (b.stop, b.offset), (b.stop, end := b.offset + b.tensor.nbytes), (b.start, end)]
        for b in placed
    ]
    # An outline would hide a block that is no thicker than the outline.
    outlines = [0.4 * ((b.stop - b.start) / steps > 0.002 and b.tensor.nbytes / top > 0.004) for b in placed]
    colours = [words.colour(block.kind) for block in placed]
    axes.add_collection(PolyCollection(corners, facecolors=colours, edgecolors="white", linewidths=outlines or 0))
    for block in sorted(placed, key=lambda b: -b.tensor.nbytes * (b.stop - b.start))[:_NAMED_BLOCKS]:
        name = words.printable(block.tensor.name)
        if (block.stop - block.start) / steps > 0.0055 * (len(name) + 1) and block.tensor.nbytes / top > 0.028:
            centre = (block.start + block.stop) / 2, block.offset + block.tensor.nbytes / 2
            axes.text(*centre, name, ha="center", va="center", fontsize=7, color="#0b1220")
    axes.set(xlim=(0, steps), ylim=(0, top), xlabel="step", ylabel="offset in the arena")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_locator(_binary_ticks(top, 8))


def _binary_ticks(top: float, most: int) -> MultipleLocator:
    return MultipleLocator(2 ** int(top / most).bit_length())
