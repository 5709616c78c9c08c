"""Phases, unrolling, scopes, sharing between networks, and changing a built network."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from nntorch import GraphError, LayerNode, Network, TrainStep, recurrent, scoped


def dense(name, unit=4, **properties):
    return LayerNode("fully_connected", name=name, unit=unit, **properties)


def source(name="x", shape=(4,), **properties):
    return LayerNode("input", name=name, input_shape=shape, **properties)


def reads(net):
    return [(node.name, list(node.get_properties()["input_layers"])) for node in net]


def test_phases_choose_nodes_and_share_one_set_of_weights():
    net = Network(
        [
            source(include="train"),
            source(include=["val", "test"], standardization=True),
            dense("fc"),
            LayerNode("dropout", name="drop", dropout_rate=0.5, include="train"),
            LayerNode("batch_normalization", name="bn"),
            LayerNode("mse", name="loss", include=["train", "validation"]),
        ]
    )
    val, test = net.for_phase("val"), net.for_phase("test")
    assert [node.name for node in test] == ["x", "fc", "bn"] and "loss" in val and not val.training
    assert val["x"].layer.standardization and not net["x"].layer.standardization
    net.double()
    TrainStep(net, torch.optim.SGD(net.parameters(), 0.1))(*torch.randn(2, 5, 4, dtype=torch.float64))
    assert net["bn"].moving_mean.any()
    for other in (val, test):
        assert all(other["bn"].stored(name) is net["bn"].stored(name) for name in net["bn"].weight_names())
        assert other["fc"].weight is net["fc"].weight


def test_exclude():
    nodes = [source(), dense("a", exclude="test"), dense("b")]
    assert reads(Network(nodes, phase="test")) == [("x", []), ("b", ["x"])]
    assert "a" in Network(nodes)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([dense("a", include="train"), dense("b", exclude="test")], "'a'.*include.*'b'.*exclude"),
        ([dense("a", include="test"), dense("b", input_layers="a")], "'b'.*'a'.*not in the phase 'train'"),
        ([dense("a", unroll_len=3)], "'a'.*3 copies.*'x'.*has 1"),
        ([dense("a", unroll_len=150_000, unroll_conn_type="one_to_all"), dense("b", unroll_len=150_000)], "limits"),
        ([dense("a", unroll_len=2, unroll_conn_type="one_to_all", shift=1)], "only one_to_one"),
        ([dense("a", shift=(0, 1))], "more entries in shift"),
        ([dense("a", shared_weights={"weight": "x:weight"})], "'a'.*'x' has no 'weight'"),
        ([dense("a"), dense("b", 3, shared_weights={"bias": "a:bias"})], r"'b'.*\(3,\).*\(4,\)"),
    ],
)
def test_mistakes(nodes, message):
    with pytest.raises(GraphError, match=message):
        Network([source(), *nodes])


def test_a_million_steps_and_a_negative_shift_are_refused():
    with pytest.raises(GraphError, match=r"unroll_len.*200,000"):
        Network([source()], unroll_len=10**6)
    with pytest.raises(GraphError, match="shift"):
        dense("a", shift=-1)


def test_singas_thirteen_nodes():
    net = Network(
        [
            source("data", shape=(), unroll_len=1),
            LayerNode("embedding", name="embedding", in_dim=5, out_dim=3, unroll_conn_type="kUnrollOneToAll"),
            LayerNode("grucell", name="gru", unit=4),
            dense("out", 5),
            LayerNode(
                "cross_softmax", name="loss", input_layers="out,data", unroll_conn_type=["one_to_one", "one_to_all"]
            ),
        ],
        unroll_len=3,
    )
    assert reads(net) == [
        ("0#data", []),
        *((f"{t}#embedding", ["0#data"]) for t in range(3)),
        ("0#gru", ["0#embedding"]),
        *((f"{t}#gru", [f"{t}#embedding", f"{t - 1}#gru"]) for t in (1, 2)),
        *((f"{t}#out", [f"{t}#gru"]) for t in range(3)),
        *((f"{t}#loss", [f"{t}#out", "0#data"]) for t in range(3)),
    ]
    assert all(name.startswith("0#") for name in net.state_dict())
    data, gru = torch.randint(5, (6,)), nn.GRU(3, 4)
    net["2#gru"].set_weights(list(gru.parameters()))
    hidden = gru(net["0#embedding"].weight[data].expand(3, 6, 3))[0]
    expected = sum(F.cross_entropy(net["0#out"](h), data) for h in hidden)
    expected.backward()
    before = net["0#gru"].weight_hh.detach().clone()
    assert_close(TrainStep(net, torch.optim.SGD(net.parameters(), 1.0), poison=True)(data), expected)
    assert_close(before - net["0#gru"].weight_hh, gru.weight_hh_l0.grad)


def test_a_shift_feeds_an_output_back():
    back = {"input_layers": ["x", "fc"], "unroll_conn_type": ["one_to_all"], "shift": [0, 1]}
    net = Network([source(unroll_len=1), LayerNode("addition", name="sum", **back), dense("fc")], unroll_len=3)
    assert dict(reads(net))["0#sum"] == ["0#x"] and dict(reads(net))["2#sum"] == ["0#x", "1#fc"]
    x, fc = torch.randn(2, 4), net["0#fc"]
    assert_close(net(x), fc(x + fc(x + fc(x))))


def test_first_to_last_hands_an_encoders_state_to_a_decoder():
    handed = {"input_layers": ["step", "enc", "enc(1)"], "unroll_conn_type": ["one_to_one"] + 2 * ["first_to_last"]}
    net = Network(
        [
            source(shape=(3, 4)),
            LayerNode("select_step", name="step", unroll_len=3, unroll_conn_type="one_to_all"),
            LayerNode("lstmcell", name="enc", unit=5, unroll_len=3),
            LayerNode("lstmcell", name="dec", unit=5, unroll_len=2, **handed),
        ]
    )
    x, encoder, decoder = torch.randn(2, 3, 4), nn.LSTM(4, 5, batch_first=True), nn.LSTM(4, 5, batch_first=True)
    net["0#enc"].set_weights(list(encoder.parameters()))
    net["0#dec"].set_weights(list(decoder.parameters()))
    h, c = decoder(x[:, :2], encoder(x)[1])[1]
    assert_close(net(x), (h[0], c[0]))


def test_a_cells_state_is_carried_before_its_activation():
    cell = LayerNode("rnncell", name="c", unit=2, activation="relu")
    net = Network([source(), cell], unroll_len=2)
    assert dict(reads(net))["1#c"] == ["1#x", "0#c"]
    assert net.wiring.outputs == ("0#c/activation_realized", "1#c/activation_realized")


def test_nntrainers_recurrent_unrolling():
    steps = recurrent(
        [LayerNode("rnncell", name="cell", unit=3), dense("head", 2)],
        "loop",
        unroll_for=3,
        input_layers=["x", "h0"],
        start_layers=["cell(0)", "cell(1)"],
        end_layers=["head", "cell"],
        recurrent_input=["cell(1)"],
        recurrent_output=["cell"],
        as_sequence=["head"],
        input_is_sequence=["x"],
    )
    net = Network([*(source(f"x/{t}", (1, 4)) for t in range(3)), source("h0", (1, 3)), *steps])
    assert dict(reads(net))["loop/cell/2"] == ["x/2", "loop/cell/1"]
    x, h0, reference = torch.randn(5, 3, 4), torch.randn(5, 1, 3), nn.RNN(4, 3, batch_first=True)
    net["loop/cell/0"].set_weights(list(reference.parameters()))
    every = reference(x, h0.transpose(0, 1))[0]
    found = net(*x.split(1, 1), h0)
    assert_close(found, (net["loop/head/0"](every), every[:, -1:]))
    found[1].sum().backward()
    every[:, -1].sum().backward()
    assert_close(net["loop/cell/0"].weight_hh.grad, reference.weight_hh_l0.grad)


def test_a_block_is_reused_under_two_scopes():
    block = [
        dense("a", input_layers="in"),
        dense("b", shared_from="a"),
        LayerNode("add", name="out", input_layers="in,b"),
    ]
    net = Network([source(), *scoped(block, "one", {"in": "x"}), *scoped(block, "two", {"in": "one/out"})])
    assert dict(reads(net))["two/out"] == ["one/out", "two/b"]
    assert net["two/b"].weight is net["two/a"].weight is not net["one/a"].weight


def test_a_head_tied_to_an_embedding():
    table = LayerNode("embedding", name="table", in_dim=7, out_dim=4, input_shape=(3,))
    net = Network([table, dense("head", 7, shared_weights={"weight": "table:weight"})])
    assert list(net.state_dict()) == ["table.weight", "head.bias"]
    x, w = torch.randint(7, (2, 3)), net["table"].weight
    (expected,) = torch.autograd.grad((w[x] @ w.T).square().sum(), w)
    net(x).square().sum().backward()
    assert_close(w.grad, expected)


def test_sharing_from_another_network_by_name():
    one = Network([source(), dense("a"), dense("b"), LayerNode(nn.Linear(4, 4), name="m")])
    two = Network([source(), dense("a", trainable=False), dense("c"), LayerNode(nn.Linear(4, 4), name="m")])
    assert two.share_weights_from(one) == ["a", "m"]
    two(torch.randn(2, 4)).sum().backward()
    assert two["a"].weight is one["a"].weight and one["a"].weight.grad is None
    assert one["m"].module.weight.grad is not None
    with pytest.raises(GraphError, match=r"'b'.*\(2, 4\).*\(4, 4\)"):
        Network([source(), dense("b", 2)]).share_weights_from(one)


def test_distribute_keeps_each_rows_batch_statistics_apart():
    x = torch.randn(6, 3, 4)
    net = Network([LayerNode("time_dist", dist_layer="batch_normalization", input_shape=(3, 4))])
    assert_close(
        net(x), torch.stack([F.batch_norm(row, None, None, training=True, eps=1e-3) for row in x.unbind(1)], 1)
    )


def test_distribute_runs_a_convolution_on_each_frame():
    net = Network([LayerNode("conv2d", name="c", filters=2, kernel_size=2, distribute=True, input_shape=(3, 1, 4, 4))])
    x = torch.randn(2, 3, 1, 4, 4)
    assert_close(net(x)[:, 1], F.conv2d(x[:, 1], net["c"].weight, net["c"].bias))


def test_changed_properties_keep_the_weights_and_reach_a_running_step():
    net = Network([source(), dense("a"), dense("b")], loss="mse")
    step, (x, y) = TrainStep(net, torch.optim.SGD(net.parameters(), 0.1)), torch.randn(2, 5, 4)
    step(x, y)
    weight, before = net["a"].weight, net["a"].get_weights()
    net.set_properties("a", activation="relu", trainable=False)
    expected = F.mse_loss(net["b"](F.linear(x, before["weight"], before["bias"]).relu()), y)
    assert_close(step(x, y), expected)
    assert net["a"].weight is weight and torch.equal(weight, before["weight"])
    net.set_properties("a", weight_dtype="QINT8")
    assert net["a"].weight.dtype == torch.int8
    assert_close(net["a"].get_weights(), before, atol=0.01, rtol=0)
    with pytest.raises(GraphError, match="set_properties"):
        net["a"].set_properties(unit=3)


def test_a_new_input_shape_keeps_the_weights_or_changes_nothing():
    conv = LayerNode("conv2d", name="c", filters=2, kernel_size=3)
    net = Network(
        [source(shape=(1, 5, 5)), conv, LayerNode("pooling2d", pooling="global_max", flatten=True), dense("out")]
    )
    weights = list(net.parameters())
    net.set_input_shapes({"x": (1, 9, 7)})
    net.set_batch_size(16)
    with pytest.raises(GraphError, match=r"'c'.*\(2, 3, 3, 3\).*Nothing was changed"):
        net.set_input_shapes({"x": (3, 9, 7)})
    assert all(new is old for new, old in zip(net.parameters(), weights, strict=True))
    assert net["c"].output_shapes == ((2, 7, 5),) and net(*net.example_batch()).shape == (16, 4)


def test_properties_clones_and_weights_of_a_node():
    node = dense("a", activation="relu").set_properties(unit=2)
    assert node.get_properties(defaults=False) == {"name": "a", "unit": 2, "activation": "relu"}
    net = Network([source(shape=(2,)), node, node.clone(name="b")])
    assert net["b"].get_properties()["weight_initializer"] == "xavier_uniform"
    net["a"].set_weights({"bias": [1.0, 2.0]})
    with pytest.raises(GraphError, match=r"'a'.*\(3,\).*bias.*\(2,\)"):
        net["a"].set_weights([torch.zeros(2, 2), torch.zeros(3)])
    assert net["a"].weight.any() and net["a"].bias.tolist() == [1, 2] and not net["b"].bias.any()


def test_summary():
    net = Network([source(), dense("a", trainable=False), dense("b", shared_from="c"), dense("c")], batch_size=8)
    rows = [[cell.strip() for cell in line.split("|")] for line in net.summary().splitlines()]
    assert ["a", "fully_connected", "x", "(8, 4)", "20", "1 10 10 10"] in rows
    assert ["c", "fully_connected", "b", "(8, 4)", "20", "3 4 5 6"] in rows
    assert "40 parameters (160 bytes), 20 trained." in net.summary()
    assert "(8, 4)" not in net.summary("connections")
    assert "weight (4, 4) float32 = c:weight" in net.summary("weights")
    assert "weight_initializer=xavier_uniform" in net.summary("all")
