import copy
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from reference import Function, adamw, assert_same_training, kernels, moved, sgd, train_plainly
from torch import nn, optim

import nntorch


class Doubling(optim.SGD):
    def step(self, closure=None):
        super().step()
        super().step()


def two_groups(weights):
    first, *rest = weights
    return optim.AdamW([{"params": [first], "lr": 0.1, "amsgrad": True}, {"params": rest, "weight_decay": 0}])


IN_PLAN = {
    "sgd": lambda weights: optim.SGD(weights, lr=0.1),
    "dampened": lambda weights: optim.SGD(weights, lr=0.1, momentum=0.9, dampening=0.5, maximize=True),
    "nesterov": lambda weights: optim.SGD(weights, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": lambda weights: optim.Adam(weights, weight_decay=0.1, betas=(0.8, 0.9)),
    "groups": two_groups,
}
OWN_STEP = {"rmsprop": optim.RMSprop, "adafactor": optim.Adafactor, "subclass": lambda w: Doubling(w, lr=0.1)}


def classifier(device="cpu", count=4, dtype=torch.float64):
    torch.manual_seed(0)
    layers = [nn.Linear(12, 48), nn.LayerNorm(48), nn.ReLU(), nn.Dropout(0.2), nn.Linear(48, 48), nn.Linear(48, 5)]
    batches = [(torch.randn(16, 12, dtype=dtype), torch.randint(5, (16,))) for _ in range(count)]
    return nn.Sequential(*layers).to(device, dtype), [[tensor.to(device) for tensor in batch] for batch in batches]


@pytest.mark.parametrize("name", IN_PLAN | OWN_STEP)
def test_optimizers(name, device):
    step = assert_same_training(*classifier(device), (IN_PLAN | OWN_STEP)[name], loss_fn=F.cross_entropy)
    assert ("update" in kernels(step.plan)) == (name in IN_PLAN)


@pytest.mark.usefixtures("fine_tiles")
@pytest.mark.parametrize("budget", [None, "least"])
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    "options", [{"max_grad_norm": 0.1}, {"accumulate": 2}, {"max_grad_norm": 0.1, "accumulate": 3}]
)
def test_clipping_and_accumulation(options, swap, budget, tmp_path):
    swap_dir = tmp_path if swap else None
    assert_same_training(*classifier(count=6), loss_fn=F.cross_entropy, budget=budget, swap_dir=swap_dir, **options)


def test_the_plan_shows_what_clipping_and_accumulation_cost():
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))
    batch, weights = torch.randn(2, 2, 256), sum(weight.nbytes for weight in model.parameters())

    def plan(**options):
        return nntorch.TrainStep(model, sgd(model.parameters()), F.mse_loss, **options).plan_for(*batch)

    assert plan().arena_bytes < weights / 4
    assert plan(max_grad_norm=1).arena_bytes > weights / 2
    assert plan(accumulate=2).parts["gradient"] == weights


def test_an_optimizer_that_needs_a_closure_gets_one():
    model, (batch, *_) = classifier()
    plain = copy.deepcopy(model.eval())
    optimizer = optim.LBFGS(plain.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(plain(batch[0]), batch[1])
        loss.backward()
        return loss

    optimizer.step(closure)
    nntorch.TrainStep(model, optim.LBFGS(model.parameters(), max_iter=3), F.cross_entropy)(*batch)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("cycle_momentum", [False, True])
@pytest.mark.parametrize("make", [adamw, sgd])
def test_a_scheduler_works_without_replanning(make, cycle_momentum, device):
    model, batches = classifier(device, count=10, dtype=torch.float32)
    plain = copy.deepcopy(model)
    optimizers = make(model.parameters()), make(plain.parameters())
    schedulers = [optim.lr_scheduler.OneCycleLR(o, 0.01, 11, cycle_momentum=cycle_momentum) for o in optimizers]
    step, plans = nntorch.TrainStep(model, optimizers[0], F.cross_entropy), set()
    for seed, batch in enumerate(batches):
        torch.manual_seed(seed)
        step(*batch)
        torch.manual_seed(seed)
        train_plainly(plain, optimizers[1], [batch], F.cross_entropy)
        for scheduler in schedulers:
            scheduler.step()
        plans.add(id(step.plan))
    assert len(plans) == 1
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_many_steps_with_dropout_stay_pytorchs(device):
    assert_same_training(*classifier(device, 12, torch.float32), loss_fn=F.cross_entropy, tolerance=1e-5)


def test_a_weight_that_the_loss_does_not_reach_is_not_decayed(device):
    model, batch = moved(Function(lambda x, used, unused: x * used, (4,), (4,)), [torch.randn(3, 4)], device)
    step = assert_same_training(model, [batch] * 2)
    assert model.weights[1] not in step.optimizer.state


def test_weights_with_odd_strides_keep_them_and_are_updated_rightly(device):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 5))
    model, batch = moved(model, [torch.randn(2, 3, 4, 4), torch.tensor([1, 2])], device)
    model[0].to(memory_format=torch.channels_last)
    model[2].weight.data = model[2].weight.data.t().contiguous().t()
    assert_same_training(model, [batch] * 3, loss_fn=F.cross_entropy)
    assert model[2].weight.stride() == (1, 5)


