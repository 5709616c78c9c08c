import re
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from report.plans import HOSTILE, MIB, chain_plan, deep_plan, hostile_plan

from planner import Op, Plan, Tensor
from planner.report import facts, layout, words

SPELLED_OUT = repr(HOSTILE)[1:-1]


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def printed(plan, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    plan.show()
    return re.sub(" +", " ", capsys.readouterr().out)


def test_terminal_gives_the_parts_the_largest_tensors_and_the_means(capsys, monkeypatch):
    # Outputs of 1 to 4 MiB are saved, the 5 MiB one is overwritten by its gradient, and one weight gradient is alive.
    text = printed(replace(chain_plan(), budget=20 * MIB), capsys, monkeypatch)
    for line in (
        "The peak is 21 MiB",
        "arena 16 MiB 76%",
        "weights 4 MiB 19%",
        "unplanned 40 MiB",
        "head 6 MiB output0:grad",
        "body.1.act 4 MiB output0",
        "shared 1 weight, 1 MiB body.0.fc:weight",
        "elided 2 gradients",
        "in place 1 tensor, 5 MiB",
        "recomputed none",
        "One tensor is 31% of the arena: head:output0:grad.",
        "Does not fit the budget of 20 MiB: it is 1 MiB over.",
    ):
        assert line in text


def test_terminal_prints_names_as_text(capsys, monkeypatch):
    text = printed(hostile_plan(), capsys, monkeypatch)
    assert SPELLED_OUT in text and "\x1b" not in text


def test_added_time_is_put_down_to_its_means():
    steps = (
        Op("loop", tiles=4, tiled=("logits",), cost=1.5),
        Op("again", writes=("a",), added="recompute", cost=0.25),
        Op("out", reads=("b",), added="swap_out", cost=0.0625),
        Op("in", writes=("b",), added="swap_in", cost=0.0625),
    )
    tensors = {name: Tensor(name, (size, 256)) for name, size in {"logits": 8, "a": 2, "b": 1}.items()}
    found = {s.means: (s.extent, s.seconds) for s in facts.savings(Plan(steps, tensors, 0, 0, fastest_seconds=1))}
    assert found["tiled"] == ("1 tensor, 8 KiB", 0.5)
    assert found["recomputed"] == ("1 tensor, 2 KiB", 0.25)
    assert found["swapped"] == ("1 tensor, 1 KiB", 0.125)


def test_advice_is_about_the_large_parts_only():
    sizes = {"weight": 100, "optimizer_state": 200, "input": 1}
    plan = Plan((), {role: Tensor(role, (n,), role=role, external=True) for role, n in sizes.items()}, 0, 0)
    assert [sentence.partition(" of the peak")[0] for sentence in facts.advice(plan)] == [
        "Optimizer state is 66%",
        "Weights are 33%",
    ]


def test_stacked_chart_adds_up_to_the_bytes_alive():
    plan = deep_plan()
    by_kind = layout.live_by_kind(plan, layout.blocks(plan))
    assert by_kind.keys() == {"activation", "recompute", "gradient"}
    for step in range(len(plan.steps)):
        assert sum(series[step] for series in by_kind.values()) == sum(t.nbytes for t in plan.alive_at(step))


def test_budget_line_is_what_the_budget_leaves_for_the_arena():
    levels = layout.levels(replace(chain_plan(), budget=30 * MIB))
    assert levels[-1] == ("budget", "budget 30 MiB leaves 25 MiB", 25 * MIB)


def test_svg_is_well_formed_and_keeps_names_as_text(tmp_path):
    hostile_plan().save(tmp_path / "plan.svg", title=HOSTILE)
    found = texts((tmp_path / "plan.svg").read_bytes())
    assert {"<b>:output0", "lower bound 16 MiB", "backward and update"} <= set(found)
    assert SPELLED_OUT in found and any(text.startswith("Peak 21 MiB") for text in found)


def test_png_shows_each_kind_of_block_in_its_colour(tmp_path):
    deep_plan().save(tmp_path / "plan.PNG")
    pixels = imread(tmp_path / "plan.PNG")[..., :3]
    share = {
        kind: np.isclose(pixels, to_rgb(words.colour(kind)), atol=0.004).all(axis=-1).mean()
        for kind in ("activation", "gradient", "recompute", "input")
    }
    assert share["activation"] > share["gradient"] > share["recompute"] > 0.005 > share["input"]


@pytest.mark.parametrize("suffix", ["svg", "json", "html"])
def test_an_empty_plan_is_written(tmp_path, suffix):
    Plan((), {}, 0, 0).save(tmp_path / f"plan.{suffix}")
    assert (tmp_path / f"plan.{suffix}").stat().st_size > 50


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_the_nodes_with_their_names_and_marks(tmp_path):
    hostile_plan().save(tmp_path / "plan.dot")
    svg = subprocess.run(["dot", "-Tsvg", tmp_path / "plan.dot"], capture_output=True, check=True).stdout
    found = texts(svg)
    assert {SPELLED_OUT, "<b>", "dangled", words.shape((256, 5120))} <= set(found)
    assert found.count(f"shares {SPELLED_OUT}:weight") == 2


@pytest.mark.parametrize(("name", "message"), [("plan.pdf", r"one of \.html"), ("no/plan.html", "no folder")])
def test_bad_output_names_are_refused(tmp_path, name, message):
    with pytest.raises(ValueError, match=message):
        chain_plan().save(tmp_path / name)
