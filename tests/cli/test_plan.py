import json
import re
import runpy
import sys

import pytest
import torch
from typer.testing import CliRunner

import nntorch
from nntorch.cli import app
from planner import Plan

MODELS = """
import torch
from torch import nn
from nntorch import LayerNode, Network

def mlp():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))

def with_batch():
    return mlp(), (torch.randn(5, 64), torch.randn(5, 10)), nn.functional.mse_loss

def network():
    return Network([LayerNode("input", input_shape=(6,)), LayerNode("fully_connected", unit=3), LayerNode("mse")])

def partitioned():
    nodes = [LayerNode("input", input_shape=(6,)), LayerNode("fully_connected", name="fc", unit=9)]
    return Network(nodes, partition_dim=1, process_group=torch.distributed.group.WORLD)

def embedding():
    return nn.Embedding(50, 4)

def enormous():
    return nn.Sequential(*(nn.Linear(2**13, 2**13, bias=False) for _ in range(200)))

def computes_its_sizes():
    return nn.Linear(2**13, int(torch.linspace(1, 2**13, 2)[1].item()), bias=False)

def not_a_model():
    return 3

def broken():
    raise KeyError("the user's own fault")
"""
INI = """
[Model]
type = NeuralNetwork
loss = mse
batch_size = 3
[Optimizer]
type = sgd
learning_rate = 0.1
[fc]
type = fully_connected
input_shape = 1:1:7
unit = 2
"""
MLP_WEIGHTS = 64 * 256 + 256 + 256 * 10 + 10


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "models.py").write_text(MODELS)
    (tmp_path / "model.ini").write_text(INI)
    return tmp_path


def run(line):
    return CliRunner().invoke(app, line.split(), env={"COLUMNS": "200"})


def planned(line, status=0):
    result = run(f"plan {line} -o plan.json")
    assert result.exit_code == status, result.output
    return Plan.load("plan.json")


def test_the_plan_shown_is_the_plan_that_runs():
    model, batch, loss_fn = runpy.run_path("models.py")["with_batch"]()
    step = nntorch.TrainStep(model, torch.optim.AdamW(model.parameters()), loss_fn)
    step(*batch)
    shown = planned("models.py:with_batch")
    assert shown.tensors == step.plan.tensors
    assert [op.name for op in shown.steps] == [op.name for op in step.plan.steps]
    assert shown.peak_bytes == step.plan.peak_bytes


def test_ranks_plan_one_part_or_one_replica(folder):
    assert planned("models.py:partitioned").tensors["fc:weight"].shape == (9, 6)
    plan = planned("models.py:partitioned --ranks 2")
    assert plan.tensors["fc:weight"].shape == (5, 6)
    assert {node.name: node.partition for node in plan.nodes}["fc@1"] == 1
    (folder / "model.ini").write_text(INI + "partition_dim = 1\n")
    assert planned("model.ini --ranks 2").tensors["fc:weight"].shape == (1, 7)
    plan = planned("models.py:mlp -i 64 --ranks 3")
    assert plan.parts["weight"] == 4 * MLP_WEIGHTS
    assert any(op.kernel == "all_reduce_start" for op in plan.steps)
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("options", "weight_bytes", "moments"),
    [
        ("", 4, 2),
        ("--optimizer sgd", 4, 0),
        ("--optimizer Momentum --precision float64", 8, 1),
        ("--precision bfloat16", 2, 2),
        ("--precision mixed", 4, 2),
    ],
)
def test_optimizer_and_precision_set_the_state(options, weight_bytes, moments):
    plan = planned(f"models.py:mlp -i 64 {options}")
    assert plan.parts["weight"] == MLP_WEIGHTS * weight_bytes
    assert plan.parts.get("optimizer_state", 0) == pytest.approx(moments * MLP_WEIGHTS * weight_bytes, abs=64)
    assert (plan.tensors["0:output0"].dtype == "bfloat16") == ("bfloat16" in options or "mixed" in options)


@pytest.mark.parametrize(
    ("line", "shape", "dtype"),
    [
        ("models.py:mlp -i 64", (8, 64), "float32"),
        ("models.py:mlp -i 3x2x64 -b 2", (2, 3, 2, 64), "float32"),
        ("models.py:with_batch -b 12", (12, 64), "float32"),
        ("models.py:network -b 2", (2, 6), "float32"),
        ("models.py:embedding -i 9:int64", (8, 9), "int64"),
        ("model.ini", (3, 1, 1, 7), "float32"),
        ("model.ini -b 4", (4, 1, 1, 7), "float32"),
    ],
)
def test_inputs_come_from_the_options_or_the_model(line, shape, dtype):
    first = planned(line).tensors["input0"]
    assert (first.shape, first.dtype) == (shape, dtype)


def test_an_ini_keeps_its_optimizer_unless_told_otherwise():
    assert "optimizer_state" not in planned("model.ini").parts
    assert planned("model.ini --optimizer adam").parts["optimizer_state"] >= 2 * 4 * (7 * 2 + 2)


