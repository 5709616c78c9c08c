"""What training loops do around a compiled model."""

import gc
import weakref
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from compile.scripts import Module, assert_same, data, randn, small_net, train, two_heads
from torch import nn
from torch.utils.checkpoint import checkpoint

import nntorch

pytestmark = pytest.mark.usefixtures("either_size", "either_device")


@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.AdamW, torch.optim.LBFGS])
def test_any_optimizer_with_clipping_and_a_scheduler(kind):
    def script(model):
        optimizer = kind(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        x, y, norms = data().double(), randn(5, 3).argmax(1), []

        def closure():
            optimizer.zero_grad()
            (loss := F.multi_margin_loss(model(x), y)).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            return loss

        for _ in range(3):
            optimizer.step(closure)
            scheduler.step()
        return norms

    assert_same(script, lambda: small_net().double(), tolerance=1e-6)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation_adds_to_the_gradients_that_are_there(set_to_none):
    def script(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad(set_to_none)
            places = set()
            for _ in range(3):
                (model(data()).sum() + model[0].weight.square().sum()).backward()
                places.add(model[4].weight.grad.data_ptr())
            assert len(places) == 1
            optimizer.step()

    assert_same(script)


def test_hooks_see_each_gradient_once_and_may_change_it():
    def script(model):
        seen = []
        model[0].weight.register_hook(lambda grad: seen.append(grad.clone()) or grad * 2)
        model[4].weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
        model.register_forward_hook(lambda module, args, output: seen.append(output.detach()))
        for _ in range(2):
            model(data()).square().sum().backward()
        return seen

    assert_same(script)


def test_gradients_reach_inputs_and_what_made_them(device):
    def script(model):
        before, leaf = nn.Linear(6, 6, device=device), data().requires_grad_()
        (model(before(leaf)).square().sum() + model(leaf).sum()).backward()
        return leaf.grad, before.weight.grad

    assert_same(script)


def test_autograd_grad_and_named_inputs_leave_other_gradients_alone():
    def script(model):
        model(data()).sum().backward()
        x = data().requires_grad_()
        found = torch.autograd.grad(model(x).square().sum(), [x, model[0].weight])
        model(x).square().sum().backward(inputs=[model[4].weight])
        return found, x.grad

    assert_same(script)


def test_frozen_and_unfrozen_weights():
    def script(model):
        model[0].requires_grad_(False)
        first = train(model, 2)
        assert model[0].weight.grad is None
        model.requires_grad_(True)
        return first, train(model, 2)

    assert_same(script)


@dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor


def test_keywords_nested_inputs_and_nested_outputs():
    def forward(self, batch, *, pair, scale=1.0):
        hidden = self.trunk(batch["x"][0] + batch["x"][1] * pair.left)
        return [self.a(hidden) * scale, {"pair": Pair(self.b(hidden), pair.right), "none": None}, self.a.bias]

    def script(model):
        results = []
        for scale in (1.0, 2.0):
            pair = Pair(data(), data())
            first, second, bias = model({"x": [data(), data()]}, pair=pair, scale=scale)
            assert second["pair"].right is pair.right and bias is model.a.bias and second["none"] is None
            (first * second["pair"].left + bias).sum().backward()
            results.append(first)
        return results

    assert_same(script, partial(Module, forward))


@pytest.mark.parametrize("uses", [["a"], ["b"], ["hidden"], ["a", "b"], ["b", "a", "hidden", "a"]])
def test_only_outputs_that_the_loss_uses_pass_gradients(uses):
    def script(model):
        for names in [uses, *([name] for name in uses)]:
            train(model, 1, lambda model, names=names: sum(model(data())[name].square().mean() for name in names))
        outputs = model(data())
        assert not outputs["best"].requires_grad
        sum(outputs[name].sin().sum() for name in uses).backward()

    assert_same(script, two_heads)


def test_an_unused_slice_of_a_shared_op_gets_zeros():
    def script(model):
        return [train(model, 1, lambda model, at=at: model(data())[at].square().sum()) for at in (0, 1)]

    assert_same(script, partial(Module, lambda self, x: self.trunk(x).split(4, dim=1)))


def test_an_unused_output_costs_no_gradient_memory():
    def forward(self, x):
        hidden = self.trunk(x)
        return self.b(hidden).repeat(1, 10_000).tanh(), self.a(hidden)

    model = nntorch.compile(Module(forward))
    train(model, 2, lambda model: model(data())[1].sum())
    assert max(tensor.nbytes for tensor in model.plan.tensors.values() if tensor.role == "gradient") < 1000
    assert not [step for step in model.plan.steps if step.node == "b" and step.segment == 1]


def test_an_output_without_a_derivative_matters_only_if_it_is_used():
    build = partial(Module, lambda self, x: (self.a(h := self.trunk(x)), torch.igamma(h.exp(), h.exp())))
    assert_same(partial(train, loss=lambda model: model(data())[0].sum()), build)
    with pytest.raises(NotImplementedError, match="igamma"):
        nntorch.compile(build())(data())[1].sum().backward()


def test_what_the_user_keeps_stays_valid():
    def script(model):
        kept = []
        for _ in range(3):
            model.zero_grad()
            output = model(data())
            (loss := output.square().mean()).backward()
            kept.append((output, loss, [weight.grad for weight in model.parameters()]))
        return kept

    assert_same(script)


def test_a_batch_and_an_output_are_freed_at_once_although_the_loss_is_kept():
    model, x = nntorch.compile(two_heads()), data()
    model(x=data())
    gc.disable()
    try:
        outputs = model(x=x)
        loss, alive = outputs["a"].sum() + outputs["b"].sum(), [weakref.ref(x), weakref.ref(outputs["best"])]
        loss.backward()
        del x, outputs
        assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()


def test_an_output_may_be_changed_in_place():
    assert_same(partial(train, loss=lambda model: model(data()).mul_(2).relu_().sum()))


def spectral_net():
    return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)), *small_net())