def test_gradients_pass_through_frozen_layers_and_none_exists_before_the_first_trainable_one():
    model, batches = classifier()
    for index in (0, 4):
        model[index].requires_grad_(False)
    plan = assert_same_training(model, batches, loss_fn=F.cross_entropy).plan
    assert {"1:weight:grad", "1:output0:grad"} <= plan.tensors.keys()
    assert not {"0:weight:grad", "0:output0:grad", "4:weight:grad"} & plan.tensors.keys()


@pytest.mark.parametrize("fine", [False, True])
def test_a_bad_batch_changes_nothing_and_the_next_trains_rightly(fine, request):
    if fine:
        request.getfixturevalue("fine_tiles")
    model, batches = classifier()
    plain = copy.deepcopy(model.eval())
    step = nntorch.TrainStep(model, IN_PLAN["dampened"](model.parameters()), F.cross_entropy, budget="min")
    with pytest.raises(IndexError, match="out of bounds"):
        step(batches[0][0][:8], torch.full((8,), 5))
    assert not step.optimizer.state
    for batch in batches:
        step(*batch)
    train_plainly(plain, IN_PLAN["dampened"](plain.parameters()), batches, F.cross_entropy)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_ctrl_c_waits_for_the_end_of_the_step():
    model, (batch, *_) = classifier()
    plain = copy.deepcopy(model.eval())
    step = nntorch.TrainStep(model, sgd(model.parameters()), F.cross_entropy)

    def interrupt(op):
        if op is next(each for each in step.plan.steps if each.phase == "apply_gradient"):
            os.kill(os.getpid(), signal.SIGINT)
        return torch.no_grad()

    step.observer = interrupt
    with pytest.raises(KeyboardInterrupt):
        step(*batch)
    train_plainly(plain, sgd(plain.parameters()), [batch], F.cross_entropy)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_results_own_their_memory_and_batch_shapes_share_a_pool(device):
    class Both(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y.square().mean(), y

    model = Both(4, 3).to(device)
    step = nntorch.TrainStep(model, sgd(model.parameters()), poison=True)
    data = torch.randn(20, 4, device=device)
    kept, expected = [], []
    for x in (data[:8], data[8:16], data[16:], data[::2], data[:1].expand(8, 4), data):
        expected.append(model(x)[1].detach())
        kept.append(step(x)[1])
    torch.testing.assert_close(kept, expected)
    assert all(y.untyped_storage().nbytes() == y.nbytes and not y.is_inference() for y in kept)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate parameters")
def test_a_weight_that_a_group_lists_twice_gets_one_gradient_and_torchs_two_updates():
    def twice(weights):
        first, *rest = weights
        return adamw([first, *rest, first])

    assert_same_training(*classifier(), twice, loss_fn=F.cross_entropy, max_grad_norm=0.1)


def test_each_step_of_a_network_points_at_the_line_that_declared_its_node():
    dense = nntorch.LayerNode("fully_connected", name="dense", unit=3, input_shape=(4,))
    net = nntorch.Network([dense])
    plan = nntorch.TrainStep(net, sgd(net.parameters()), F.mse_loss).plan_for(torch.ones(2, 4), torch.ones(2, 3))
    sources = {step.source for step in plan.steps if step.node == "dense" and step.phase != "apply_gradient"}
    assert sources == {dense.source_line}
    assert dense.source_line.startswith(__file__)
