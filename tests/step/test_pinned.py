"""Swapping to pinned host memory. Without a GPU, a stand-in side stream runs each copy at the worst moment it may."""

import copy
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from reference import assert_same_training, moved
from torch import nn
from torch.overrides import TorchFunctionMode

import nntorch
from nntorch.runtime import pinned

pytestmark = pytest.mark.usefixtures("fine_tiles")


class StandIn(TorchFunctionMode):
    """`torch.cuda`'s streams and events for the CPU. It is itself the side stream, and queues what is copied on it.

    With `late`, a copy runs only when the current stream waits for it; otherwise as soon as it is queued. The current
    stream counts as lagging, so a copy that has not waited for that stream moves rubbish.
    """

    def __init__(self, late):
        super().__init__()
        self.late, self.queue, self.caught_up, self.most_queued = late, deque(), False, 0
        self.current = SimpleNamespace(wait_event=self._run_until, wait_stream=lambda side: self._run_all())

    def install(self, monkeypatch):
        class Event:
            def record(self, stream):
                stream.queue.append(self)

        names = {"Stream": lambda device: self, "current_stream": lambda device: self.current, "stream": self._on}
        monkeypatch.setattr(pinned, "cuda", SimpleNamespace(Event=Event, **names))
        monkeypatch.setattr(pinned, "swaps_to_host", lambda device: True)
        return self

    def wait_stream(self, current):
        self.caught_up = current is self.current

    @contextmanager
    def _on(self, stream):
        with stream:
            yield
        self.most_queued = max(self.most_queued, sum(isinstance(item, tuple) for item in self.queue))
        if not self.late:
            self._run_all()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function is torch.Tensor.copy_ and kwargs == {"non_blocking": True}
        target, source = args
        self.queue.append((target, source if self.caught_up else torch.full_like(source, 0xFF)))
        self.caught_up = False

    def _run_until(self, event):
        while any(item is event for item in self.queue):
            self._run_next()

    def _run_all(self):
        while self.queue:
            self._run_next()

    def _run_next(self):
        if isinstance(item := self.queue.popleft(), tuple):
            item[0].copy_(item[1])


def deep_cnn(device="cpu"):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Tanh()) for _ in range(5)]
    model = nn.Sequential(*blocks, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(72, 5))
    return moved(model, [torch.randn(8, 8, 12, 12), torch.randint(5, (8,))], device)


def train_swapping(folder, device="cpu", **options):
    model, batch = deep_cnn(device)
    step = assert_same_training(model, [batch] * 4, budget="least", swap_dir=folder, loss_fn=F.cross_entropy, **options)
    assert sum(each.added == "swap_in" for each in step.plan.steps) > 2
    return step


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}], ids=str)
def test_swapping_trains_as_plain_pytorch_on_each_device(device, tmp_path, options):
    train_swapping(tmp_path, device, **options)


@pytest.mark.parametrize(("late", "options"), [(False, {}), (True, {}), (True, {"accumulate": 2})], ids=str)
def test_copies_may_run_at_any_moment_between_their_start_and_their_wait(late, options, tmp_path, monkeypatch):
    side = StandIn(late).install(monkeypatch)
    monkeypatch.setattr("os.posix_fallocate", None)  # No file is needed.
    step = train_swapping(tmp_path, **options)
    weights = sum(weight.nbytes for weight in step.model.parameters())
    assert step.plan.parts["weight"] == weights and step.plan.parts["optimizer_state"] >= 2 * weights
    assert not late or (side.most_queued > 1 and not side.queue)


@pytest.mark.parametrize("removed", ["swap_out", "swap_in", "the side stream's"])
def test_each_wait_is_needed(removed, tmp_path, monkeypatch):
    side = StandIn(late=True).install(monkeypatch)
    bind = pinned.SideStream.bind

    def without_waits(self, plan, calls, data):
        bind(self, plan, calls, data)
        for step, own in zip(plan.steps, calls, strict=True):
            own[:] = [call for call in own if step.added != removed or call.func != self._wait]

    monkeypatch.setattr(pinned.SideStream, "bind", without_waits)
    if removed not in pinned.SWAPS:
        side.wait_stream = lambda current: None
    with pytest.raises(AssertionError, match="not close"):
        train_swapping(tmp_path)


def test_a_failed_step_leaves_no_copy_under_way(tmp_path, monkeypatch):
    side, under_way = StandIn(late=True).install(monkeypatch), []
    step, (_, batch) = train_swapping(tmp_path), deep_cnn()

    def failing(op):
        if side.queue:
            under_way.append(op)
            raise ZeroDivisionError
        return torch.no_grad()

    step.observer = failing
    with pytest.raises(ZeroDivisionError):
        step(*batch)
    assert under_way and not side.queue


@pytest.mark.parametrize("late", [False, True])
def test_a_compiled_model_has_no_copy_under_way_between_forward_and_backward(late, tmp_path, monkeypatch):
    side, (model, (x, y)) = StandIn(late).install(monkeypatch), deep_cnn()
    plain = copy.deepcopy(model)
    with pytest.raises(nntorch.BudgetError) as refusal:
        nntorch.compile(model, budget=1, swap_dir=tmp_path)(x)
    compiled = nntorch.compile(model, budget=refusal.value.minimum_bytes, swap_dir=tmp_path, poison=True)
    loss = F.cross_entropy(compiled(x), y)
    assert not side.queue
    assert {each.segment for each in compiled.plan.steps if each.added in pinned.SWAPS} == {0, 1}
    loss.backward()
    F.cross_entropy(plain(x), y).backward()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, plain)))
