"""A compiled model is still the user's model."""

import collections
import copy
import inspect
import io
from functools import partial

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from compile.scripts import Module, assert_same, data, randn, small_net, train
from reference import moved
from torch import nn

import nntorch
from benchmarks import workloads

pytestmark = pytest.mark.usefixtures("either_device")


def gpt2():
    return workloads.transformer("CausalLM", "gpt2", vocab_size=50, n_embd=16, n_layer=1, n_head=2, eos_token_id=0)


def test_it_shares_parameters_attributes_and_mode():
    plain = Module(lambda self, x: self.trunk(x) * self.gain)
    plain.gain = 2.0
    model = nntorch.compile(plain)
    assert isinstance(model, Module) and model.plan is None
    assert list(model.state_dict()) == list(plain.state_dict())
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True))
    x = data()
    model.eval()(x)
    model.gain = 3.0
    assert (plain.gain, plain.training) == (3.0, False)
    torch.testing.assert_close(model(x), plain(x))
    assert model.plan.peak_bytes > 0 and not hasattr(plain, "plan")


def test_only_modules_can_be_compiled():
    with pytest.raises(TypeError, match=r"nn\.Module"):
        nntorch.compile(torch.relu)
    with pytest.raises(ValueError, match="budget"):
        nntorch.compile(small_net(), budget="plenty")
    with pytest.raises(ValueError, match="Compile first"):
        nntorch.compile(object.__new__(nn.parallel.DistributedDataParallel))


@pytest.mark.parametrize("assign", [False, True])
def test_state_is_saved_and_loaded(assign):
    def script(model):
        saved = safetensors.torch.save(model.state_dict())
        first = train(model)
        model.load_state_dict(safetensors.torch.load(saved), assign=assign)
        return first, train(model)

    assert_same(script)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_compiled_and_independent(duplicate):
    def script(model):
        train(model, 1)
        twin = duplicate(model)
        losses = train(twin, 2) + train(model, 1)
        assert hasattr(twin, "plan") == hasattr(model, "plan")
        return losses, twin.state_dict()

    assert_same(script)


def test_to_changes_the_type():
    def script(model):
        train(model, 1)
        assert model.to(torch.float64) is model
        return train(model, 2, lambda model: model(data().double()).square().mean())

    assert_same(script)


def test_a_wrapped_forward_reaches_the_plan_and_not_the_original():
    plain = small_net().eval()
    model, x = nntorch.compile(plain), data()
    inner = model.forward
    model.forward = lambda x: inner(x) + 1
    torch.testing.assert_close(model(x), plain(x) + 1)
    assert model.plan is not None


def test_a_compiled_model_inside_another_plan():
    assert_same(train, wrap=lambda plain: nntorch.compile(nn.Sequential(nntorch.compile(plain)), poison=True))
    assert_same(train, wrap=lambda plain: nntorch.compile(nntorch.compile(plain), poison=True))
    model = nntorch.compile(small_net())
    nntorch.TrainStep(model, torch.optim.SGD(model.parameters()), F.mse_loss)(data(), randn(5, 3))
    assert model.plan is None


def test_transformers_outputs_generation_and_saving(tmp_path, device):
    def script(model):
        tokens = torch.randint(50, (2, 6), device=device)
        assert "labels" in inspect.signature(type(model).forward).parameters
        output = model(input_ids=tokens, labels=tokens)
        output.loss.backward()
        generated = model.eval().generate(tokens, max_new_tokens=3, do_sample=False, pad_token_id=0)
        model.save_pretrained(tmp_path)
        loaded = type(model).from_pretrained(tmp_path)
        assert loaded.config.architectures == ["GPT2LMHeadModel"] and not hasattr(loaded, "plan")
        return output.logits, output.past_key_values.layers[0].keys, generated, loaded.state_dict()

    assert_same(script, gpt2)


def test_a_forward_that_changes_an_argument_is_refused():
    model = nntorch.compile(Module(lambda self, x, found: found.append(self.trunk(x))))
    with pytest.raises(nntorch.TraceError, match="gets as an argument"):
        model(data(), [])


@pytest.mark.parametrize(
    ("forward", "arguments", "cause"),
    [
        (lambda self, x: x.relu_(), lambda x: [x.requires_grad_() * 2], "in place to an input"),
        (lambda self, x, y: x.mul_(2) + y, lambda x: [x[:3], x[2:]], "shares memory"),
        (lambda self, x: partial(torch.add, self.trunk(x)), lambda x: [x], "returns a partial"),
    ],
)
def test_arguments_and_results_that_a_plan_cannot_honour_are_refused(forward, arguments, cause):
    with pytest.raises(nntorch.TraceError, match=cause):
        nntorch.compile(Module(forward))(*arguments(data()))


def test_a_batch_in_a_user_dict_and_a_distribution_as_the_result():
    def loss(model):
        policy = model(collections.UserDict(x=data()))
        return policy.log_prob(policy.sample()).mean()

    def forward(self, batch):
        return torch.distributions.Categorical(logits=self.a(self.trunk(batch["x"])))

    assert_same(partial(train, loss=loss), partial(Module, forward))


def test_changes_between_steps_are_noticed():
    def script(model):
        losses = train(model, 1)
        model[3].p = 0.6
        losses += train(model, 1)
        model[2] = nn.Tanh()
        model[0].register_forward_hook(lambda module, args, output: output * 2)
        losses += train(model, 1)
        model[4].weight.data = randn(3, 8)
        return losses + train(model, 1)

    assert_same(script)


def test_a_change_that_gives_the_same_program_keeps_the_plan():
    def forward(self, x):
        if self.kind is None:
            self.kind = "regression"
        return self.trunk(x)

    plain = Module(forward)
    plain.kind = None
    model = nntorch.compile(plain)
    model(data())
    first = model.plan
    model(data())
    assert model.plan is first and plain.kind == "regression"


def test_a_weight_larger_than_memory_is_planned_on_the_meta_device():
    model = nn.Linear(2**19, 2**19, device="meta")
    step = nntorch.TrainStep(model, torch.optim.SGD(model.parameters()), F.mse_loss)
    assert step.plan_for(torch.empty(1, 2**19), torch.empty(1, 2**19)).peak_bytes > 2**40
    with pytest.raises(nntorch.TraceError, match="meta device"):
        nntorch.compile(nn.Linear(6, 6, device="meta"))(data())


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("name", workloads.SMALL)
def test_small_workloads(name, budget, device):
    """In float64, since at these batch sizes batch norm magnifies float32's rounding past any useful tolerance."""
    model, batch = moved(*workloads.build(name), device)
    optimizer = partial(torch.optim.SGD, lr=1e-4, momentum=0.9)

    def script(model):
        return train(model, 2, lambda model: model(*batch), optimizer(model.parameters()))

    assert_same(script, model.double, tolerance=1e-6, budget=budget)