@pytest.mark.parametrize("build", [small_net, spectral_net])
def test_several_forwards_before_one_backward(build):
    def triplet(model):
        return F.triplet_margin_loss(model(data()), model(data()), model(data(1).expand(5, 6) + data()))

    assert_same(partial(train, loss=triplet), build)


def test_a_gan():
    def build():
        return nn.ModuleList([nn.Sequential(small_net(), nn.Linear(3, 6)), spectral_net()])

    def script(pair):
        generator, critic = pair
        for _ in range(2):
            fake = generator(data())
            train(critic, 1, lambda critic, fake=fake: (critic(fake.detach()) - critic(data())).mean())
            train(generator, 1, lambda _, fake=fake: -critic(fake).square().mean())

    assert_same(script, build, wrap=lambda pair: [nntorch.compile(model, poison=True) for model in pair])


def test_forwards_without_a_backward_and_validation_in_between():
    def script(model):
        abandoned, output = model(data()), model(data())
        model.eval()
        with torch.no_grad():
            validation = [model(data(7))]
        with torch.inference_mode():
            validation.append(model(data(7)).clone())
        validation.append(model(data()))
        model.train()
        output.square().sum().backward()
        return abandoned, validation

    assert_same(script)


def test_a_further_forward_has_to_fit_the_budget():
    probe = nntorch.compile(small_net())
    probe(data())
    model = nntorch.compile(small_net(), budget=probe.plan.peak_bytes)
    train(model)
    waiting = model(data())
    with pytest.raises(nntorch.BudgetError, match="arena of its own") as caught:
        model(data())
    waiting.sum().backward()
    assert_same(partial(train, loss=lambda m: (m(data()) * m(data())).sum()), budget=caught.value.minimum_bytes)


def test_a_budget_that_is_too_small_names_the_least():
    with pytest.raises(nntorch.BudgetError) as caught:
        nntorch.compile(small_net(), budget="1MiB")(data())
    assert_same(train, budget=caught.value.minimum_bytes)


@pytest.mark.parametrize("build", [small_net, spectral_net])
def test_retain_graph(build):
    def script(model):
        output = model(data())
        output.sum().backward(retain_graph=True)
        other = model(data())
        (output.square().sum() + other.sum()).backward()
        with pytest.raises(RuntimeError, match="second time"):
            output.sum().backward()
        model.zero_grad()
        output = model(data())
        return [torch.autograd.grad(output[:, k].square().sum(), model[-1].weight, retain_graph=True) for k in range(3)]

    assert_same(script, build)


def test_separate_towers_go_backward_one_after_the_other():
    def script(model):
        for output in model(randn(5, 8)):
            output.square().sum().backward()

    assert_same(script, partial(Module, lambda self, x: (self.a(x), self.b(x))))


