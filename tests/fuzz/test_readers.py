"""Damaged files: each reader gives an error that names the file and changes nothing, or a result that works."""

import copy
import json
import math
import random
import struct
from functools import cache
from pathlib import Path

import torch
from fuzz.trials import examples, tallied
from hypothesis import given
from hypothesis import strategies as st
from report.plans import deep_plan
from torch import nn
from torch.testing import assert_close

import nntorch
from nntorch.layers import LAYERS
from nntorch.layers import properties as props
from nntorch.layers.base import as_tuple
from nntorch.network.spec import NetworkSpec, NodeSpec
from nntorch.nntrainer.ini import Settings
from planner import Plan, report

CASES = sorted(path.parent for path in (Path(__file__).parents[1] / "nntrainer" / "cases").glob("*/model.ini"))
WORDS = """0 1 2 3 -1 0.5 1e9 1e400 nan 1000000000 99999999 1000000 true false 1,1 2,2 0,0 3,1 1,2,3 1:1:1 2:3:4 1:1:0
    9999:9999:9999 x x(1) out same causal softmax mse cross fp16 qint8 fp16-fp16 train ( , : " ٣ ² é"""
VALUES = [None, -1, 0, 3, 10**30, 0.5, math.nan, "", "x", "swap_out", "training:0", [], [0], {}, {"list": []}, True]
seeds = st.integers(0, 2**32)


def damaged_bytes(data, choices):
    at, other = choices.randrange(len(data)), choices.randrange(len(data))
    noise = choices.randbytes(choices.choice([1, 4, 8]))
    before, after = data[:at], data[at + len(noise) :]
    return choices.choice([before, before + noise + after, before + after, before + data[other:], data + noise])


def damaged_json(text, choices):
    root = [json.loads(text)]
    for _ in range(choices.choice([1, 1, 2, 3])):
        holder, key = root, 0
        while isinstance(inner := holder[key], dict | list) and inner and choices.random() < 0.93:
            holder, key = inner, choices.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
        holder[key] = copy.deepcopy(choices.choice(VALUES))
        if holder is not root and choices.random() < 0.2:
            del holder[key]
    return json.dumps(root[0])


def damaged_ini(choices):
    lines, others = ((choices.choice(CASES) / "model.ini").read_text().splitlines() for _ in range(2))
    for _ in range(choices.choice([1, 1, 2, 3])):
        at = choices.choice([index for index, line in enumerate(lines) if line and line[0] != "#"])
        key, word = lines[at].partition("=")[0], choices.choice(WORDS.split())
        kind = next((line.partition("=")[2].strip() for line in lines[at::-1] if line.startswith("type")), "")
        owners = [NodeSpec, LAYERS[kind]] if kind in LAYERS else [NetworkSpec, Settings]
        layer = choices.choice([name for name in LAYERS if LAYERS[name].__module__.startswith("nntorch")])
        added = [lines[at], f"{choices.choice(list(props.hints(choices.choice(owners))) or ['name'])} = {word}"]
        new_layer = ["[new]", f"type = {layer}", *(f"{key} = 2" for key in required(LAYERS[layer])), lines[at]]
        edits = [[], [f"{key} = {word}"], [f"{key} = {word}"], added, added, [lines[at], choices.choice(others)]]
        lines[at : at + 1] = choices.choice([*edits, new_layer if lines[at][0] == "[" else added])
    data = "\n".join(lines).encode()
    return damaged_bytes(data, choices) if choices.random() < 0.15 else data


def required(layer):
    return sorted(props.hints(layer).keys() - props.defaults(layer).keys())


def refused(path, load):
    """What `load` returns, or None if it refuses the file as it should."""
    try:
        return load()
    except ValueError as error:
        assert path.name in str(error), error
        return None


@tallied
def check_ini(folder, seed):
    path = folder / "model.ini"
    path.write_bytes(damaged_ini(random.Random(seed)))
    with torch.device("meta"):
        model = refused(path, lambda: nntorch.load_ini(path))
    if model is None:
        return
    sizes = [math.prod(shape) * model.batch_size for node in model.network for shape in node.output_shapes]
    if sum(sizes) + sum(weight.numel() for weight in model.network.parameters()) > 1e6 or len(sizes) > 100:
        return
    network = nntorch.load_ini(path).network.eval()
    outputs = as_tuple(network.predict(*network.example_batch()[: len(network.input_shapes)]))
    declared = [shape for name in network.wiring.outputs for shape in network[name].output_shapes]
    assert [output.shape[1:] for output in outputs] == declared
    if network.wiring.losses:
        assert network(*network.example_batch()).shape == ()


@examples(150)
@given(seeds)
def test_ini(tmp_path, seed):
    check_ini(tmp_path, seed)


@cache
def loaded(case):
    return nntorch.load_ini(case / "model.ini")


@tallied
def check_bin(folder, seed):
    choices, path = random.Random(seed), folder / "weights.bin"
    model = loaded(case := choices.choice(CASES[:8]))
    path.write_bytes(data := damaged_bytes((case / "final.bin").read_bytes(), choices))
    before = copy.deepcopy(model.network.state_dict())
    if refused(path, lambda: nntorch.load_bin(model.network, path, model.optimizer)) is None:
        assert_close(model.network.state_dict(), before, rtol=0, atol=0, equal_nan=True)
    else:
        nntorch.save_bin(model.network, path)
        assert data.startswith(path.read_bytes())


@examples(100)
@given(seeds)
def test_bin(tmp_path, seed):
    check_bin(tmp_path, seed)


@tallied
def check_plan(folder, seed):
    choices, path, text = random.Random(seed), folder / "plan.json", saved_plan()
    by_bytes = choices.random() < 0.2
    path.write_bytes(damaged_bytes(text.encode(), choices) if by_bytes else damaged_json(text, choices).encode())
    if (plan := refused(path, lambda: Plan.load(path))) is not None:
        assert Plan.from_json(plan.to_json()) == plan
        plan.show()
        for name in ("plan.html", "plan.dot"):
            report.save(plan, folder / name)


@cache
def saved_plan():
    return deep_plan().to_json()


@examples(100)
@given(seeds)
def test_plan(tmp_path, seed):
    check_plan(tmp_path, seed)


def trainer():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 3)).sin().sum().backward()
    optimizer.step()
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3)


@tallied
def check_checkpoint(folder, seed):
    choices, path, saved, owners = random.Random(seed), folder / "run.safetensors", trainer(), trainer()
    nntorch.save_checkpoint(path, *saved)
    data = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:end])
    header["__metadata__"]["state"] = damaged_json(header["__metadata__"]["state"], choices)
    text = choices.choice([json.dumps(header), json.dumps(header), damaged_json(data[8:end], choices)]).encode()
    edited = struct.pack("<Q", len(text)) + text + data[end:]
    path.write_bytes(edited if choices.random() < 0.7 else damaged_bytes(data, choices))
    before = copy.deepcopy([owner.state_dict() for owner in owners])
    if refused(path, lambda: [nntorch.load_checkpoint(path, *owners)]) is None:
        after = [owner.state_dict() for owner in owners]
        assert_close([after[0], after[1]["state"]], [before[0], before[1]["state"]], rtol=0, atol=0)
        assert (after[1]["param_groups"], after[2]) == (before[1]["param_groups"], before[2])


@examples(100)
@given(seeds)
def test_checkpoint(tmp_path, seed):
    check_checkpoint(tmp_path, seed)
