"""Small models with the numbers that nntrainer 0.6.0 gave for them: outputs, and three steps on one batch."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nntorch import TrainStep, load_bin, load_ini, save_bin, save_ini

CASES = Path(__file__).parent / "cases"
INDEX = json.loads((CASES / "index.json").read_text())


def close(found, expected):
    torch.testing.assert_close(torch.as_tensor(found), torch.as_tensor(expected), atol=1e-5, rtol=1e-5)


def load(name, ini=None):
    model = load_ini(ini or CASES / name / "model.ini")
    load_bin(model.network, CASES / name / "initial.bin")
    arrays = np.load(CASES / name / "case.npz")
    parts = {
        kind: [torch.from_numpy(arrays[key]) for key in sorted(arrays) if key.startswith(kind)]
        for kind in ("input", "label", "output", "losses")
    }
    return model, parts


def three_steps(model, batch, planned):
    step = TrainStep(model.network, model.optimizer, poison=True)
    losses = []
    for _ in range(3):
        if planned:
            losses.append(step(*batch))
        else:
            model.optimizer.zero_grad()
            losses.append(model.network(*batch))
            losses[-1].backward()
            model.optimizer.step()
        model.scheduler.step()
    return torch.stack(losses).detach()


@pytest.mark.parametrize("exported", [False, True], ids=["original", "exported"])
@pytest.mark.parametrize("name", INDEX)
def test_outputs(name, exported, tmp_path):
    model, parts = load(name)
    if exported:
        save_ini(model.network, tmp_path / "again.ini", model.optimizer, model.scheduler)
        again, _ = load(name, tmp_path / "again.ini")
        batch = parts["input"] + parts["label"]
        close(three_steps(again, batch, False), three_steps(model, batch, False))
        model, _ = load(name, tmp_path / "again.ini")
    outputs = model.network.eval()(*parts["input"])
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    for found, expected in zip(outputs, parts["output"], strict=True):
        close(found, expected)


def dense(x, w, name):
    return x @ w[f"{name}:weight"][0, 0] + w[f"{name}:bias"]


def pooled(x, w):
    y = F.conv2d(x, w["c:filter"], w["c:bias"].flatten())
    return dense(F.avg_pool2d(y, 2, ceil_mode=True).reshape(4, 1, 1, -1), w, "out")


def normalized(x, w):
    return dense(F.layer_norm(dense(x, w, "a"), (5,), eps=1e-5) * w["ln:gamma"] + w["ln:beta"], w, "out")


def chain(*layers):
    def forward(x, w):
        for layer in layers:
            x = dense(x, w, layer) if isinstance(layer, str) else layer(x)
        return x

    return forward


#: Where nntrainer's training is wrong, the same model written out on the weights as they lie in the file.
BY_HAND = {
    "avgpool_uneven_same": pooled,
    "layer_norm": normalized,
    "shared_fc": chain("source", torch.tanh, "middle", torch.tanh, "source", "out"),
    "distribute": chain("pre", "each", "out"),
    "act_elu_family": chain("a", F.elu, "b", F.selu, "c", F.softplus, "d", F.mish),
    "l2_regularizer": chain("hidden", torch.tanh, "out"),
}
REGULARIZED = {"l2_regularizer": {"hidden:weight": 0.1, "out:weight": 0.02}}


def by_autograd(name, x, label):
    shapes = dict(line.split() for line in INDEX[name]["weights_in_file_order"])
    shapes = {key: torch.Size(map(int, shape.split(":"))) for key, shape in shapes.items()}
    sizes = [shape.numel() for shape in shapes.values()]
    flat = torch.from_numpy(np.fromfile(CASES / name / "initial.bin", "<f4", sum(sizes))).requires_grad_()
    losses = []
    for _ in range(3):
        w = {key: part.view(shapes[key]) for key, part in zip(shapes, flat.split(sizes), strict=True)}
        penalty = sum(0.5 * c * w[key].square().sum() for key, c in REGULARIZED.get(name, {}).items())
        losses.append(F.mse_loss(BY_HAND[name](x, w), label) + penalty)
        flat = flat - 0.1 * torch.autograd.grad(losses[-1], flat)[0]
    return torch.stack(losses).detach(), flat.detach()


@pytest.mark.parametrize("planned", [False, True], ids=["plain", "planned"])
@pytest.mark.parametrize("name", INDEX)
def test_training(name, planned, tmp_path):
    model, parts = load(name)
    losses = three_steps(model, parts["input"] + parts["label"], planned)
    if "nntrainer_defect" in INDEX[name]:
        expected_losses, expected = by_autograd(name, *parts["input"], *parts["label"])
        save_bin(model.network, tmp_path / "final.bin")
    else:
        # The whole file: weights, any marker and moments, and the counters.
        expected_losses, expected = parts["losses"][0], np.fromfile(CASES / name / "final.bin", "<f4")
        save_bin(model.network, tmp_path / "final.bin", model.optimizer, (3, 3))
    close(losses, expected_losses)
    close(np.fromfile(tmp_path / "final.bin", "<f4"), expected)
