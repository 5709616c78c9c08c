"""The benchmarks' own arithmetic and plumbing. Speed itself is judged by running them."""

import copy
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import tradeoff
from benchmarks.measure import MIB, Measurement, measure
from benchmarks.recipes import RECIPES, Job
from benchmarks.results import Results
from benchmarks.run import budgets
from benchmarks.tables import markdown
from benchmarks.targets import judge
from benchmarks.workloads import build


def measurement(recipe, working, ms, predicted=None):
    planned = () if predicted is None else (predicted, 1005, 1000)
    return Measurement("resnet18", recipe, working + 100, working + 100, 100, working, ms, 5.0, *planned)


RESULTS = Results(
    "a test",
    [
        measurement("eager", 1000, 2400.0),
        measurement("nntorch", 600, 1000.0, predicted=720),
        measurement(f"nntorch:{400 * MIB}", 310, 2000.0, predicted=400),
    ],
)


def test_targets_are_judged_on_what_was_measured():
    targets = {target.quantity: target for target in judge(RESULTS)}
    assert targets["Speed-up over eager"].values == {"resnet18": 2.4}
    assert {name: target.misses for name, target in targets.items() if target.misses} == {
        "Working memory over eager's": {"resnet18": 0.6},
        "Sweep: peak, planning included, over the budget": {"resnet18 at 400 MiB": 410 / 400},
    }
    assert not any("tuned" in name for name in targets)


def test_results_are_saved_printed_and_drawn(tmp_path):
    RESULTS.save(tmp_path / "results.json")
    assert Results.load(tmp_path / "results.json") == RESULTS
    assert all(cell in markdown(RESULTS) for cell in ("1000 (2.40x)", "700 (720)", "missed: resnet18"))
    tradeoff.draw(RESULTS, tmp_path / "tradeoff.svg")
    assert {"resnet18", "eager"} <= {element.text for element in ElementTree.parse(tmp_path / "tradeoff.svg").iter()}


def test_a_sweep_starts_at_the_minimum():
    assert budgets(minimum=110, state=100, unbounded=260, count=4) == [110, 120, 140, 180]


@pytest.mark.parametrize("recipe", ["tuned", "lean", "nntorch"])
def test_a_recipe_trains_as_the_plain_loop_does(recipe):
    model, batch = build("small-lenet")
    model, batch = model.double(), (batch[0].double(), batch[1])
    reference = copy.deepcopy(model)
    for name, trained in ((recipe, model), ("eager", reference)):
        step = RECIPES[name].prepare(Job(trained, batch, budget=None, swap_dir=""))
        step(), step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_stride=False)


@pytest.mark.skipif("sys.platform != 'linux'")
def test_a_measurement_in_a_new_process():
    result = measure("mlp", "nntorch")
    assert result.state == 3 * 4 * 118_282 // MIB
    assert result.working == result.peak - result.state and result.ms > 0
    assert result.predicted >= result.state and result.arena_bytes >= result.lower_bound_bytes > 0
