"""`nntorch train`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file
from torch.testing import assert_close
from typer.testing import CliRunner

from nntorch import BudgetError, load_bin, load_checkpoint, load_ini
from nntorch.checkpoint import read_progress
from nntorch.cli import app

ROOT = Path(__file__).parents[2]
MODELS = ROOT.parent / "shared" / "nntrainer" / "models"
MODEL = """
[model]
loss = cross
batch_size = 8
epochs = 6
save_path = last.bin
save_best_path = best.bin
[optimizer]
type = adam
learning_rate = 0.05
decay_rate = 0.5
decay_steps = 40
[train_set]
type = file
path = train.dat
[valid_set]
type = file
path = valid.dat
[hidden]
type = fully_connected
input_shape = 1:1:2
unit = 16
[norm]
type = batch_normalization
activation = relu
[drop]
type = dropout
dropout_rate = 0.1
[out]
type = fully_connected
unit = 2
activation = softmax
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Points whose class is whether their coordinates have the same sign."""
    monkeypatch.chdir(tmp_path)
    Path("m.ini").write_text(MODEL)
    for seed, (name, count) in enumerate({"train": 163, "valid": 64}.items()):
        x = np.random.default_rng(seed).normal(size=(count, 2))
        np.hstack([x, np.eye(2)[(x.prod(1) > 0).astype(int)]]).astype("<f4").tofile(f"{name}.dat")


def train(*arguments, status=0, model="m.ini"):
    result = CliRunner().invoke(app, ["train", str(model), *map(str, arguments)])
    assert result.exit_code == status, result.output
    return result.output


def accuracies(output):
    return [float(number) for number in re.findall(r"accuracy ([\d.]+)%", output)]


def test_it_learns_and_reports_what_the_saved_weights_score():
    output = train("--test", "valid.dat")
    assert "Epoch 6/6" in output and "Planned peak" in output
    model = load_ini("m.ini")
    assert load_bin(model.network, "last.bin") == (6, 120)
    x, label = next(model.valid_set.batches(64))
    right = (model.network.eval()(x).argmax(-1) == label.argmax(-1)).float().mean().item()
    assert accuracies(output)[-2:] == [pytest.approx(100 * right, abs=0.06)] * 2 and right > 0.85
    losses = [float(number) for number in re.findall(r"validation loss ([\d.]+)", output)]
    assert load_bin(model.network, "best.bin").epoch == 1 + np.argmin(losses)
    assert model.network(x, label).item() == pytest.approx(min(losses), rel=1e-3)


def test_a_run_killed_at_any_moment_resumes_to_the_same_weights():
    train("--checkpoint", "unbroken", "--epochs", 12)
    command = [sys.executable, "-u", "-m", "nntorch", "train", "m.ini", "--epochs", "12", "--save-every", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env={**os.environ, "PYTHONPATH": str(ROOT)}
    ) as process:
        next(line for line in process.stdout if line.startswith("Epoch 2/"))
        while not read_progress("m.safetensors")["step"]:
            assert process.poll() is None
        process.kill()
    assert read_progress("m.safetensors")["epoch"] < 12
    assert "Resuming" in train("--epochs", 12)
    assert_close(load_file("m.safetensors"), load_file("unbroken"), atol=0, rtol=0)


def test_continue_train_takes_up_the_bin_files_moments_and_counters():
    Path("m.ini").write_text(MODEL.replace("dropout_rate = 0.1", "").replace("epochs", "continue_train = true\nepochs"))
    train("--epochs", 1, "--checkpoint", "first")
    assert "Continuing from" in train("--epochs", 2, "--checkpoint", "second")
    train("--epochs", 2, "--checkpoint", "unbroken", "--restart")
    second, unbroken = (load_ini("m.ini").network for _ in range(2))
    load_checkpoint("second", second)
    load_checkpoint("unbroken", unbroken)
    assert_close(second.state_dict(), unbroken.state_dict())


def test_the_smallest_budget_and_swapping_give_the_same_losses():
    Path("m.ini").write_text(MODEL.replace("unit = 16", "unit = 40000").replace("0.05", "0.0001"))
    model = load_ini("m.ini")
    with pytest.raises(BudgetError) as refused:
        model.train_step(1).plan_for(*model.network.example_batch())
    runs = {"free": [], "tight": ["--budget", refused.value.minimum_bytes], "swapped": ["--swap-dir", "."]}
    losses = {}
    for name, arguments in runs.items():
        output = train("--epochs", 1, "--checkpoint", name, *arguments)
        losses[name] = [float(number) for number in re.findall(r"loss ([\d.e+-]+)", output)]
    assert losses["tight"] == pytest.approx(losses["free"], rel=0.01) == losses["swapped"]


def test_a_classifier_without_weights_to_train():
    Path("knn.ini").write_text("[model]\n[optimizer]\n[knn]\ntype = centroid_knn\nnum_class = 2\ninput_shape = 2")
    np.array([[-1, 0, 1, 0], [3, 1, 0, 1]] * 2, "<f4").tofile("knn.dat")
    assert accuracies(train("--data", "knn.dat", "--valid", "knn.dat", model="knn.ini")) == [100]


def test_a_checkpoint_of_another_run_is_kept():
    train("--epochs", 1)
    before = Path("m.safetensors").read_bytes()
    assert re.search(r"batch size was 8, not 4.*--restart", train("--batch-size", 4, status=2))
    assert Path("m.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "m.ini"], "multiple of 16"),
        (["--data", "gone.dat"], "gone.dat"),
        (["--batch-size", 500], "fewer than one batch"),
        (["--budget", "1KiB"], "budget"),
        (["--weights", "train.dat"], "not a safetensors file"),
        (["--save-path", "no/folder.bin"], "folder.bin cannot be written"),
        (["--checkpoint", "no/folder"], "folder does not exist"),
    ],
)
def test_bad_input_gives_one_message(arguments, message):
    output = train(*arguments, status=2)
    assert message in output and len(re.findall("^Error", output, re.MULTILINE)) == 1


def test_a_loss_that_is_not_finite_stops_the_run_unsaved():
    np.full((16, 4), np.nan, "<f4").tofile("train.dat")
    assert "loss is nan" in train(status=2)
    assert not Path("m.safetensors").exists()


@pytest.mark.skipif(not MODELS.exists(), reason="needs nntrainer's MNIST model and digits beside the checkout")
def test_it_learns_mnist():
    # The file's own rate needs hundreds of epochs.
    Path("mnist.ini").write_text((MODELS / "mnist.ini").read_text().replace("1e-4", "1e-2"))
    output = train("--data", MODELS / "mnist_trainingSet.dat", "--holdout", 0.2, "--epochs", 15, model="mnist.ini")
    assert accuracies(output)[-1] > 85
