"""Forwards that look at a tensor's value, through both interfaces."""

import collections
import logging
import math
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from compile.scripts import Module, assert_same, data, outcome, train
from torch import nn

import nntorch

log = logging.getLogger(__name__)


def plain_step(model, optimizer):
    def step(*batch):
        optimizer.zero_grad()
        returned = model(*batch)
        (returned[0] if isinstance(returned, tuple) else returned).backward()
        optimizer.step()
        optimizer.zero_grad()
        return returned

    return step


def stepper(interface):
    """Gives a model a `step` that trains it."""

    def wrap(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        if interface == "TrainStep":
            return model, nntorch.TrainStep(model, optimizer, poison=True)
        return model, plain_step(nntorch.compile(model, poison=True) if interface == "compile" else model, optimizer)

    return wrap


@pytest.fixture(params=["TrainStep", "compile"])
def interface(request):
    return request.param


def compare(interface, forward, script=lambda model, step: [step(data()) for _ in range(3)]):
    torch.manual_seed(0)
    model = Module(forward)
    model.history, model.recent, model.stats = [], collections.deque(maxlen=2), {}
    found, expected = (outcome(lambda pair: script(*pair), model, stepper(kind)) for kind in (interface, "plain"))
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-5)


@pytest.fixture
def traces(monkeypatch):
    made, watch = [], nntorch.trace.tracing.watch
    monkeypatch.setattr(nntorch.trace.tracing, "watch", lambda *args: made.append(None) or watch(*args))
    return made


def loss_of(self, x):
    return self.a(self.trunk(x)).square().mean()


def checked(self, x):
    loss = loss_of(self, x)
    assert math.isfinite(loss.item()) and not math.isnan(loss) and not torch.isnan(loss)
    if abs(loss.item()) * 2 > 1e4 * max(x.min().item(), 1):
        raise ValueError(f"The loss is {loss.item():.0e}.")
    return loss


@pytest.mark.usefixtures("either_device")
def test_checks_that_pass_need_one_plan(interface, traces):
    compare(interface, checked)
    assert len(traces) == 1


@pytest.mark.usefixtures("either_device")
def test_a_check_that_fails_raises_the_users_error_and_changes_no_weight(interface):
    def script(model, step):
        step(data())
        with torch.no_grad():
            model.a.bias.fill_(1000)
        before = [weight.clone() for weight in model.parameters()]
        with pytest.raises(ValueError, match=r"The loss is 1e\+06\."):
            step(data())
        assert all(map(torch.equal, before, model.parameters()))

    script(*stepper(interface)(Module(checked)))


def test_messages_show_each_steps_values(interface, traces, capsys, caplog):
    def forward(self, x):
        loss = loss_of(self, x)
        print("loss", round(loss.item(), 3), f"{loss:.3f}", (x > 0).sum().item(), x[0, :2])
        log.warning("perplexity %.2f", 2 ** loss.item())
        log.debug(f"hidden {loss.item()}")
        warnings.warn(f"largest {x.max().item():.2f}", stacklevel=1)
        return loss

    with pytest.warns(UserWarning, match="largest") as caught:
        compare(interface, forward)
    for lines in (capsys.readouterr().out.splitlines(), caplog.messages, [str(each.message) for each in caught]):
        assert lines[:3] == lines[3:] and len(set(lines)) == 3
    assert len(traces) == 1


@pytest.mark.usefixtures("either_device")
def test_values_are_stored_and_returned(interface, traces):
    def forward(self, x):
        loss = loss_of(self, x)
        self.last = loss.item()
        self.history.append({"loss": loss.item(), "count": 5})
        self.recent.append(loss.item() * 2)
        self.stats["positive"] = (x > 0).sum().item() / x.numel()
        return loss, {"loss": loss.item()}

    def script(model, step):
        results = [(step(data())[1], model.last) for _ in range(3)]
        assert type(model.last) is float
        return results, model.history, list(model.recent), model.stats

    compare(interface, forward, script)
    assert len(traces) == 1


