"""A guard fails when, and only while, something that the forward reads is different."""

import contextlib
import contextvars
import dataclasses
import functools
import gc
import operator
import sys
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from guards.fake_trace import Scripted, guard_of
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from nntorch.guards import user_line

SCALE = 2.0
STEP = 0
THIS = sys.modules[__name__]


@dataclasses.dataclass
class Config:
    scale: float = 2.0
    step: int = 0

    @property
    def doubled(self):
        return 2 * self.scale


@dataclasses.dataclass(slots=True)
class SlotConfig:
    scale: float = 2.0


def local(scale):
    value = threading.local()
    value.scale = scale
    return value


def attribute(holder):
    return mock.patch.object(holder, "scale", 3.0)


@contextlib.contextmanager
def item(holder, key):
    before, holder[key] = holder[key], 3.0
    yield
    holder[key] = before


@contextlib.contextmanager
def hook(register):
    handle = register(lambda *_: None)
    yield
    handle.remove()


def assert_noticed(guard, change):
    assert guard.holds() and guard.changed() == ""
    with change:
        assert not guard.holds() and guard.changed()
        assert not guard.holds()
    assert guard.holds()


READS = {
    "list": (lambda: [2.0], lambda m, x: x * m.held[0], lambda held: item(held, 0)),
    "dict": (lambda: {"a": 2.0}, lambda m, x: x * m.held["a"], lambda held: item(held, "a")),
    "nested": (lambda: ({"a": [2.0]},), lambda m, x: x * m.held[0]["a"][0], lambda held: item(held[0]["a"], 0)),
    "array": (lambda: np.ones(3), lambda m, x: x * float(m.held[1]), lambda held: item(held, 1)),
    "dataclass": (Config, lambda m, x: x * m.held.scale, attribute),
    "property": (Config, lambda m, x: x * m.held.doubled, attribute),
    "slots": (SlotConfig, lambda m, x: x * m.held.scale, attribute),
    "namespace": (lambda: SimpleNamespace(scale=2.0), lambda m, x: x * m.held.scale, attribute),
    "thread-local": (lambda: local(2.0), lambda m, x: x * m.held.scale, attribute),
    "computed name": (Config, lambda m, x: x * getattr(m.held, "".join(["sc", "ale"])), attribute),
    "computed name and owner": (Config, lambda m, x: x * getattr([m.held].pop(), "SCALE".lower()), attribute),
    "names in a loop": (Config, lambda m, x: x * sum([getattr(m.held, n) for n in ("step", "scale")]), attribute),
    "vars": (Config, lambda m, x: x * sum(vars(m.held).values()), attribute),
    "__dict__": (Config, lambda m, x: x * sum(m.held.__dict__.values()), attribute),
    "__dict__ key": (Config, lambda m, x: x * m.held.__dict__["scale"], attribute),
    "asdict": (Config, lambda m, x: x * dataclasses.asdict(m.held)["scale"], attribute),
    "attrgetter": (Config, lambda m, x: x * operator.attrgetter("held.scale")(m), attribute),
    "default of getattr": (
        SimpleNamespace,
        lambda m, x: x * getattr(m.held, "scale", 1.0),
        lambda held: mock.patch.object(held, "scale", 3.0, create=True),
    ),
    "partial": (
        lambda: functools.partial(torch.mul, other=2.0),
        lambda m, x: m.held(x),
        lambda held: item(held.keywords, "other"),
    ),
    "default argument": (
        lambda: lambda x, scale=2.0: x * scale,
        lambda m, x: m.held(x),
        lambda held: mock.patch.object(held, "__defaults__", (3.0,)),
    ),
    "keyword default": (
        lambda: lambda x, *, scale=2.0: x * scale,
        lambda m, x: m.held(x),
        lambda held: item(held.__kwdefaults__, "scale"),
    ),
    "global": (lambda: None, lambda m, x: x * SCALE, lambda _: mock.patch.object(THIS, "SCALE", 3.0)),
    "tensor": (lambda: [torch.ones(4)], lambda m, x: x * m.held[0], lambda held: item(held, 0)),
}


