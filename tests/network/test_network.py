import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nntorch import GraphError, LayerNode, Network


def dense(name, unit=4, **properties):
    return LayerNode("fully_connected", name=name, unit=unit, **properties)


def source(name="x", shape=(4,), **properties):
    return LayerNode("input", name=name, input_shape=shape, **properties)


def linear(node, x):
    return F.linear(x, node.weight, node.bias)


def test_default_connections_activation_and_flatten():
    conv = LayerNode("conv2d", name="c", filters=3, kernel_size=3, activation="relu", flatten=True)
    net = Network([source(shape=(2, 5, 5)), conv, dense("out")])
    x = torch.randn(6, 2, 5, 5)
    hidden = F.conv2d(x, net["c"].weight, net["c"].bias).relu().flatten(1)
    torch.testing.assert_close(net(x), linear(net["out"], hidden))
    assert [node.name for node in net] == ["x", "c", "c/activation_realized", "c/flatten_realized", "out"]
    assert list(net.state_dict()) == ["c.weight", "c.bias", "out.weight", "out.bias"]


def test_inputs_and_outputs_follow_the_order_of_declaration():
    nodes = [source("a", (2,)), source("b", (3,)), dense("p", input_layers="a"), dense("q", input_layers=["b"])]
    net = Network(nodes)
    a, b = torch.randn(5, 2), torch.randn(5, 3)
    torch.testing.assert_close(net(a, b), (linear(net["p"], a), linear(net["q"], b)))


def test_fan_out_sums_gradients_and_a_reference_may_point_forward():
    net = Network([LayerNode("addition", input_layers=["x", "fc", "x"]), source(), dense("fc")])
    x = torch.randn(3, 4, requires_grad=True)
    net(x).sum().backward()
    torch.testing.assert_close(x.grad, (2 + net["fc"].weight.sum(0)).expand(3, 4))


def test_a_dangled_output_is_logged_once(caplog):
    parts = LayerNode("split", name="parts", axis=1, split_number=2)
    with caplog.at_level(logging.INFO):
        net = Network([source(), parts, dense("out", input_layers=["parts(0)"])])
        x = torch.randn(3, 4)
        torch.testing.assert_close(net(x), linear(net["out"], x[:, :2]))
        net.set_batch_size(8)
    assert caplog.text.count("parts(1)") == 1


def test_shared_weights_through_a_chain_declared_backwards():
    net = Network([source(), dense("a", shared_from="b"), dense("b", shared_from="c"), dense("c")])
    assert [name for name, _ in net.named_parameters(remove_duplicate=False)] == ["c.weight", "c.bias"]
    reference = nn.Linear(4, 4)
    reference.load_state_dict(net["c"].state_dict())
    x = torch.randn(3, 4)
    net(x).square().sum().backward()
    reference(reference(reference(x))).square().sum().backward()
    torch.testing.assert_close(net["a"].weight.grad, reference.weight.grad)


def test_sharers_share_state_but_not_scratch():
    def masks(name, **properties):
        return LayerNode("dropout", name=name, dropout_rate=0.5, input_layers="x", **properties)

    first, second = Network([source(shape=(99,)), masks("a"), masks("b", shared_from="a")])(torch.ones(1, 99))
    assert not torch.equal(first, second)
    norms = [LayerNode("batch_normalization", name=name, shared_from="a") for name in "ab"]
    net = Network([source(), *norms])
    assert net["b"].moving_mean is net["a"].moving_mean


def test_a_frozen_sharer_adds_nothing_to_the_gradient():
    net = Network([source(), dense("a"), dense("b", shared_from="a", trainable=False)])
    x, w = torch.randn(3, 4), net["a"].weight
    (expected,) = torch.autograd.grad(F.linear(F.linear(x, w), w.detach()).sum(), w)
    net(x).sum().backward()
    torch.testing.assert_close(w.grad, expected)


