"""The picture of step time against working memory: nntorch's budgets as a curve, PyTorch's recipes as points."""

import math
from pathlib import Path

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from benchmarks.results import Results

_MARKERS = {"eager": "s", "tuned": "^", "compiled": "v", "lean": "D", "lean-compiled": "P"}


def draw(results: Results, path: Path) -> None:
    workloads = [workload for workload in results.workloads if results.sweep(workload)]
    columns = min(3, len(workloads))
    rows = math.ceil(len(workloads) / columns)
    figure = Figure(figsize=(3.6 * columns + 1.6, 2.9 * rows), layout="constrained")
    legend: dict[str, Artist] = {}
    for index, workload in enumerate(workloads, start=1):
        axes = figure.add_subplot(rows, columns, index)
        _draw_workload(axes, results, workload)
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    figure.legend(legend.values(), list(legend), loc="outside right center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nntorch"}):
        figure.savefig(path, metadata={"Date": None})


def _draw_workload(axes: Axes, results: Results, workload: str) -> None:
    ends = [results.get(workload, recipe) for recipe in ("nntorch", "nntorch:min")]
    curve = sorted((max(m.working, 1), m.ms) for m in [*results.sweep(workload).values(), *ends] if m)
    axes.plot(*zip(*curve, strict=True), "o-", color="C0", markersize=4, label="nntorch, by budget")
    for index, (recipe, marker) in enumerate(_MARKERS.items(), start=1):
        if point := results.get(workload, recipe):
            axes.plot(max(point.working, 1), point.ms, marker, color=f"C{index}", label=recipe)
    axes.set(title=workload, xscale="log", xlabel="working memory (MiB)", ylabel="step (ms)")
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