@pytest.mark.parametrize(("make", "body", "change"), READS.values(), ids=READS)
def test_a_value_that_the_forward_reads(make, body, change):
    model = Scripted(body, held=make())
    assert_noticed(guard_of(model), change(model.held))


@contextlib.contextmanager
def switched(setter, value, back):
    setter(value)
    yield
    setter(back)


CHANGES = {
    "train mode": lambda m: switched(m.linear.train, False, True),
    "replaced layer": lambda m: mock.patch.dict(m._modules, linear=nn.Linear(4, 4)),
    "added layer": lambda m: mock.patch.dict(m._modules, extra=nn.ReLU()),
    "replaced weight": lambda m: mock.patch.dict(m.linear._parameters, bias=nn.Parameter(torch.ones(4))),
    "removed weight": lambda m: mock.patch.dict(m.linear._parameters, bias=None),
    "added buffer": lambda m: mock.patch.dict(m._buffers, extra=torch.ones(1)),
    "forward hook": lambda m: hook(m.linear.register_forward_hook),
    "pre-hook": lambda m: hook(m.linear.register_forward_pre_hook),
    "backward hook": lambda m: hook(m.linear.register_full_backward_pre_hook),
    "global hook": lambda m: hook(nn.modules.module.register_module_forward_hook),
    "tensor hook": lambda m: hook(m.linear.weight.register_hook),
    "accumulation hook": lambda m: hook(m.linear.weight.register_post_accumulate_grad_hook),
    "forward of the instance": lambda m: mock.patch.object(m.linear, "forward", torch.relu),
    "forward of the class": lambda m: mock.patch.object(nn.Linear, "forward", torch.relu),
    "call of a subclass": lambda m: mock.patch.object(Scripted, "__call__", torch.relu),
    "patched function": lambda m: mock.patch.object(nn.functional, "linear", torch.matmul),
    "class": lambda m: switched(functools.partial(setattr, m.linear, "__class__"), nn.Identity, nn.Linear),
    "autocast": lambda m: torch.autocast("cpu"),
    "grad mode": lambda m: torch.no_grad(),
    "inference mode": lambda m: torch.inference_mode(),
    "default device": lambda m: torch.device("meta"),
    "default dtype": lambda m: switched(torch.set_default_dtype, torch.float64, torch.float32),
    "attention backend": lambda m: sdpa_kernel(SDPBackend.MATH),
    "deterministic": lambda m: switched(torch.use_deterministic_algorithms, True, False),
    "oneDNN": lambda m: switched(functools.partial(setattr, torch.backends.mkldnn, "enabled"), False, True),
    "cuDNN": lambda m: switched(functools.partial(setattr, torch.backends.cudnn, "enabled"), False, True),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_the_model_or_to_torch(change):
    model = Scripted(lambda m, x: x)
    assert_noticed(guard_of(model), change(model))


def test_the_dtype_of_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert_noticed(guard_of(Scripted(lambda m, x: x)), torch.autocast("cpu", torch.float16))


@pytest.mark.parametrize("decorate", [lambda f: f, torch.enable_grad()], ids=["plain", "decorated"])
def test_the_closure_of_the_loss(decorate):
    weight = 1.0
    guard = guard_of(Scripted(lambda m, x: x), loss_fn=decorate(lambda loss: loss * weight))
    weight = 0.5
    assert not guard.holds()
    assert "weight in" in guard.changed() and "from 1.0 to 0.5" in guard.changed()
    weight = float("1")
    assert guard.holds()


def test_state_read_by_a_hook():
    model, config = Scripted(lambda m, x: x), Config()
    model.linear.register_forward_hook(lambda module, inputs, output: output * config.scale)
    assert_noticed(guard_of(model), attribute(config))


def test_state_behind_a_cached_getter():
    get_config = functools.cache(Config)
    guard = guard_of(Scripted(lambda m, x: x * get_config().scale))
    assert_noticed(guard, attribute(get_config()))


def test_state_imported_inside_the_forward():
    def body(m, x):
        from string import digits

        return x * len(digits)

    assert_noticed(guard_of(Scripted(body)), mock.patch("string.digits", "01"))


def test_a_context_variable_and_the_environment(monkeypatch):
    import os

    scale = contextvars.ContextVar("scale", default=1.0)
    guard = guard_of(Scripted(lambda m, x: x * scale.get() * float(os.environ.get("GUARD_SCALE", "1"))))
    token = scale.set(2.0)
    assert not guard.holds()
    scale.reset(token)
    assert guard.holds()
    monkeypatch.setenv("GUARD_SCALE", "2")
    assert not guard.holds()


def test_a_renamed_key_and_a_new_name_in_place_of_a_deleted_one():
    model = Scripted(lambda m, x: x * m.scales.get("a", 1.0), scales={"a": 2.0}, unread=0)
    guard = guard_of(model)
    model.scales["b"] = model.scales.pop("a")
    assert not guard.holds()
    model.scales["a"] = model.scales.pop("b")
    assert guard.holds()
    del model.unread
    model.forward = torch.relu
    assert not guard.holds()


@pytest.mark.parametrize(
    ("old", "new", "holds"),
    [
        (0.5, float("0.5"), True),
        ("mean", "".join(["me", "an"]), True),
        ((1, 2.5), tuple([1, 2.5]), True),  # noqa: C409
        (float("nan"), float("nan"), True),
        (1, 1.0, False),
        (1, True, False),
        (0.0, -0.0, False),
        (torch.ones(1), torch.ones(1), False),
    ],
)
def test_equal_values_count_as_the_same(old, new, holds):
    model = Scripted(lambda m, x: x if m.value is not None else -x, value=old)
    guard = guard_of(model)
    model.value = new
    assert [guard.holds(), guard.holds()] == [holds, holds]


def test_an_equal_list_put_in_place_is_still_watched():
    model = Scripted(lambda m, x: x * m.scales[0], scales=[2.0])
    guard = guard_of(model)
    model.scales = [2.0]
    assert_noticed(guard, item(model.scales, 0))


def test_state_that_the_forward_never_reads(monkeypatch):
    def body(m, x):
        if m.debug:
            m.losses.append(STEP)
        return x * getattr(m.config, "scale", 1.0)

    trainer = SimpleNamespace(scale=1.0, batches=iter(range(9)))
    model = Scripted(body, debug=False, losses=[], config=Config(), trainer=trainer)
    guard = guard_of(model)
    for step in range(1, 3):
        monkeypatch.setattr(THIS, "STEP", step)
        model.losses.append(0.5)
        model.config.step = model.epoch = trainer.scale = step
        assert guard.holds()


def test_a_guard_keeps_neither_the_batch_nor_unread_tensors_alive():
    model, batch = Scripted(lambda m, x: x, unread=torch.ones(4)), torch.ones(3, 4)
    references = [weakref.ref(model.unread), weakref.ref(batch)]
    guard = guard_of(model, batch)
    del model.unread, batch
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert guard.holds()


def test_user_line_looks_past_torch():
    layer, lines = nn.Identity(), []
    layer.forward = functools.partial(user_line)
    lines += [layer(), f"{__file__}:{sys._getframe().f_lineno}"]
    assert lines[0] == lines[1]


@pytest.mark.parametrize("busy", [False, True])
def test_a_write_is_seen_from_a_hot_loop_and_among_writes_that_do_not_matter(busy):
    """The interpreter stores attributes in another way once a line has run often."""
    model = Scripted(lambda self, hidden: hidden * self.config.scale, config=Config())
    guard, other = guard_of(model), Config()
    vars(other)
    for step in range(200):
        model_changes = step == 199
        (model.config if model_changes else other).scale = 3.0
        if busy:
            model.config.step = step
        assert guard.holds() != model_changes
