"""Memory as the system counts it. Each case runs in a new process, which holds nothing from other tests."""

import subprocess
import sys

import pytest
import torch
import torch._dynamo
import torch.nn.functional as F
from torch import nn

import nntorch
from benchmarks import workloads
from benchmarks.measure import ROOT, _restart_high_water_mark, _status_mib

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def in_new_process(function, *arguments):
    program = f"from runpy import run_path; print(*run_path({__file__!r})[{function.__name__!r}](*{arguments!r}))"
    child = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return [int(word) for word in child.stdout.split()]


def baseline():
    _restart_high_water_mark()
    return _status_mib("VmRSS")


def wide_steps(mib):
    """Plain PyTorch would hold six activations of 64 MiB each."""
    start = baseline()
    model = nn.Sequential(nn.Linear(16, 4096), nn.GELU(), nn.LayerNorm(4096), nn.Tanh(), nn.Linear(4096, 16))
    step = nntorch.TrainStep(model, torch.optim.AdamW(model.parameters()), F.mse_loss, budget=f"{mib}MiB")
    for rows in (4096, 4096, 3000, 1000, 3500, 2000, 500, 4000, 4096):
        step(*torch.randn(2, rows, 16))
    return [_status_mib("VmHWM") - start]


def test_the_budget_is_the_real_peak_from_the_first_step_on_while_shapes_vary():
    (peak,) = in_new_process(wide_steps, 100)
    assert peak <= 100


def resumed_steps(mib, folder):
    """The weights and AdamW's state are 192 MiB."""
    start = baseline()
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16)))
    optimizer = torch.optim.AdamW(model.parameters())
    step = nntorch.TrainStep(model, optimizer, F.mse_loss, budget=f"{mib}MiB", swap_dir=folder)
    step(*torch.randn(2, 4, 1024))
    _restart_high_water_mark()
    torch.save([model.state_dict(), optimizer.state_dict()], f"{folder}/saved")
    saving = _status_mib("VmHWM") - start
    _restart_high_water_mark()
    for owner, state in zip((model, optimizer), torch.load(f"{folder}/saved", mmap=True), strict=True):
        owner.load_state_dict(state)
    step(*torch.randn(2, 4, 1024))
    return saving, _status_mib("VmHWM") - start


def test_a_swapped_run_saves_and_resumes_within_its_budget(tmp_path):
    assert max(in_new_process(resumed_steps, 150, str(tmp_path))) <= 150


def many_steps(count):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
    step = nntorch.TrainStep(model, torch.optim.AdamW(model.parameters()), F.mse_loss)
    for _ in range(1000):  # The allocator takes some steps to settle.
        step(*torch.randn(2, 4, 8))
    start = _status_mib("VmRSS")
    for _ in range(count):
        step(*torch.randn(2, 4, 8))
    return [_status_mib("VmRSS") - start]


def test_resident_memory_is_flat_over_ten_thousand_steps():
    (growth,) = in_new_process(many_steps, 10_000)
    assert growth <= 2


def convolutional_steps():
    """Its kernels allocate blocks of many sizes, which glibc left alone spreads over more pages at every step."""
    with torch.device("meta"):
        workloads.build("small-resnet18")
    start = baseline()
    model, batch = workloads.imagenet("resnet18", batch=16, side=160)
    step = nntorch.TrainStep(model, torch.optim.SGD(model.parameters()), budget="min")
    for _ in range(8):
        step(*batch)
    return _status_mib("VmHWM") - start, step.plan.peak_bytes >> 20


def test_the_heap_does_not_creep_past_the_planned_peak():
    measured, planned = in_new_process(convolutional_steps)
    assert measured <= planned
