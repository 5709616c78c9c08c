"""What a forward may do to Python state, and what is refused."""

import datetime
import functools
import itertools
import logging
import random
import sys
import time
import warnings

import numpy as np
import pytest
import torch
from guards.fake_trace import Scripted, guard_of
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

from nntorch import TraceError
from nntorch.guards.values import traced_in

CALLS = 0
KEPT = None


def count_attribute(m, x):
    m.calls += 1  # here
    return x


def count_global(m, x):
    global CALLS
    CALLS += 1  # here
    return x


def count_in_class(m, x):
    type(m).instances = getattr(type(m), "instances", 0) + 1  # here
    return x


def count_by_computed_name(m, x):
    setattr(m, "CALLS".lower(), vars(m)["calls"] + 1)  # here
    return x


def count_in_array(m, x):
    m.array[0] += 1  # here
    return x


def toggle(m, x):
    m.calls = not m.calls  # here
    return x


def append(m, x):
    m.log.append(x.shape)  # here
    return x


def append_tensor(m, x):
    m.log.append(x.mean())  # here
    return x


def keep_activation(m, x):
    m.hidden = x  # here
    return m.hidden


def keep_in_global(m, x):
    global KEPT
    KEPT = x.detach()  # here
    return x


def keep_first_batch(m, x):
    if not m.log:
        m.log = [x.detach()]  # here
    return x - m.log[0]


def keep_first_draw(m, x):
    if not hasattr(m, "noise"):
        m.noise = torch.randn(4)  # here
    return x + m.noise


def keep_weight_norm(m, x):
    m.tensor = m.linear.weight.norm(dim=0)  # here
    return x


def average_weights(m, x):
    m.tensor = 0.9 * m.tensor + 0.1 * m.linear.bias  # here
    return x + m.tensor


def rebind_buffer(m, x):
    m.running = 0.9 * m.running + 0.1 * x.mean(0)  # here
    return x


def count_in_rebound_buffer(m, x):
    m.running = m.running + 1  # here
    return x


def loop_over_iterator(m, x):
    for _ in m.counter:  # here
        break
    return x


def swallow_the_refusal(m, x):
    try:
        return x * random.random()  # here
    except Exception:
        return x


def leave_switch_on(m, x):
    torch.set_default_dtype(torch.float64)  # here
    return x


REFUSED = [
    ("random numbers", lambda m, x: x * random.random()),  # here
    ("random numbers", lambda m, x: x * random.randint(1, 3)),  # here
    ("random numbers", lambda m, x: x * m.python_rng.gauss()),  # here
    ("random numbers", lambda m, x: x * m.draw()),  # here
    ("random numbers", lambda m, x: x * np.random.rand()),  # here
    ("random numbers", lambda m, x: x * m.numpy_rng.normal()),  # here
    ("random numbers", lambda m, x: x * m.legacy_rng.rand()),  # here
    ("random numbers", lambda m, x: x * np.random.default_rng().random()),  # here
    ("random numbers", swallow_the_refusal),
    ("clock", lambda m, x: x * time.time()),  # here
    ("clock", lambda m, x: x * datetime.datetime.now().second),  # here
    ("torch's random generator", lambda m, x: torch.manual_seed(0) and x),  # here
    ("advances", lambda m, x: x * next(m.counter)),  # here
    ("advances", lambda m, x: x * next(m.schedules["scale"])),  # here
    ("advances", loop_over_iterator),
    ("default dtype", leave_switch_on),
    *(("at every step", body) for body in (count_attribute, count_global, count_in_class, count_by_computed_name)),
    *(("at every step", body) for body in (count_in_array, toggle, append, count_in_rebound_buffer)),
    *(("traced tensor", body) for body in (append_tensor, keep_activation, keep_in_global, keep_first_batch)),
    *(("traced tensor", body) for body in (keep_first_draw, keep_weight_norm, average_weights, rebind_buffer)),
]


@pytest.mark.parametrize(("cause", "body"), REFUSED, ids=[f"{cause}-{body.__name__}" for cause, body in REFUSED])
def test_refusal_names_the_line_and_changes_nothing(cause, body):
    own = {
        "python_rng": random.Random(0),
        "numpy_rng": np.random.default_rng(0),
        "legacy_rng": np.random.RandomState(0),
    }
    iterators = {"counter": itertools.count(), "schedules": {"scale": (n for n in range(9))}}
    model = Scripted(body, calls=0, log=[], array=np.zeros(2), tensor=torch.ones(4), **own, **iterators)
    model.draw = functools.partial(random.random)
    model.register_buffer("running", running := torch.zeros(4))

    def generators():
        states = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        return *states, torch.get_rng_state().tolist(), model.python_rng.getstate(), model.numpy_rng.bit_generator.state

    attributes, states, hooks = dict(vars(model)), generators(), (sys.gettrace(), sys.getprofile())
    with pytest.raises(TraceError, match=cause) as raised:
        guard_of(model)

    head, source, remedy = str(raised.value).splitlines()
    assert head.startswith(f"{__file__}:") and source.endswith("# here") and remedy
    assert vars(model).keys() == attributes.keys() and all(vars(model)[k] is v for k, v in attributes.items())
    assert model.running is running and not hasattr(Scripted, "instances")
    assert (model.log, model.array.tolist(), CALLS, KEPT) == ([], [0, 0], 0, None)
    assert next(model.counter) == next(model.schedules["scale"]) == 0
    assert generators() == states and model.legacy_rng.rand() == np.random.RandomState(0).rand()
    assert torch.get_default_dtype() == torch.float32 and (sys.gettrace(), sys.getprofile()) == hooks


