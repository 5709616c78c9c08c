"""Files that are not what they should be, and disks that fill up."""

import json
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import nntorch
from nntorch.cli import app
from planner import Plan

INI = Path(__file__).parent / "nntrainer" / "cases" / "adam" / "model.ini"


class Marker:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_loader_unpickles(tmp_path):
    network, file, mark = nntorch.load_ini(INI).network, tmp_path / "file", tmp_path / "ran"
    torch.save(Marker(mark), file)
    for load in (nntorch.load_bin, nntorch.load_weights, lambda network, path: nntorch.load_checkpoint(path, network)):
        with pytest.raises(ValueError, match="file"):
            load(network, file)
    for load in (nntorch.load_ini, Plan.load):
        with pytest.raises(ValueError, match="file"):
            load(file)
    assert not mark.exists()
    torch.load(file, weights_only=False)
    assert mark.exists()


def test_code_beside_a_transformers_config_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    result = CliRunner().invoke(app, ["plan", f"hf:{tmp_path}"], input="y\n")
    assert result.exit_code == 2 and "custom code" in result.output
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("layer", "limit"),
    [
        ("type = fully_connected\nunit = 1000000000\ninput_shape = 1:1:4", "100,000,000"),
        ("type = fully_connected\nunit = 99999999\ninput_shape = 1:1:99999999", "17,179,869,184"),
        ("type = fully_connected\nunit = 4\ninput_shape = 1:1:4\nunroll_len = 1000000", "200,000"),
        ("type = gru\nunit = 4\ninput_shape = 1:1000000:4", "250,000"),
    ],
)
def test_absurd_sizes_are_refused_with_a_limit_that_the_docs_state(layer, limit, tmp_path):
    (tmp_path / "model.ini").write_text(f"[model]\nloss = mse\n[layer]\n{layer}")
    result = CliRunner().invoke(app, ["plan", str(tmp_path / "model.ini")])
    assert result.exit_code == 2 and limit in result.output
    pages = (page.read_text(encoding="utf-8") for page in (Path(__file__).parents[1] / "docs").glob("*.md"))
    assert limit in "".join(pages).replace("2^34", f"{2**34:,}")


def test_a_forward_that_never_ends_is_refused(monkeypatch):
    class Endless(nn.Linear):
        def forward(self, x):
            while True:
                x = super().forward(x)

    monkeypatch.setattr("nntorch.trace.recorder.MAX_CALLS", 20)
    with pytest.raises(nntorch.TraceError, match=r"test_files\.py:\d+: the step has more than 20 ops"):
        nntorch.compile(Endless(2, 2))(torch.ones(2))


@contextmanager
def room_for(nbytes):
    """The system itself fails each write past this size, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "save", [nntorch.save_bin, nntorch.save_ini, lambda network, path: nntorch.save_checkpoint(path, network)]
)
def test_a_full_disk_names_the_file_and_leaves_the_old_one(save, tmp_path):
    network, path = nntorch.load_ini(INI).network, tmp_path / "saved"
    path.write_text("old")
    with pytest.raises(OSError, match=r"Could not write .*saved.*unchanged"), room_for(100):
        save(network, path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"saved": "old"}