def test_sharing_survives_deepcopy_and_conversion():
    net = copy.deepcopy(Network([source(), dense("a", shared_from="b"), dense("b")])).double()
    assert net["a"].weight is net["b"].weight
    x = torch.randn(3, 4, dtype=torch.float64)
    torch.testing.assert_close(net(x), linear(net["b"], linear(net["b"], x)))


def test_wrapped_modules_share_freeze_and_take_indices():
    first, second, table = nn.Linear(4, 4), nn.Linear(4, 4), nn.Embedding(9, 4)
    net = Network(
        [
            source(shape=(3,)),
            LayerNode(table, name="table", trainable=False),
            LayerNode(second, name="second", shared_from="first", activation="tanh"),
            LayerNode(first, name="first"),
        ]
    )
    assert [name for name, p in net.named_parameters() if p.requires_grad] == [
        "first.module.weight",
        "first.module.bias",
    ]
    x = torch.randint(9, (5, 3))
    torch.testing.assert_close(net(x), first(first(table(x)).tanh()))


def test_building_leaves_a_wrapped_module_and_the_random_state_alone():
    module = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
    state = torch.get_rng_state()
    Network([source(), LayerNode(module)])
    assert torch.equal(state, torch.get_rng_state())
    assert module[1].training and module[0].num_batches_tracked == 0


def test_labels_after_the_inputs_give_the_sum_of_the_losses():
    heads = [dense("a"), LayerNode("mse", name="fit"), dense("b", input_layers="x"), LayerNode("cross_softmax")]
    net = Network([source(), *heads])
    x, target, classes = torch.randn(5, 4), torch.randn(5, 4), torch.randint(4, (5,))
    a, b = linear(net["a"], x), linear(net["b"], x)
    expected = F.mse_loss(a, target) + F.cross_entropy(b, classes)
    torch.testing.assert_close(net(x, target, F.one_hot(classes, 4).float()), expected)
    torch.testing.assert_close(net(x, target, classes), expected)
    torch.testing.assert_close(net["fit"].loss, F.mse_loss(a, target))
    torch.testing.assert_close(net(x), (a, b.softmax(1)))


@pytest.mark.parametrize("loss", ["mse", "cross_softmax", "cross_sigmoid"])
@pytest.mark.parametrize("shape", [(5,), (1, 1), (5, 5)])
def test_a_label_that_would_broadcast_is_refused(loss, shape):
    net = Network([source(), dense("out", 1), LayerNode(loss, name="loss")])
    with pytest.raises(GraphError, match=r"'loss'.*needs its output's \(5, 1\)"):
        net(torch.randn(5, 4), torch.rand(shape))


def test_a_wrong_input_names_its_node():
    net = Network([source(), dense("out")])
    with pytest.raises(GraphError, match=r"'x'.*\(2, 5\).*\(2, 4\)"):
        net(torch.randn(2, 5))
    with pytest.raises(GraphError, match=r"2 tensor.*\['x'\]"):
        net(torch.randn(2, 4), torch.randn(2, 4))


