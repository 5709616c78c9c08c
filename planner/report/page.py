"""The plan as one HTML file that needs no network. The drawing is done by the scripts in assets/."""

import base64
import hashlib
import html
import json
from collections import defaultdict
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from planner.plan import Plan
from planner.report import facts, layout, words

_SCRIPTS = ("common.js", "summary.js", "charts.js", "tables.js", "graph.js", "main.js")


def write(plan: Plan, path: Path, title: str) -> None:
    path.write_text(render(plan, title), encoding="utf-8")


def frame(plan: Plan) -> str:
    """The page in a sandboxed frame, for notebooks."""
    page = html.escape(render(plan, "Memory plan"))
    return f'<iframe srcdoc="{page}" sandbox="allow-scripts" style="width:100%;height:900px;border:0"></iframe>'


def render(plan: Plan, title: str) -> str:
    script = "\n".join(map(_asset, _SCRIPTS))
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # With no "<" in it, no name can end the element that holds the data.
        data=json.dumps(_data(plan, title), separators=(",", ":")).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (files("planner.report") / "assets" / name).read_text(encoding="utf-8")


def _data(plan: Plan, title: str) -> dict[str, Any]:
    placed = layout.blocks(plan)
    tensors = _tensors(plan)
    index = {tensor["name"]: position for position, tensor in enumerate(tensors)}
    sources = {source: words.short_source(source) for source in {step.source for step in plan.steps}}
    return {
        "title": title,
        "legend": words.LEGEND,
        "peak": plan.peak_bytes,
        "peakStep": plan.peak_step,
        "arena": plan.arena_bytes,
        "unplanned": facts.unplanned(plan),
        "parts": facts.parts(plan),
        "fits": facts.fits(plan),
        "verdict": facts.verdict(plan),
        "packing": facts.packing(plan),
        "timing": facts.timing(plan),
        "advice": facts.advice(plan),
        "savings": [
            asdict(saving) | {"cost": words.duration(saving.seconds) if saving.seconds else ""}
            for saving in facts.savings(plan)
        ],
        "steps": [
            [step.kernel or step.name, step.node, step.added or step.phase, sources[step.source], step.tiles]
            for step in plan.steps
        ],
        "tensors": tensors,
        "blocks": [[index[b.tensor.name], b.offset, b.start, b.stop, b.kind, int(b.in_place)] for b in placed],
        "live": layout.live_by_kind(plan, placed),
        "phases": layout.phases(plan),
        "passes": layout.passes(plan),
        "levels": layout.levels(plan),
        "ceiling": layout.ceiling(plan),
        "nodes": [asdict(node) for node in plan.nodes],
        "partitions": words.PARTITIONS,
        "shared": list(facts.shared_weights(plan).items()),
    }


def _tensors(plan: Plan) -> list[dict[str, Any]]:
    """The tensors that own memory. Each lists its views, so that a search for a view finds it."""
    views: defaultdict[str, list[str]] = defaultdict(list)
    for tensor in reversed(list(plan.tensors.values())):
        if tensor.base is not None:
            views[tensor.base] += [tensor.name, *views.pop(tensor.name, ())]
    return [
        {
            "name": tensor.name,
            "shape": tensor.shape,
            "dtype": tensor.dtype,
            "bytes": tensor.nbytes,
            "role": tensor.role,
            "node": tensor.node,
            "views": views[tensor.name],
            "outside": tensor.external and not tensor.swapped,
        }
        for tensor in plan.tensors.values()
        if tensor.base is None
    ]
