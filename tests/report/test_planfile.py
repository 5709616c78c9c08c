import json
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from report.plans import chain_plan, deep_plan, hostile_plan

from planner import Plan
from planner.report import page


@pytest.mark.parametrize("make", [chain_plan, deep_plan, hostile_plan, lambda: Plan((), {}, 0, 0)])
def test_a_plan_reads_back_equal(make):
    plan = make()
    assert Plan.from_json(plan.to_json()) == plan


def test_version_1_stays_readable():
    plan = Plan.from_json(
        """{"format": "nntorch-plan", "version": 1, "plan": {
            "steps": [{"name": "fill", "writes": ["a"], "scratch": 7}],
            "tensors": {"a": {"name": "a", "shape": [2, 8], "placements": [{"offset": 0, "start": 0, "stop": 1}]},
                        "w": {"name": "w", "shape": [5], "dtype": "int8", "role": "weight", "external": true}},
            "arena_bytes": 64, "lower_bound_bytes": 64}}"""
    )
    assert (plan.peak_bytes, plan.live_bytes) == (64 + 5 + 7, [64])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_an_editor_reads_the_same(tmp_path, encoding):
    plan = chain_plan("größe", "b", "c")
    text = json.dumps(json.loads(plan.to_json()), indent=2, ensure_ascii=False, sort_keys=True)
    (tmp_path / "plan.json").write_text(text, encoding=encoding, newline="\r\n")
    assert Plan.load(tmp_path / "plan.json") == plan


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "version 2, but this release reads version 1"),
        ('"nntorch-plan"', '"other"', "not a saved plan"),
        ('"plan":{', '"plan":', "not valid JSON"),
        ('"role":"weight"', '"role":"heavy"', "damaged at plan/tensors/body.0.fc:weight/role"),
        ('"shape":[16]', '"shape":[16],"dtype":"text"', "'text' is not an element type"),
        ('"shape":[256,1024]', '"shape":[-1]', "tensor 'x' has a negative size"),
        ('"arena_bytes":', '"arena_bytes":1,"was":', "outside the arena of 1"),
        ('"stop":', '"stop":99', "but there are 20 steps"),
        ('"reads":["x"', '"reads":["y"', "step 0 uses 'y'"),
        ('"readers":[2]', '"readers":[0]', "does not come after it"),
        ('"cost":0.001', '"cost":NaN', "a time is negative or above"),
        ('"plan":', '"plan":' + "[" * 100_000, "not valid JSON"),
    ],
    ids=range(12),
)
def test_damage_is_named(old, new, message):
    with pytest.raises(ValueError, match=message):
        Plan.from_json(chain_plan().to_json().replace(old, new))


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("planner.planfile.MAX_FILE_BYTES", 100)
    chain_plan().save(tmp_path / "plan.json")
    with pytest.raises(ValueError, match=r"plan\.json: The file is larger than"):
        Plan.load(tmp_path / "plan.json")


SAVED = replace(chain_plan("a", "b", "c"), budget=2**24).to_json()


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.data(), st.sampled_from([None, -1, 0, 3, 10**30, 0.5, "", "x", "swap_out", [], [0], {}, True]))
def test_any_one_changed_value_is_refused_or_gives_a_plan_that_draws(data, value):
    document = json.loads(SAVED)
    holder, key = document, "plan"
    while isinstance(holder[key], dict | list) and holder[key]:
        holder = holder[key]
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
    holder[key] = value
    plan = None
    with suppress(ValueError):
        plan = Plan.from_json(json.dumps(document))
    assert plan is None or "</html>" in page.render(plan, "")