def reads_its_log(self, x):
    self.history.append(x.sum().item())
    return loss_of(self, x) * len(self.history)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda self, x: loss_of(self, x) * x.max().item(), "computes with a float"),
        (lambda self, x: x.max().item() * loss_of(self, x), "computes with a float"),
        (lambda self, x: loss_of(self, x) * math.exp(x.max().item()), "computes with a float"),
        (lambda self, x: loss_of(self, x.clamp(max=x.mean().item())), "computes with a float"),
        (lambda self, x: loss_of(self, x + torch.tensor([x.mean().item()])), "computes with a float"),
        (lambda self, x: loss_of(self, x) * float(self.a.bias.detach()[0]), "computes with a float"),
        (lambda self, x: loss_of(self, x) * len(str(x.max().item())), "into text"),
        (lambda self, x: loss_of(self, x) * x.numpy().max(), "numpy"),
        (lambda self, x: loss_of(self, x) * (2 if torch.rand([]) < 0.5 else 1), "random draw"),
        (reads_its_log, "more than a log"),
    ],
)
def test_what_a_plan_would_freeze_is_refused_at_its_line(interface, forward, cause):
    model = Module(forward)
    model.history = []
    with pytest.raises(nntorch.TraceError, match=rf"test_values\.py:\d+: .*{cause}"):
        stepper(interface)(model)[1](data())
    assert not model.history


def test_a_float_in_a_buffer_is_checked_at_every_step(interface):
    def script(model, step):
        model.register_buffer("gain", torch.tensor(2.0))
        first = step(data())
        model.gain.fill_(3)
        return first, step(data())

    compare(interface, lambda self, x: loss_of(self, x) * self.gain.item() * float(self.gain), script)


@pytest.mark.usefixtures("either_device")
def test_a_branch_that_flips_takes_another_plan_with_nothing_done_twice(interface, traces, device):
    def forward(self, x, mask):
        hidden = self.trunk(x)
        return (self.a(hidden) if (hidden.abs().sum() * mask).all() else self.b(hidden) * mask).square().mean()

    def script(model, step):
        return [step(data(), torch.tensor([1.0, 1.0, last], device=device)) for last in (1, 0, 1, 0, 0)]

    compare(interface, forward, script)
    assert len(traces) == 2


@pytest.mark.usefixtures("either_device")
def test_sizes_that_depend_on_values(interface, device):
    def forward(self, x, labels):
        kept = labels >= 0
        logits = self.a(self.trunk(x))[kept]
        count = kept.sum().item()
        return F.cross_entropy(logits.view(count, -1)[:count], labels[kept], reduction="sum") / len(labels.unique())

    def script(model, step):
        labels = torch.tensor([[0, 1, -1, 2, 2], [-1, 1, 0, 0, 2], [-1, -1, 0, 0, 1]], device=device)
        return [step(data(), y) for y in labels]

    compare(interface, forward, script)


def test_a_value_that_never_settles_gives_a_warning():
    model = nntorch.compile(Module(lambda self, x, count: self.a(x[: int(count)])))
    with pytest.warns(UserWarning, match="planned again"):
        assert [len(model(torch.randn(12, 8), torch.tensor(n))) for n in range(10)] == list(range(10))


def test_packed_sequences_are_refused(interface):
    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x.view(5, 2, 3), torch.tensor([5, 3]))
        return self.rnn(packed)[1].sum()

    model = Module(forward)
    model.rnn = nn.GRU(3, 4)
    with pytest.raises(nntorch.TraceError, match=r"test_values\.py:\d+: .*packed sequences"):
        stepper(interface)(model)[1](data())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mask_check", [True, False])
def test_an_encoder_in_evaluation_zeroes_padding_as_its_fast_path_does(mask_check):
    def script(model):
        x, padding = torch.randn(2, 4, 8), torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]).bool()
        with torch.no_grad():
            fast = model.eval()(x, src_key_padding_mask=padding)
        return fast, model(x, src_key_padding_mask=padding)

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    assert_same(script, partial(nn.TransformerEncoder, layer, 2, mask_check=mask_check))


@pytest.mark.usefixtures("fine_tiles")
def test_under_a_budget_a_check_is_computed_without_its_large_tensors(monkeypatch):
    def forward(self, x):
        loss = (self.trunk(x).repeat(1, 2).unsqueeze(-1) * torch.linspace(0, 1, 500)).tanh().mean()
        assert 0.001 < abs(loss.item()) < 1
        return loss

    monkeypatch.delattr("nntorch.runtime.evaluate._one_by_one")
    assert_same(partial(train, loss=lambda model: model(data())), partial(Module, forward), budget="min")


def test_a_forward_may_define_an_autograd_function(interface):
    compare(interface, lambda self, x: torch.masked.sum(hidden := self.trunk(x), 1, mask=hidden > 0).mean())


def test_a_cumulative_batch_norm_is_refused_by_name():
    with pytest.raises(nntorch.TraceError, match="momentum=None"):
        nntorch.compile(nn.BatchNorm1d(6, momentum=None))(data())
