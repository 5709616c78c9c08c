"""Damaged files: each reader gives an error that names the file and changes nothing, or a result that works."""

import copy
import json
import math
import random
import struct
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import get_args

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
    for _ in range(choices.choice([1, 1, 1, 2])):
        holder, key = root, 0
        while isinstance(inner := holder[key], dict | list) and inner and choices.random() < 0.95:
            keys = list(inner) if isinstance(inner, dict) else range(len(inner))
            holder, key = inner, choices.choices(keys, [len(str(inner[key])) ** 0.5 for key in keys])[0]
        holder[key] = copy.deepcopy(choices.choice(VALUES))
        if holder is not root and choices.random() < 0.2:
            del holder[key]
    return json.dumps(root[0])


def setting(owner, key, choices):
    """Mostly a value of the right type, so that the file gets past the first check."""
    hint = props.hints(owner)[key]
    for word in choices.sample(WORDS.split() + [str(choice) for choice in get_args(hint)], choices.choice([1, 40, 40])):
        with suppress(ValueError):
            props.convert(hint, word)
            break
    return f"{key} = {word}"


def new_section(choices):
    layer = LAYERS[choices.choice([name for name in LAYERS if LAYERS[name].__module__.startswith("nntorch")])]
    keys = [key for key in props.hints(layer) if key not in props.defaults(layer) or choices.random() < 0.2]
    return ["[new]", f"type = {layer.type_name}", *(setting(layer, key, choices) for key in keys)]


def damaged_ini(choices):
    lines, others = ((choices.choice(CASES) / "model.ini").read_text().splitlines() for _ in range(2))
    for _ in range(choices.choice([1, 1, 1, 2])):
        at = choices.choice([index for index, line in enumerate(lines) if "=" in line and line[0] != "#"])
        kind = next((line.partition("=")[2].strip() for line in lines[at::-1] if line.startswith("type")), "")
        owner = choices.choice([NodeSpec, LAYERS[kind]] if kind in LAYERS else [NetworkSpec, Settings])
        added = [lines[at], *(setting(owner, key, choices) for key in props.hints(owner) if choices.random() < 0.1)]
        changed = [f"{lines[at].partition('=')[0]} = {choices.choice(WORDS.split())}"]
        lines[at : at + 1] = choices.choice([[], changed, added, added, added, [lines[at], choices.choice(others)]])
    if choices.random() < 0.3:
        lines = others
        at = choices.choice([*[index for index, line in enumerate(lines) if line.startswith("[")][3:], len(lines)])
        lines[at:at] = new_section(choices)
    data = "\n".join(lines).encode()
    return damaged_bytes(data, choices) if choices.random() < 0.1 else data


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
        return "refused"
    sizes = [math.prod(shape) * model.batch_size for node in model.network for shape in node.output_shapes]
    if sum(sizes) + sum(weight.numel() for weight in model.network.parameters()) > 1e6 or len(sizes) > 100:
        return "too large to run"
    network = nntorch.load_ini(path).network.eval()
    batch = network.example_batch()
    try:
        outputs = as_tuple(network.predict(*batch[: len(network.input_shapes)]))
        assert not network.wiring.losses or network(*batch).shape == ()
    except (nntorch.GraphError, RuntimeError) as error:
        # Whether a kernel takes integers, or a label's batch matches, shows only when the node runs.
        assert isinstance(error, nntorch.GraphError) or b"qint" in path.read_bytes()
        assert "In the node" in error.__notes__[0]
        return "refused"
    declared = [shape for name in network.wiring.outputs for shape in network[name].output_shapes]
    assert [output.shape[1:] for output in outputs] == declared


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
        return "refused"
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
    if (plan := refused(path, lambda: Plan.load(path))) is None:
        return "refused"
    assert Plan.from_json(plan.to_json()) == plan
    plan.show()
    for name in ("plan.html", "plan.dot") if plan.nodes else ("plan.html",):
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
        return "refused"


@examples(100)
@given(seeds)
def test_checkpoint(tmp_path, seed):
    check_checkpoint(tmp_path, seed)