MISTAKES = {
    "'a' -> 'b' -> 'a'": lambda: [dense("a", input_layers="b"), dense("b")],
    "'a'.*same name": lambda: [dense("a"), dense("a")],
    "'a'.*'xx'.*Did you mean 'x'": lambda: [dense("a", input_layers="xx")],
    "'a'.*'activaton'.*Did you mean 'activation'": lambda: [dense("a", activaton="relu")],
    "'a'.*'rellu'.*relu, leaky_relu": lambda: [dense("a", activation="rellu")],
    "'a'.*unit must be given": lambda: [LayerNode("fully_connected", name="a")],
    "'a'.*unit is 1000000000.*100,000,000": lambda: [dense("a", 10**9)],
    "'a'.*unit is 2.5": lambda: [dense("a", 2.5)],
    "'b'.*limit is 17,179,869,184": lambda: [dense("a", 10**6), dense("b", 10**6)],
    "weights take.*'b0'.*meta": lambda: [
        dense("a", 10**5),
        *(dense(f"b{k}", 10**5, input_layers="a") for k in range(999)),
    ],
    "Did you mean 'fully_connected'": lambda: [LayerNode("fuly_connected")],
    "Wrap an nn.Module": lambda: [LayerNode("backbone_tflite", model_path="a.tflite")],
    r"'a'.*x\(1\).*only 1 output": lambda: [dense("a", input_layers="x(1)")],
    "'a'.*2 input.*needs 1": lambda: [dense("a", input_layers=["x", "x"])],
    r"'s'.*\(batch, 4\) and \(batch, 3\)": lambda: [dense("a", 3), LayerNode("add", name="s", input_layers="x,a")],
    r"'c'.*\(batch, 4\).*channels, height": lambda: [LayerNode("conv2d", name="c", filters=1, kernel_size=3)],
    "'j'.*axis must be given": lambda: [LayerNode("concat", name="j", input_layers=["x", "x"])],
    "'m'.*cannot take": lambda: [LayerNode(nn.Linear(5, 2), name="m")],
    "'a'.*'gone'": lambda: [dense("a", shared_from="gone")],
    "'b'.*'a'.*one type": lambda: [dense("a"), LayerNode("batch_normalization", name="b", shared_from="a")],
    r"'b'.*'a'.*\(3, 4\).*\(4, 4\)": lambda: [dense("a"), dense("b", 3, shared_from="a")],
    "'a' -> 'b' -> 'a' share": lambda: [dense("a", shared_from="b"), dense("b", shared_from="a")],
    "'a'.*reads the loss 'l'": lambda: [LayerNode("mse", name="l"), dense("a")],
    "'l'.*its label": lambda: [dense("a", 1), LayerNode("mse", name="l", input_layers=["x", "a"])],
    "'p'.*4 outputs": lambda: [LayerNode("split", name="p", axis=1, activation="relu")],
    r"'a'.*input_shape \(5,\)": lambda: [dense("a", input_layers="x", input_shape=(5,))],
    "'y'.*needs input_shape": lambda: [LayerNode("input", name="y")],
    "'a'.*'cpu'.*'b'.*'gpu'": lambda: [dense("a", engine="cpu"), dense("b", engine="gpu")],
    "'a'.*'qnn'": lambda: [dense("a", engine="qnn")],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_names_the_node_and_what_was_needed(message):
    with pytest.raises(GraphError, match=message):
        Network([source(), *MISTAKES[message]()])


def test_a_node_knows_the_line_that_declared_it():
    net = Network([source(), dense("a")], loss="mse")
    net.set_properties("a", activation="relu")
    assert net["a/loss"].source_line == f"{__file__}:{dense.__code__.co_firstlineno + 1}"


def test_names_that_a_module_cannot_have():
    net = Network([source("train"), dense("half"), dense("layer1.0"), dense("layer1_0")])
    x = torch.randn(2, 4)
    expected = linear(net["layer1_0"], linear(net["layer1.0"], linear(net["half"], x)))
    torch.testing.assert_close(torch.func.functional_call(net.eval(), net.state_dict(), x), expected)


def test_a_network_builds_without_memory():
    with torch.device("meta"):
        net = Network([source(shape=(100_000,)), dense("big", 100_000, engine="gpu"), LayerNode(nn.ReLU())])
    assert net["big"].weight.is_meta
    assert net(*net.example_batch(3)).shape == (3, 100_000)


def test_a_chain_deeper_than_the_recursion_limit():
    chain = [dense(f"n{k}", shared_from=f"n{k + 1}") for k in range(2000)]
    net = Network([source(), *chain, dense("n2000", weight_initializer="zeros", bias_initializer="ones")])
    assert len(list(net.parameters())) == 2
    torch.testing.assert_close(net(torch.randn(1, 4)), torch.ones(1, 4))
