import copy
import re
import time

import pytest
import torch
from torch import nn

import nntorch


def training(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    step = nntorch.TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), nn.functional.mse_loss, **options)
    return step, (torch.randn(4, 8), torch.randn(4, 2))


def test_time_goes_to_the_node_and_phase_of_each_step(monkeypatch, capsys):
    step, batch = training()
    ticks = iter(range(10**6))
    monkeypatch.setattr(time, "perf_counter", lambda: next(ticks))  # Every step of the plan takes one second.
    profile = nntorch.profile(step, *batch, steps=2)
    monkeypatch.undo()
    steps = step.plan.steps
    assert profile.by_node == {node: sum(op.node == node for op in steps) for node in ("0", "1", "2", "loss")}
    assert profile.by_phase == {phase: sum(op.phase == phase for op in steps) for phase in {op.phase for op in steps}}
    assert step.observer is None
    profile.show()
    text = re.sub(" +", " ", capsys.readouterr().out)
    assert (
        f"forward {profile.by_phase['forward']:.2f} s" in text and f"loss {profile.by_node['loss'] * 1000:,.2f}" in text
    )


def test_profiled_steps_train_like_plain_pytorch():
    step, (x, y) = training()
    plain = copy.deepcopy(step.model)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    nntorch.profile(step, x, y, steps=3)
    for _ in range(2 + 3):
        optimizer.zero_grad()
        nn.functional.mse_loss(plain(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(step.model.state_dict(), plain.state_dict())


def test_measured_memory_sees_weights_and_optimizer_state():
    model = nn.Linear(4096, 4096, bias=False)
    step = nntorch.TrainStep(model, torch.optim.Adam(model.parameters()), nn.functional.mse_loss)
    profile = nntorch.profile(step, torch.randn(2, 4096), torch.randn(2, 4096), steps=1)
    assert 2.5 * model.weight.nbytes < profile.measured_bytes < profile.plan.peak_bytes + 2**26
    assert profile.measured_bytes < profile.process_bytes


def test_node_names_show_in_torch_profiler():
    step, batch = training()
    step(*batch)
    with torch.profiler.profile() as recorded:
        step(*batch)
    assert {"0 [forward]", "2 [calc_gradient]", "2 [apply_gradient]"} <= {event.name for event in recorded.events()}


def test_no_steps_is_refused():
    step, batch = training()
    with pytest.raises(ValueError, match="steps is 0"):
        nntorch.profile(step, *batch, steps=0)
