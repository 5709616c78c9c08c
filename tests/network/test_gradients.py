"""Clipping, decay, regularizers and 16-bit training, plainly and from a plan, against gradients worked out by hand."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from nntorch import GraphError, Layer, LayerNode, Network, TrainStep, Weight, register_layer, reset_optimizer
from nntorch.layers import LAYERS
from nntorch.network import scaling

both_ways = pytest.mark.parametrize("planned", [False, True], ids=["plain", "planned"])


def stack(*settings, width=4, loss="mse", **options):
    torch.manual_seed(0)
    nodes = [LayerNode("fully_connected", name=f"fc{k}", unit=width, **own) for k, own in enumerate(settings)]
    return Network([LayerNode("input", name="x", input_shape=(width,)), *nodes], loss=loss, **options)


def batch(width=4):
    return tuple(torch.randn(2, 6, width, generator=torch.Generator().manual_seed(1)))


def train(net, planned, *data, optimizer=None, **options):
    optimizer = optimizer or torch.optim.SGD(net.parameters(), 1.0)
    if planned:
        return TrainStep(net, optimizer, poison=True, **options)(*data)

    def attempt():
        loss = options["loss_fn"](net(data[0]), data[1]) if options else net(*data)
        loss.backward()
        return loss

    loss = net.repeat_on_overflow(attempt)
    optimizer.step()
    return loss.detach()


def raw(net, x, y):
    """The loss of the dense layers alone, and copies of their weights with its gradients."""
    weights = {name: w.detach().clone().requires_grad_() for name, w in net.named_parameters()}
    for node in net:
        if node.declared:
            owner = node.owner("weight")[0].name
            x = F.linear(x, weights[f"{owner}.weight"], weights[f"{owner}.bias"])
    loss = F.mse_loss(x, y)
    loss.backward()
    return loss.detach(), weights


@both_ways
def test_clipping_is_joint_over_the_nodes_that_set_it(planned):
    net = stack(
        {"clip_grad_by_norm": 0.1, "weight_decay": 0.5}, {}, {"clip_grad_by_norm": 0.2}, {"clip_grad_by_norm": 99}
    )
    _, weights = raw(net, *batch())
    norm = torch.stack([w.grad.norm() for name, w in weights.items() if not name.startswith("fc1")]).norm() + 1e-6
    factors = {"fc0": 0.1 / norm, "fc1": 1, "fc2": 0.2 / norm, "fc3": 1}
    train(net, planned, *batch())
    for name, w in weights.items():
        assert_close(net.get_parameter(name), w - factors[name[:3]] * w.grad - 0.5 * w * (name == "fc0.weight"))


@both_ways
@pytest.mark.parametrize("inside", [True, False], ids=["loss node", "loss_fn"])
def test_a_shared_weight_is_regularized_once(planned, inside):
    l2 = {"weight_regularizer": "l2norm", "weight_regularizer_constant": 0.3}
    net = stack({"shared_from": "fc1", **l2}, l2, loss="mse" if inside else None)
    fit, weights = raw(net, *batch())
    w = weights["fc1.weight"]
    penalty = 0.15 * w.detach().square().sum()
    loss = train(net, planned, *batch(), **({} if inside else {"loss_fn": F.mse_loss}))
    assert_close(loss, fit + penalty * inside)
    assert_close(net["fc1"].weight, w - w.grad - 0.3 * w)
    assert_close((net["fc1"].loss, net["fc0"].loss), (penalty, torch.tensor(0.0)))


def test_accumulating_does_not_multiply_the_decay_or_the_clipping_limit():
    once, twice = (stack({"weight_decay": 0.5, "clip_grad_by_norm": 0.1}) for _ in range(2))
    once(*batch()).backward()
    for _ in range(2):
        (twice(*batch()) / 2).backward()
    assert_close(twice["fc0"].weight.grad, once["fc0"].weight.grad)


def test_a_wrapped_module_is_clipped_too():
    module = nn.Linear(4, 4)
    net = Network([LayerNode(module, input_shape=(4,), clip_grad_by_norm=0.01)], loss="mse")
    net(*batch()).backward()
    assert torch.cat([module.weight.grad.flatten(), module.bias.grad]).norm() == pytest.approx(0.01, rel=1e-4)


def half_net(**options):
    torch.manual_seed(0)
    nodes = [
        LayerNode("fully_connected", name="fc0", unit=4, input_shape=(4,)),
        LayerNode("batch_normalization", name="bn"),
        LayerNode("dropout", dropout_rate=0.3),
        LayerNode("fully_connected", name="fc1", unit=4),
    ]
    return Network(nodes, loss="mse", model_tensor_type="FP16-FP16", **options)


@both_ways
def test_an_overflow_lowers_the_scale_and_repeats_the_step_from_the_same_state(planned):
    net = half_net(loss_scale=2.0**24)
    optimizer = torch.optim.Adam(net.parameters())
    train(net, planned, *batch(), optimizer=optimizer)
    after = torch.get_rng_state()
    scale = net.loss_scaler.scale.item()
    assert 1 < scale < 2**24
    direct = half_net(loss_scale=scale)
    train(direct, planned, *batch(), optimizer=torch.optim.Adam(direct.parameters()))
    assert_close(net.state_dict(), direct.state_dict(), atol=0, rtol=0)
    assert torch.equal(after, torch.get_rng_state())
    assert all(state["step"] == 1 for state in optimizer.state.values())
    assert all(weight.dtype == torch.float32 for weight in net.parameters())


@both_ways
def test_scaling_keeps_gradients_that_would_underflow(planned):
    x, y = batch()
    moved = {}
    for scale in (1, 2.0**24):
        net = stack({"weight_initializer": "zeros"}, model_tensor_type="FP16-FP16", loss_scale=scale)
        train(net, planned, x, y * 1e-8)
        moved[scale] = net["fc0"].weight.detach()
    assert not moved[1].any()
    assert_close(moved[2.0**24] * 1e8, y.T @ x / 12, atol=2e-3, rtol=2e-3)


@both_ways
def test_a_batch_that_no_scale_can_save_changes_nothing(planned):
    net, (x, y) = half_net(loss_scale=8), batch()
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(FloatingPointError, match="any loss scale"):
        train(net, planned, x * 1e6, y)
    assert_close(net.state_dict(), before)


def test_good_steps_double_the_scale(monkeypatch):
    monkeypatch.setattr(scaling, "GROWTH_INTERVAL", 2)
    net = half_net(loss_scale=4)
    for expected in (4, 8, 8):
        net.repeat_on_overflow(lambda: net(*batch()).backward())
        assert net.loss_scaler.scale == expected


def test_packed_and_weight_dtype_choose_how_frozen_weights_are_stored():
    frozen = {"trainable": False}
    settings = frozen, frozen | {"packed": False}, frozen | {"weight_dtype": "QINT8"}, {}
    net = stack(*settings, model_tensor_type="FP16-FP32")
    types = [net[f"fc{k}"].weight.dtype for k in range(4)]
    assert types == [torch.float16, torch.float32, torch.int8, torch.float32]
    with pytest.raises(GraphError, match=r"'fc0'.*trainable=False"):
        stack({"weight_dtype": "QINT8"})
    with pytest.raises(GraphError, match="4-bit"):
        stack({"weight_dtype": "Q4_0"})


@both_ways
def test_integer_weights_compute_what_their_rounded_values_would(planned, monkeypatch):
    monkeypatch.setattr("nntorch.layers.quantized.TILE_ELEMENTS", 40)

    def build(**stored):
        torch.manual_seed(0)
        nodes = [
            LayerNode("embedding", name="table", in_dim=9, out_dim=4, input_shape=(2, 3), trainable=False, **stored),
            LayerNode("fully_connected", name="first", unit=4),
            LayerNode("conv2d", name="conv", filters=2, kernel_size=2, trainable=False, flatten=True, **stored),
            LayerNode("fully_connected", name="adapted", unit=7, lora_rank=2, **stored),
        ]
        return Network(nodes, loss="mse")

    small, full = build(weight_dtype="QINT8"), build()
    assert_close(small["conv"].get_weights(), full["conv"].get_weights(), atol=0.005, rtol=0)
    for node in full:
        node.set_weights(small[node.name].get_weights())
    data = torch.randint(9, (5, 2, 3)), torch.randn(5, 7)
    assert_close(train(small, planned, *data), train(full, False, *data))
    assert_close([node.get_weights() for node in small], [node.get_weights() for node in full])


@pytest.mark.parametrize("kind", ["fully_connected", "conv2d"])
def test_integer_weights_lower_the_planned_peak(kind):
    shape, size = (
        ((2048,), {"unit": 2048}) if kind == "fully_connected" else ((2048, 1, 1), {"filters": 2048, "kernel_size": 1})
    )

    def peak(**stored):
        with torch.device("meta"):
            frozen = [LayerNode(kind, trainable=False, **size, **stored) for _ in range(8)]
            net = Network([LayerNode("batch_normalization", input_shape=shape), *frozen], loss="mse")
        return TrainStep(net, torch.optim.SGD(net.parameters())).plan_for(*net.example_batch(4)).peak_bytes

    # 128 MiB of weights become 32, and at most one of them is wide at a time.
    assert peak() - peak(weight_dtype="QINT8") > 72 << 20


@pytest.fixture
def registry():
    before = dict(LAYERS)
    yield
    LAYERS.clear()
    LAYERS.update(before)


@both_ways
@pytest.mark.parametrize("own", [(), ("calc_derivative",), ("calc_gradient",), ("calc_derivative", "calc_gradient")])
def test_a_users_layer_may_write_either_half_of_its_backward(planned, own, registry):
    @register_layer("gain")
    class Gain(Layer):
        initial: float = 1.0

        def weights(self, x):
            return {"gain": Weight(x.shape[-1:], self.initial)}

        def forward(self, x, *, gain):
            return x * gain

    # Deliberately not the true derivatives, to tell them from autograd's.
    written = {
        "calc_derivative": lambda self, grad, x, *, gain: 10 * grad * gain,
        "calc_gradient": lambda self, grad, x, *, gain: {"gain": 100 * (grad * x).sum(0)},
    }
    for name in own:
        setattr(Gain, name, written[name])
    net = Network([LayerNode("gain", name="a", input_shape=(4,)), LayerNode("gain", name="b", initial=2)], loss="mse")
    x, y = batch()
    train(net, planned, x, y)
    true = (2 * (2 * x - y) / y.numel() * x).sum(0) * (100 if "calc_gradient" in own else 1)
    assert_close(net["b"].gain, 2 - true)
    assert_close(net["a"].gain, 1 - 2 * true * (10 if "calc_derivative" in own else 1))


def test_a_name_that_is_taken_cannot_be_registered():
    with pytest.raises(ValueError, match="already"):
        register_layer("conv2d")(type("Mine", (Layer,), {}))


def test_resetting_a_nodes_optimizer_state_under_a_plan():
    net = stack({}, {})
    optimizer = torch.optim.Adam(net.parameters())
    step = TrainStep(net, optimizer)
    step(*batch())
    reset_optimizer(optimizer, net["fc0"])
    step(*batch())
    assert [optimizer.state[net[name].weight]["step"] for name in ("fc0", "fc1")] == [1, 2]
    reset_optimizer(optimizer)
    assert not optimizer.state


def test_the_plan_names_nodes_and_holds_nothing_for_a_dangled_output_or_a_sharer():
    net = Network(
        [
            LayerNode("input", name="x", input_shape=(8,)),
            LayerNode("fully_connected", name="fc2", unit=8, shared_from="fc3"),
            LayerNode("fully_connected", name="fc3", unit=8),
            LayerNode("split", name="parts", axis=1, split_number=2),
            LayerNode("fully_connected", name="out", unit=3, input_layers=["parts(0)"]),
        ],
        loss="mse",
    )
    plan = TrainStep(net, torch.optim.AdamW(net.parameters())).plan_for(*net.example_batch(5))
    assert {"fc3:weight", "fc3:weight:grad", "fc2:output0", "parts:output0:grad"} <= set(plan.tensors)
    assert not {"fc2:weight", "parts:output1:grad"} & set(plan.tensors)
    assert [op.node for op in plan.steps if op.phase == "apply_gradient"].count("fc3") == 2
