"""Each layer against torch's own module, or against its formula."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from nntorch import LayerNode, Network


def alone(kind, *inputs, **properties):
    return Network([LayerNode(kind, name="n", input_shape=[tuple(x.shape[1:]) for x in inputs], **properties)])


def run(kind, *inputs, **properties):
    return alone(kind, *inputs, **properties)(*inputs)


def randomized(net):
    for weight in net.parameters():
        nn.init.normal_(weight, std=0.5)
    return net


X = torch.randn(2, 4, 3, 5, generator=torch.Generator().manual_seed(0))
Y = X.flip(0).abs() + 0.1
CENTRED = X - X.mean((1, 2, 3), keepdim=True)


def norms(x):
    return x.flatten(1).norm(dim=1).view(2, 1, 1, 1)


FORMULAS = [
    ("activation", [X], {"activation": "sigmoid_gelu"}, X / (1 + (-1.702 * X).exp())),
    ("activation", [X], {"activation": "tanh_gelu"}, X / 2 * (1 + (0.7978846 * (X + 0.044715 * X**3)).tanh())),
    ("input", [X], {"normalization": True}, (X - X.min()) / (X.max() - X.min())),
    ("input", [X], {"standardization": True}, CENTRED / (norms(CENTRED) / 60)),
    ("input", [X * 0], {"normalization": True, "standardization": True}, X * 0),
    ("preprocess_l2norm", [X], {}, X / (norms(X) + 0.001)),
    ("subtract", [X, Y], {}, X - Y),
    ("multiply", [X, Y[:, :1]], {}, X * Y[:, :1]),
    ("divide", [X, Y], {}, X / Y),
    ("add", [X, Y], {"inplace": True}, X + Y),
    ("pow", [Y], {"exponent": 1.5}, Y * Y.sqrt()),
    ("sqrt", [Y], {}, Y**0.5),
    ("sin", [X], {}, X.sin()),
    ("cos", [X], {}, X.cos()),
    ("tan", [X], {}, X.tan()),
    ("negative", [X], {}, -X),
    ("matmul", [X, Y.mT], {}, torch.einsum("bcik,bcjk->bcij", X, Y)),
    ("reduce_mean", [X], {"axis": 2}, X.sum(2, keepdim=True) / 3),
    ("reduce_sum", [X], {"axis": -1}, X.sum(3, keepdim=True)),
    ("slice", [X], {"axis": 3, "start_index": 2, "end_index": 4}, X[..., 1:3]),
    ("permute", [X], {"direction": (2, 3, 1)}, X.permute(0, 2, 3, 1)),
    ("reshape", [X], {"target_shape": (6, -1)}, X.view(2, 6, 10)),
    ("flatten", [X], {"start_dimension": 2}, X.view(2, 4, 15)),
    ("gather", [X, torch.full((2, 4, 3, 1), 2.0)], {"axis": 3}, X[..., 2:3]),
    ("cast", [X], {"tensor_dtype": "FP16"}, X.half()),
    ("channel_shuffle", [X], {"split_number": 2}, X[:, [0, 2, 1, 3]]),
    ("upsample2d", [X], {"kernel_size": (2, 1)}, X.repeat_interleave(2, 2)),
    ("upsample2d", [X], {"kernel_size": 2, "upsample": "bilinear"}, nn.Upsample(None, 2, "bilinear")(X)),
    ("pooling2d", [X], {"pooling": "global_max"}, F.adaptive_max_pool2d(X, 1)),
    ("pooling2d", [X], {"pooling": "global_average"}, F.adaptive_avg_pool2d(X, 1)),
    ("pooling2d", [X], {"pooling": "max", "pool_size": 2}, F.max_pool2d(X, 2, 1)),
    (
        "pooling2d",
        [-Y],
        {"pooling": "max", "pool_size": 2, "stride": 2, "padding": "same"},
        F.max_pool2d(-Y, 2, ceil_mode=True),
    ),
    ("attention", [X, Y], {}, (X @ Y.mT).softmax(-1) @ Y),
    (
        "attention",
        [X, Y, -X],
        {"scaled_dot_product": True, "causal_mask": True},
        (-X @ X.mT / math.sqrt(5) + torch.full((3, 3), -math.inf).triu(1)).softmax(-1) @ Y,
    ),
]


@pytest.mark.parametrize(("kind", "inputs", "properties", "expected"), FORMULAS, ids=[row[0] for row in FORMULAS])
def test_formula(kind, inputs, properties, expected):
    assert_close(run(kind, *inputs, **properties), expected)


def test_ini_defaults_depend_on_the_channels():
    def shape(kind, input_shape, **properties):
        return Network([LayerNode(kind, name="n", input_shape=input_shape, **properties)], four_axes=True)["n"]

    assert shape("concat", "2:3:4, 2:3:4").output_shapes == ((2, 3, 8),)
    assert shape("concat", "1:3:4, 1:3:4").output_shapes == ((2, 3, 4),)
    assert shape("batch_normalization", "1:3:4").gamma.shape == (4,)
    assert shape("flatten", "2:3:4", end_dimension=2).output_shapes == ((1, 6, 4),)


@pytest.mark.parametrize(("padding", "cut"), [("valid", (0, 0, 0, 0)), ((1, 0), (1, 1, 0, 0)), ((0, 1, 2, 0),) * 2])
def test_transposed_convolution(padding, cut):
    net = randomized(alone("conv2dtranspose", X, filters=2, kernel_size=3, stride=2, padding=padding))
    full = F.conv_transpose2d(X, net["n"].weight, net["n"].bias, 2)
    assert_close(net(X), full[:, :, cut[0] : 7 - cut[1], cut[2] : 11 - cut[3]])


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_batch_normalization_moves_by_the_biased_variance(axis):
    net = randomized(alone("batch_normalization", X, axis=axis, momentum=0.9))
    node, rows = net["n"], X.movedim(axis, -1).flatten(0, -2)
    mean, variance = rows.mean(0), rows.var(0, correction=0)

    def normalized(mean, variance):
        return ((X.movedim(axis, -1) - mean) / (variance + 0.001).sqrt() * node.gamma + node.beta).movedim(-1, axis)

    assert_close(net(X), normalized(mean, variance))
    assert_close(net.eval()(X), normalized(0.1 * mean, 0.9 + 0.1 * variance))


def test_layer_normalization_over_axes_that_are_apart():
    net = randomized(alone("layer_normalization", X, axis=(3, 1)))
    variance, mean = torch.var_mean(X, (1, 3), correction=0, keepdim=True)
    assert_close(net(X), (X - mean) / (variance + 0.001).sqrt() * net["n"].gamma[:, None] + net["n"].beta[:, None])


@pytest.mark.parametrize(("kind", "cls"), [("rnn", nn.RNN), ("gru", nn.GRU), ("lstm", nn.LSTM)])
def test_recurrent_layers_and_their_cells(kind, cls):
    x, reference = X[0], cls(5, 6, batch_first=True)
    sequence, cell = alone(kind, x, unit=6, return_sequences=True), alone(f"{kind}cell", x[:, 0], unit=6)
    sequence["n"].set_weights(list(reference.parameters()))
    cell["n"].set_weights(list(reference.parameters()))
    expected = reference(x)[0]
    assert_close(sequence(x), expected)
    state = ()
    for row in x.unbind(1):
        state = cell["n"](row, *state)
        state = state if isinstance(state, tuple) else (state,)
    assert_close(state[0], expected[:, -1])


# A dropout too small to ever hit takes the layer off torch's kernel and onto its own loop.
@pytest.mark.parametrize("dropout_rate", [0, 1e-30])
def test_a_bidirectional_lstm_returns_each_directions_final_state(dropout_rate):
    x, reference = X[0], nn.LSTM(5, 6, batch_first=True, bidirectional=True)
    every, (last, _) = reference(x)
    for sequences, expected in ((True, every), (False, torch.cat(list(last), 1))):
        net = alone("lstm", x, unit=6, bidirectional=True, return_sequences=sequences, dropout_rate=dropout_rate)
        net["n"].set_weights(list(reference.parameters()))
        assert_close(net(x), expected)


def test_a_gru_that_resets_before_the_product():
    x, h = X[0, 0], Y[0, 0, :, :2]
    net = randomized(alone("grucell", x, h, unit=2, reset_after=False, integrate_bias=True))
    (xr, xz, xg), (wr, wz, wg) = (x @ net["n"].weight_ih.T + net["n"].bias_h).chunk(3, 1), net["n"].weight_hh.chunk(3)
    r, z = (xr + h @ wr.T).sigmoid(), (xz + h @ wz.T).sigmoid()
    assert_close(net(x, h), z * h + (1 - z) * (xg + (r * h) @ wg.T).tanh())


def test_zoneout_keeps_old_values_in_training_and_mixes_in_inference():
    torch.manual_seed(0)
    x, h, c = torch.randn(3, 200, 10)
    net, cell = alone("zoneout_lstmcell", x, h, c, unit=10, hidden_state_zoneout_rate=0.25), nn.LSTMCell(10, 10)
    net["n"].set_weights(list(cell.parameters()))
    (new_h, new_c), (found_h, found_c) = cell(x, (h, c)), net(x, h, c)
    assert_close((found_h, found_c), (torch.where(found_h == h, h, new_h), new_c))
    assert (found_h == h).float().mean() == pytest.approx(0.25, abs=0.04)
    assert_close(net.eval()(x, h, c)[0], 0.25 * h + 0.75 * new_h)


@pytest.mark.parametrize("shown", ["none", "before"])
def test_multi_head_attention_with_a_mask(shown):
    query, memory, mask = torch.randn(2, 3, 6), torch.randn(2, 5, 6), torch.randn(2, 2, 3, 5)
    reference = randomized(nn.MultiheadAttention(6, 2, batch_first=True))
    net = alone("multi_head_attention", query, memory, memory, mask, num_heads=2, return_attention_weight=shown)
    pairs = zip(reference.in_proj_weight.chunk(3), reference.in_proj_bias.chunk(3), strict=True)
    net["n"].set_weights([*(weight for pair in pairs for weight in pair), *reference.out_proj.parameters()])
    expected = reference(query, memory, memory, attn_mask=mask.flatten(0, 1))
    assert_close(net(query, memory, memory, mask), expected[0] if shown == "none" else expected)


def test_mol_attention_weighs_each_row_by_the_mass_around_it():
    inputs = torch.randn(1, 1, 3), torch.eye(4)[None], torch.full((1, 1, 2), 1.0), torch.tensor([[3.0]])
    context, centres = run("mol_attention", *inputs, unit=2, mol_k=2, weight_initializer="zeros")
    # With zero weights each centre moves by exp(0) and has a spread of exp(0).
    edges = (torch.tensor([0.5, 1.5, 2.5, 3.5]) - 2).sigmoid()
    assert_close((context[0, 0], centres), (F.pad(edges.diff(), (0, 1)), torch.full((1, 1, 2), 2.0)))


def test_lora_trains_only_its_two_factors():
    net = randomized(alone("fully_connected", X, unit=3, lora_rank=2, lora_alpha=8))
    node = net["n"]
    assert_close(net(X), F.linear(X, node.weight + 4 * node.lora_b @ node.lora_a, node.bias))
    assert [name for name, weight in node.named_parameters() if weight.requires_grad] == ["lora_a", "lora_b"]
    fresh = alone("fully_connected", X, unit=3, lora_rank=2)["n"]
    assert not fresh.lora_a.any() and fresh.lora_b.all()


def test_losses():
    x, label = X[0, 0].clone().requires_grad_(), Y[0, 0].softmax(1)
    assert_close(alone("cross_sigmoid", x)(x, label), F.binary_cross_entropy(x.sigmoid(), label))
    assert_close(alone("cross_softmax", x)(x, label), F.cross_entropy(x, label))
    for target in (label, torch.eye(3, 5)):
        assert_close(alone("kld", x)(x.softmax(1), target), F.kl_div(x.log_softmax(1), target, reduction="batchmean"))
    constant = alone("constant_derivative", x)(x, label)
    constant.backward()
    assert_close((constant, x.grad), (torch.tensor(1.0), torch.ones(3, 5)))


def test_centroids_are_the_means_of_their_classes():
    x, classes = torch.randn(6, 4), torch.tensor([0, 1, 0, 1, 1, 0])
    net = alone("centroid_knn", x, num_class=3)
    for rows in (slice(0, 1), slice(1, 6)):
        net(x[rows], F.one_hot(classes[rows], 3).float())
    scores = net.eval()(x)
    assert_close(scores[:, :2], -torch.cdist(x, torch.stack([x[classes == k].mean(0) for k in (0, 1)])))
    assert (scores.argmax(1) != 2).all()


def test_augmentation_changes_each_image_on_its_own_and_only_in_training():
    torch.manual_seed(0)
    ramps = torch.arange(20.0).expand(64, 1, 2, 20)
    flip = alone("preprocess_flip", ramps, flip_direction="horizontal")
    assert set(flip(ramps)[:, 0, 0, 0].tolist()) == {0, 19}
    translate = alone("preprocess_translate", ramps, random_translate=0.2)
    shifts = translate(ramps)[:, 0, 0, 10] - 10
    assert -4 <= shifts.min() < -3 and 3 < shifts.max() <= 4
    assert torch.equal(flip.eval()(ramps), ramps) and torch.equal(translate.eval()(ramps), ramps)


@pytest.mark.parametrize(
    ("initializer", "variance"),
    [
        ("lecun_normal", lambda i, o: 1 / i),
        ("xavier_normal", lambda i, o: 2 / (i + o)),
        ("he_normal", lambda i, o: 2 / i),
        ("lecun_uniform", lambda i, o: 1 / i / 3),
        ("xavier_uniform", lambda i, o: 2 / (i + o)),
        ("he_uniform", lambda i, o: 2 / i),
    ],
)
def test_initializers(initializer, variance):
    torch.manual_seed(0)
    for kind, shape, properties, fans in (
        ("fully_connected", (400,), {"unit": 50}, (400, 50)),
        ("embedding", (1,), {"in_dim": 400, "out_dim": 50}, (400, 50)),
        ("conv2d", (100, 3, 3), {"filters": 20, "kernel_size": 3}, (900, 180)),
        ("conv2dtranspose", (100, 3, 3), {"filters": 20, "kernel_size": 3}, (900, 180)),
    ):
        weight = alone(kind, torch.empty(1, *shape), weight_initializer=initializer, **properties)["n"].weight
        assert weight.var().item() == pytest.approx(variance(*fans), rel=0.05)
        assert (weight.abs().max() <= math.sqrt(3 * variance(*fans))) == initializer.endswith("uniform")