def test_checkpointing_is_told_to_give_a_budget():
    def body(m, x):
        return torch.autograd.grad(checkpoint(torch.sin, x, use_reentrant=False).sum(), x)[0]

    with pytest.raises(TraceError, match="give a budget"):
        guard_of(Scripted(body))


def test_an_error_in_the_forward_leaves_no_traced_tensor_behind():
    def body(m, x):
        m.hidden = x
        raise KeyError("mine")

    model = Scripted(body)
    with pytest.raises(KeyError, match="mine"):
        guard_of(model)
    assert not hasattr(model, "hidden")


def test_a_first_call_flag_is_set_by_the_first_step_and_asks_for_a_new_trace():
    def body(m, x):
        if not m.warned:
            warnings.warn("once", stacklevel=1)
            m.warned = True
        return x

    model = Scripted(body, warned=False)
    with pytest.warns(UserWarning, match="once"):
        first = guard_of(model)
    assert first.holds() and not model.warned
    first.commit()
    assert model.warned and not first.holds()
    second = guard_of(model)
    second.commit()
    assert second.holds()


def test_a_value_that_is_only_written_is_repeated_without_a_new_trace():
    def body(m, x):
        m.last_shape = x.shape
        return x

    model = Scripted(body)
    guards = {rows: guard_of(model, torch.ones(rows, 4)) for rows in (2, 3)}
    for rows in (2, 3, 2):
        assert guards[rows].holds()
        guards[rows].commit()
        assert model.last_shape == (rows, 4)


def test_a_lazy_cache_is_filled_with_the_real_values():
    def body(m, x):
        if len(x) > m.length:
            table = torch.outer(torch.arange(len(x)).to(x), m.frequencies).cos()
            table[0, 1:].zero_()
            m.length, m.cache["table"] = len(x), table
        return x * m.cache["table"]

    model, plain = (Scripted(body, length=0, cache={}) for _ in range(2))
    for each in (model, plain):
        each.register_buffer("frequencies", torch.tensor([1.0, 0.5, 0.25, 0.125]))
    guard = guard_of(model)
    assert (model.length, model.cache) == (0, {})
    guard.commit()
    plain(torch.ones(3, 4))
    assert model.length == 3 and torch.equal(model.cache["table"], plain.cache["table"])


def test_a_constant_stored_at_every_step_settles():
    def body(m, x):
        m.positions = torch.arange(4)
        return x * m.positions

    model = Scripted(body)
    for _ in range(2):
        guard = guard_of(model)
        guard.commit()
    assert guard.holds() and model.positions.tolist() == [0, 1, 2, 3]


def test_a_memoized_constant_leaves_no_traced_tensor_in_the_cache():
    mask = functools.lru_cache(lambda n: torch.ones(n).cumsum(0))
    assert guard_of(Scripted(lambda m, x: x * mask(4))).holds()
    assert mask(4).tolist() == [1, 2, 3, 4]


def test_a_memoized_draw_is_refused():
    noise = functools.cache(lambda n: torch.randn(n))
    with pytest.raises(TraceError, match="caches a tensor"):
        guard_of(Scripted(lambda m, x: x * noise(4)))
    assert noise.cache_info().currsize == 0


def test_logging_and_changes_that_are_undone_are_allowed(caplog, capsys):
    def body(m, x):
        logging.getLogger("model").warning("shape %s", x.shape)
        print("rows", len(x))
        m.depth += 1
        handle = m.linear.register_forward_hook(lambda *_: None)
        with torch.no_grad():
            m.linear(x)
        handle.remove()
        m.depth -= 1
        return x

    assert guard_of(Scripted(body, depth=0)).holds()
    assert len(caplog.records) == 1 and capsys.readouterr().out == "rows 3\n"


def cached_forward(m, x):
    with parametrize.cached():
        return m.linear(m.linear(x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "derive",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        functools.partial(prune.l1_unstructured, name="weight", amount=0.5),
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
    ],
)
def test_weights_derived_in_each_forward(derive):
    model = Scripted(cached_forward)
    derive(model.linear)
    guard = guard_of(model)
    guard.commit()
    assert not traced_in([model, parametrize._cache])
    model.linear(torch.ones(3, 4))
    assert guard.holds()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("derive", [nn.utils.weight_norm, parametrizations.weight_norm])
def test_an_lstm_with_a_derived_weight(derive):
    model = derive(nn.LSTM(4, 4), "weight_hh_l0")
    guard = guard_of(model)
    guard.commit()
    assert guard.holds() and not traced_in(model)


def test_a_lazy_module_is_refused_untouched():
    model = nn.LazyLinear(2)
    with pytest.raises(TraceError, match="Call the model once"):
        guard_of(model)
    assert model(torch.ones(3, 4)).shape == (3, 2)
