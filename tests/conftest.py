import dataclasses
import gc
import signal

import pytest
import torch
import torch._dynamo

from nntorch import machine
from nntorch.ops import draws, pooling
from nntorch.rewrites import cross_entropy, masks


def pytest_configure():
    # A shell starts its background jobs with Ctrl-C ignored, and some tests send one.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _frozen_garbage():
    """Planning collects garbage, and walking the objects of every imported library would be most of a test's time."""
    gc.freeze()


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


@pytest.fixture
def fine_tiles(monkeypatch):
    """Scale every size threshold down, so that tiny models are tiled, fused and packed as large ones are."""
    for name in ("CPU", "GPU"):
        scaled = {"tile_bytes": 1 << 13, "smallest_bytes": 1 << 10, "staged_bytes": 256, "call_seconds": 1e-8}
        monkeypatch.setattr(machine, name, dataclasses.replace(machine.CPU, **scaled))
    monkeypatch.setattr("nntorch.runtime.allowance.Allowance.__call__", lambda *_: 0)
    monkeypatch.setattr("nntorch.runtime.allowance.target", lambda: None)
    for module in ("nntorch.runtime.session", "nntorch.updates.fused"):
        monkeypatch.setattr(f"{module}.SWAP_FROM", 1 << 10)
    monkeypatch.setattr(cross_entropy, "_FUSE_FROM", 0)
    monkeypatch.setattr("nntorch.tiling.fusing._FUSE_FROM", 1 << 10)
    monkeypatch.setattr("nntorch.ops.normalization._COMPILE_FROM", 1 << 9)
    monkeypatch.setattr(masks, "_COMPACT_FROM", 0)
    monkeypatch.setattr(draws, "_PACK_FROM", 0)
    monkeypatch.setattr(draws, "_TWIST_FROM", 1)
    monkeypatch.setattr(pooling, "_NARROW_FROM", 0)
