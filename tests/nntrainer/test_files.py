""".bin and .dat files, and checkpoints."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import nntorch
from nntorch import LayerNode, Network, load_bin, load_checkpoint, load_ini, load_weights, save_bin, save_checkpoint
from nntorch.checkpoint import CheckpointError
from nntorch.nntrainer import DatFile

ADAM = Path(__file__).parent / "cases" / "adam"


def dense(*names, **properties):
    nodes = [LayerNode("fully_connected", name=name, unit=3, **properties) for name in names]
    return Network([LayerNode("input", name="x", input_shape=(3,)), *nodes], loss="mse")


def test_adams_moments_and_counters_are_loaded(tmp_path):
    model = load_ini(ADAM / "model.ini")
    assert load_bin(model.network, ADAM / "final.bin", model.optimizer) == (3, 3)
    save_bin(model.network, tmp_path / "again.bin", model.optimizer, (3, 3))
    assert (tmp_path / "again.bin").read_bytes() == (ADAM / "final.bin").read_bytes()


@pytest.mark.parametrize(
    "change", [lambda b: b[:224], lambda b: b"", lambda b: b + bytes(4), lambda b: b[:228] + b[:8]]
)
def test_a_bin_of_the_wrong_size_loads_nothing(change, tmp_path):
    net = load_ini(ADAM / "model.ini").network
    before = copy.deepcopy(net.state_dict())
    (tmp_path / "w.bin").write_bytes(change((ADAM / "final.bin").read_bytes()))
    with pytest.raises(ValueError, match=r"w\.bin.*228 bytes"):
        load_bin(net, tmp_path / "w.bin")
    assert_close(net.state_dict(), before)


def test_a_tail_that_is_cut_short_only_warns(tmp_path, caplog):
    model = load_ini(ADAM / "model.ini")
    (tmp_path / "w.bin").write_bytes((ADAM / "final.bin").read_bytes()[:300])
    assert load_bin(model.network, tmp_path / "w.bin", model.optimizer) == (0, 0)
    assert "cut short" in caplog.text and not model.optimizer.state
    assert model.network["out"].bias.tolist() == np.fromfile(ADAM / "final.bin", "<f4")[54:57].tolist()


@pytest.mark.parametrize(("trainable", "order"), [(True, [2, 1]), (False, [1, 2])])
def test_a_shared_weight_is_at_its_last_user_only_if_it_trains(trainable, order, tmp_path):
    def node(name, **properties):
        return LayerNode("fully_connected", name=name, unit=1, disable_bias=True, **properties)

    net = Network([node("a", input_shape=(1,), trainable=trainable), node("b"), node("c", shared_from="a")])
    net["a"].set_weights([[[1.0]]])
    net["b"].set_weights([[[2.0]]])
    save_bin(net, tmp_path / "w.bin")
    assert np.fromfile(tmp_path / "w.bin", "<f4").tolist() == order


def test_a_dat_file_gives_samples_and_whole_batches(tmp_path):
    np.arange(30, dtype="<f4").tofile(tmp_path / "d.dat")
    data = DatFile(tmp_path / "d.dat", dense("a"))
    assert len(data) == 5 and [part.tolist() for part in data[-1]] == [[24, 25, 26], [27, 28, 29]]
    assert [x[:, 0].tolist() for x, _ in data.batches(2, [4, 0, 1, 3, 2])] == [[24, 0], [6, 18]]
    assert len(list(torch.utils.data.DataLoader(data, 2))) == 3


def test_a_dat_file_is_never_read_whole(tmp_path):
    with (tmp_path / "d.dat").open("wb") as file:
        file.truncate(24 * 10**10)  # A sparse file, far larger than memory.
    data = DatFile(tmp_path / "d.dat", dense("a"))
    assert len(data) == 10**10 and not data[10**10 - 1][1].any()


def test_data_sets_are_found_as_nntrainer_finds_them_and_checked(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    ini = Path(shutil.copyfile(ADAM / "model.ini", "models/m.ini"))
    ini.write_text(
        ini.read_text() + '\n[DataSet]\nTrainData = "My Data #1.dat"\nBufferSize = 9\n[valid_set]\npath = v.dat'
    )
    Path("models/My Data #1.dat").write_bytes(bytes(64))
    Path("v.dat").write_bytes(bytes(96))
    model = load_ini(ini)
    assert (len(model.train_set), len(model.valid_set), model.test_set) == (2, 3, None)
    Path("v.dat").write_bytes(bytes(100))
    with pytest.raises(ValueError, match=r"v\.dat has 100 bytes.*multiple of 32.*96 or 128"):
        load_ini(ini)


def trainer():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 3))
    model[3].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3)


def two_steps(model, optimizer, scheduler):
    step = nntorch.TrainStep(model, optimizer, nn.functional.mse_loss)
    for _ in range(2):
        step(*torch.randn(2, 4, 3))
        scheduler.step()


def test_any_model_resumes_exactly(tmp_path):
    unbroken, resumed = trainer(), trainer()
    two_steps(*unbroken)
    save_checkpoint(tmp_path / "c", *unbroken, progress={"seen": (8, "rows")})
    two_steps(*unbroken)
    assert load_checkpoint(tmp_path / "c", *resumed) == {"seen": (8, "rows")}
    two_steps(*resumed)
    assert_close(resumed[0].state_dict(), unbroken[0].state_dict(), atol=0, rtol=0)


def test_a_failed_write_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    net = dense("a")
    save_checkpoint(tmp_path / "c", net)

    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr("nntorch.checkpoint.save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        save_checkpoint(tmp_path / "c", dense("a"))
    assert [path.name for path in tmp_path.iterdir()] == ["c"]
    (tmp_path / "ordinary").touch()
    assert (tmp_path / "c").stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    assert_close(load_file(tmp_path / "c"), dict(net.state_dict()))


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    saved, net = dense("a"), dense("a")
    before, path = copy.deepcopy(net.state_dict()), tmp_path / "c"
    save_checkpoint(path, saved, torch.optim.SGD(saved.parameters()))
    with pytest.raises(CheckpointError, match=r"SGD.*Adam"):
        load_checkpoint(path, net, torch.optim.Adam(net.parameters()))
    with pytest.raises(CheckpointError, match=r"lacks \['b.weight', 'b.bias'\]"):
        load_checkpoint(path, dense("a", "b"))
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(CheckpointError, match="truncated"):
        load_checkpoint(path, net)
    save_file(saved.state_dict(), path, {"nntorch_checkpoint": "2", "state": json.dumps({})})
    with pytest.raises(CheckpointError, match="version 2"):
        load_checkpoint(path, net)
    save_file({"a.weight": torch.zeros(3, 3), "a.bias": torch.zeros(4)}, path)
    with pytest.raises(CheckpointError, match=r"a\.bias.*\(4,\).*\(3,\)"):
        load_weights(net, path)
    assert_close(net.state_dict(), before)


def test_later_checkpoints_win_and_the_rest_is_reported(tmp_path):
    first, second, net = dense("a", "b"), dense("b", "old"), dense("a", "b", "new")
    save_checkpoint(tmp_path / "1", first, torch.optim.SGD(first.parameters()))
    save_checkpoint(tmp_path / "2", second)
    report = load_weights(net, tmp_path / "1", tmp_path / "2")
    assert_close((net["a"].weight, net["b"].weight), (first["a"].weight, second["b"].weight))
    assert (report.missing, sorted(report.unused)) == (["new.weight", "new.bias"], ["old.bias", "old.weight"])
    assert report.loaded["b.weight"].name == "2"


def test_floating_weights_load_into_integer_nodes_but_not_the_reverse(tmp_path):
    full, small, other = dense("a"), *(dense("a", trainable=False, weight_dtype="QINT8") for _ in range(2))
    save_checkpoint(tmp_path / "full", full)
    assert load_weights(small, tmp_path / "full").missing == []
    assert_close(small["a"].get_weights(), full["a"].get_weights(), atol=0.005, rtol=0)
    save_checkpoint(tmp_path / "small", small)
    load_checkpoint(tmp_path / "small", other)
    assert_close(other.state_dict(), small.state_dict())
    with pytest.raises(CheckpointError, match="integer values"):
        load_weights(full, tmp_path / "small")