def test_second_derivatives_are_refused_outside_the_forward_and_right_inside():
    model, x = nntorch.compile(small_net()), data().requires_grad_()
    with pytest.raises(nntorch.TraceError, match="second derivatives"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
    with pytest.raises(nntorch.TraceError, match=r"torch\.func"):
        torch.func.jvp(model, (x,), (x,))

    def forces(self, x):
        return torch.autograd.grad(self.a(x).tanh().sum(), x, create_graph=True)[0]

    def loss(model):
        return model(randn(5, 8).requires_grad_()).square().sum()

    assert_same(partial(train, loss=loss), partial(Module, forces))


@pytest.mark.parametrize("changed", ["input0", "4:weight"])
def test_a_change_between_forward_and_backward_is_an_error(changed):
    model, x = nntorch.compile(small_net()), data()
    output = model(x)
    with torch.no_grad():
        (x if changed == "input0" else model[4].weight).add_(1)
    with pytest.raises(RuntimeError, match=f"inplace operation: {changed}"):
        output.sum().backward()
    assert model[0].weight.grad is None


def test_an_input_that_the_forward_writes_to():
    def script(model):
        x = data()
        output = model(x)
        output.sum().backward(retain_graph=True)
        output.square().sum().backward()
        return x

    assert_same(script, partial(Module, lambda self, x: self.trunk(x.mul_(2))))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_evaluation_has_a_forward_only_plan_in_the_same_pool(context):
    model, x = nntorch.compile(small_net(), poison=True), data()
    train(model)
    (pool,) = model._nntorch_engine.session.pools._taken
    with context():
        torch.testing.assert_close(model.eval()(x), nn.Sequential(*model)(x))
    assert {step.phase for step in model.plan.steps} == {"forward"}
    assert list(model._nntorch_engine.session.pools._taken) == [pool]


def test_training_in_eval_mode():
    assert_same(lambda model: train(model.eval()))


def test_buffers_are_updated_without_gradients():
    def script(model):
        with torch.inference_mode():
            first = model(data())
        with torch.no_grad():
            return first, model(data())

    assert_same(script)


def test_bfloat16_autocast(device):
    def loss(model):
        with torch.autocast(device, torch.bfloat16):
            output = model(data())
        assert output.dtype == torch.bfloat16
        return output.float().square().mean()

    assert_same(lambda model: train(model, 2, loss) + train(model, 1))


def scaled_steps(model, planned, device):
    """The first scales overflow float16, so those updates are skipped."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**24, backoff_factor=1 / 64)
    step = nntorch.TrainStep(model, optimizer, F.mse_loss, scaler=scaler, max_grad_norm=0.5, poison=True)
    before, skipped = model[0].weight.clone(), []
    for _ in range(4):
        x, y = data(), randn(5, 3)
        with torch.autocast(device, torch.float16):
            loss = step(x, y) if planned else F.mse_loss(model(x), y)
        if not planned:
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        skipped.append(torch.equal(before, model[0].weight))
    assert skipped[0] and not skipped[-1]
    return skipped, scaler.get_scale()


def test_float16_overflow_skips_the_whole_update(device):
    assert_same(partial(scaled_steps, planned=False, device=device))


def test_float16_overflow_skips_the_whole_update_of_a_train_step(device):
    planned = iter([True, False])
    assert_same(lambda model: scaled_steps(model, next(planned), device), wrap=lambda model: model)


@pytest.mark.parametrize("device", ["cpu"])
def test_weights_in_a_swap_file(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(6, 300), nn.Tanh(), nn.Linear(300, 300))

    assert_same(train, build, budget="min", swap_dir=tmp_path)
    model = nntorch.compile(build(), swap_dir=tmp_path)
    model(data())
    assert model.plan.tensors["2:weight"].swapped


def test_an_outputs_hook_is_right_or_refused():
    def script(model, used):
        outputs = model(data())
        outputs["hidden"].register_hook(lambda grad: grad * 2)
        sum(outputs[name].square().sum() for name in used).backward()

    assert_same(partial(script, used=["hidden"]), two_heads)
    with pytest.raises(nntorch.TraceError, match="computed from it"):
        script(nntorch.compile(two_heads()), ["hidden", "a"])


def test_outputs_that_are_only_views():
    def script(model):
        x = data().requires_grad_()
        sum(output.square().sum() for output in model(x)).backward()
        return x.grad

    assert_same(script, partial(Module, lambda self, x: (x.t(), self.a.weight[:2], self.a.bias.expand(4, 3))))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_the_model(reentrant):
    def loss(model):
        return checkpoint(lambda x: model(x).tanh(), data().requires_grad_(), use_reentrant=reentrant).sum()

    assert_same(partial(train, loss=loss))


def test_a_cell_called_once_for_each_time_step():
    def script(model):
        hidden = randn(5, 4)
        for _ in range(6):
            hidden = model(data(), hidden)
        hidden.sum().backward()

    assert_same(script, partial(nn.GRUCell, 6, 4))


def test_distributed_data_parallel_sees_accumulated_gradients():
    def script(model):
        parallel, reduced = nn.parallel.DistributedDataParallel(model), []

        def record(state, bucket):
            reduced.append(bucket.buffer().norm())
            (done := torch.futures.Future()).set_result(bucket.buffer())
            return done

        parallel.register_comm_hook(None, record)
        with parallel.no_sync():
            parallel(data()).sum().backward()
        parallel(data()).square().sum().backward()
        return reduced

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert_same(script)
    finally:
        torch.distributed.destroy_process_group()