@pytest.mark.parametrize(("function", "layers"), [("enormous", 200), ("computes_its_sizes", 1)])
def test_the_model_is_never_allocated(function, layers, monkeypatch):
    devices = []
    monkeypatch.setattr(torch.nn.init, "kaiming_uniform_", lambda weight, a: devices.append(weight.device.type))
    assert planned(f"models.py:{function} -i {2**13}").parts["weight"] == layers * 2**28
    assert devices == ["meta"] * layers


def test_exit_status_says_whether_it_fits_and_the_smallest_plan_is_shown():
    smallest = planned("models.py:mlp -i 64 -b 4096 --budget 1MiB", status=1)
    assert smallest.budget == 2**20 < smallest.peak_bytes
    assert planned(f"models.py:mlp -i 64 -b 4096 --budget {smallest.peak_bytes}").peak_bytes == smallest.peak_bytes
    assert "Does not fit" in run(f"plan models.py:mlp -i 64 -b 4096 --budget {smallest.peak_bytes - 1}").output


def test_largest_batch_fits_and_one_more_does_not():
    budget = planned("models.py:mlp -i 64 -b 20").peak_bytes
    result = run(f"plan models.py:mlp -i 64 --budget {budget} --largest-batch")
    rows = int(re.search(r"The largest batch that fits is (\d+)", result.output)[1])
    assert rows >= 20 and result.exit_code == 0
    assert run(f"plan models.py:mlp -i 64 --budget {budget} -b {rows + 1}").exit_code == 1
    result = run("plan models.py:mlp -i 64 --budget 1KiB --largest-batch")
    assert "No batch fits" in result.output and result.exit_code == 1


@pytest.mark.parametrize("option", ["--max-grad-norm 1", "--accumulate 2"])
def test_clipping_and_accumulating_hold_every_gradient(option):
    def gradient_bytes(plan):
        return plan.parts.get("gradient", 0) + plan.arena_bytes

    plain, held = (gradient_bytes(planned(f"models.py:mlp -i 64 -b 1 {extra}")) for extra in ("", option))
    assert plain < 4 * MLP_WEIGHTS <= held


def test_swap_dir_takes_the_state_out_of_the_peak(folder):
    result = run(f"plan models.py:computes_its_sizes -i {2**13} --swap-dir {folder} --budget min -o plan.json")
    if "RAM" in result.output:
        pytest.skip("the temporary folder is in RAM")
    plan = Plan.load("plan.json")
    assert plan.tensors["model:weight"].swapped and "optimizer_state" not in plan.parts


def test_a_saved_plan_is_shown_again_and_held_against_a_budget(folder):
    peak = planned("model.ini").peak_bytes
    assert run(f"plan plan.json --budget {peak} -o again.html -o again.dot").exit_code == 0
    assert "fc:weight" in (folder / "again.html").read_text(encoding="utf-8")
    assert run(f"plan plan.json --budget {peak - 1}").exit_code == 1


def test_models_from_libraries_have_their_known_sizes(folder):
    for library in ("torchvision", "timm", "transformers"):
        pytest.importorskip(library)
    assert planned("torchvision:squeezenet1_1 -b 1").parts["weight"] == 4 * 1_235_496
    assert "is a detector" in run("plan torchvision:ssd300_vgg16").output
    plan = planned("timm:test_resnet -b 2")
    assert plan.tensors["input0"].shape == (2, 3, 160, 160)
    sizes = {"vocab_size": 50, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16}
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    plan = planned(f"hf:{folder}")
    assert plan.tensors["input0"].shape == (8, 16)
    assert plan.parts["weight"] == 4 * (50 * 8 + 16 * 8 + 12 * 8 * 8 + 13 * 8 + 2 * 8)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan resnet18", "must be one of FILE.ini, FILE.py:function, torchvision:NAME"),
        ("plan missing.py:mlp", "missing.py"),
        ("plan missing.json", "missing.json"),
        ("plan models.py:nothing", "no function or class named 'nothing'"),
        ("plan models.py:not_a_model", "must return a model"),
        ("plan models.py:broken", "the user's own fault"),
        ("plan models.py:mlp", "--input 3x224x224"),
        ("plan models.py:mlp -i 64xx", "must be like 3x224x224"),
        ("plan models.py:mlp -i 63", "[8, 63]"),
        ("plan models.py:mlp -i 64 -b 99999999999999", "past the limit"),
        ("plan models.py:mlp -i 64 --optimizer adan", "no optimizer 'adan'"),
        ("plan models.py:mlp -i 64 --budget lots", "The budget is 'lots'"),
        ("plan models.py:mlp -i 64 --largest-batch", "needs a --budget"),
        ("plan models.py:mlp -i 64 -o plan.pdf", "must end in one of"),
        ("plan model.ini -i 3", "states its own input shapes"),
        ("plan plan.json -b 2", "cannot be planned again"),
        ("profile plan.json", "holds no model"),
    ],
)
def test_errors_name_their_cause_and_differ_from_not_fitting(line, message):
    result = run(line)
    assert message in result.output
    assert result.exit_code == 2


def test_profile_reports_nodes_phases_and_memory():
    result = run("profile model.ini --steps 1")
    assert result.exit_code == 0
    for row in ("forward", "weight gradient", "fc", "planned", "measured"):
        assert re.search(rf"^{row} +\d", result.output, re.MULTILINE)
    assert run("profile model.ini --budget 1KiB").exit_code == 1
