"""Each kernel and rewrite in a model of its own, whole and in tiles, against plain PyTorch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from reference import Function, assert_same_training, kernels, moved, sgd
from torch import nn

import nntorch

IMAGE, ROWS = (6, 8, 10, 10), (24, 40)
LABELS = torch.arange(24) * 7 % 90


def labels(x, ignored=False):
    return LABELS.where(LABELS % 3 > 0 if ignored else LABELS >= 0, -100).to(x.device)


def written_in_parts(x, w):
    y = x * w
    y[:, :5] = 0
    y[3:7].mul_(2)
    row = y[0]
    y.relu_()
    return y + row


def padded_with_a_literal(x, w):
    scale = torch.tensor([1.0, 2.0], dtype=x.dtype, device=x.device)
    scale += 1
    return F.pad(x * w, (1, 1)).view(24, 21, 2) * scale


def convolution(*shape, **options):
    def model(x, first, weight, bias):
        return F.conv2d(F.conv2d(x, first).tanh(), weight, bias, **options)

    return model, IMAGE, (8, 8, 1, 1), shape, shape[:1]


def after_convolution(function, *shapes):
    return lambda x, weight, *rest: function(F.conv2d(x, weight, padding=1), *rest), IMAGE, (8, 8, 3, 3), *shapes


def cross_entropy(ignored=False, weighted=False, **options):
    def model(x, w):
        weight = torch.linspace(1, 2, 90, dtype=x.dtype, device=x.device) if weighted else None
        return F.cross_entropy(x @ w, labels(x, ignored), weight, **options)

    return model, ROWS, (40, 90)


def masked_softmax(x, w):
    q = (x * w).view(4, 2, 12, 10)
    mask = torch.ones(12, 12, dtype=torch.bool, device=x.device).tril(-1)
    return F.scaled_dot_product_attention(q, q, q, mask, dropout_p=0.25)


def in_both_modes(x, w, b):
    running = x[0].clone(), x[1].exp()
    return F.batch_norm(F.batch_norm(x * w, *running, w, b).sin(), *running, w, b, training=True)


def rescaled_after_use(x, w):
    y = F.batch_norm(x * w, None, None, w, training=True, eps=1.0)
    w.data.mul_(2)
    return y


def with_statistics(x, w):
    y, mean, invstd = torch.native_batch_norm(x, w, None, x[0], x[1].exp(), False, 0.1, 1e-5)
    return y + mean.sum() + invstd.sum()


CASES = {
    "strided": convolution(12, 8, 3, 3, stride=2, padding=1),
    "dilated": convolution(12, 8, 3, 2, dilation=2),
    "pointwise": convolution(12, 8, 1, 1),
    "depthwise": convolution(8, 1, 3, 3, groups=8),
    "grouped": convolution(12, 4, 3, 3, groups=2),
    "conv1d": (lambda x, w: F.conv1d(x.flatten(2), w), IMAGE, (4, 8, 3)),
    "transposed": after_convolution(lambda y, w, b: F.conv_transpose2d(y, w, b, stride=2), (8, 4, 2, 2), (4,)),
    "relu and max pool": after_convolution(lambda y: F.max_pool2d(y.relu(), 3, 2, 1)),
    "average pool": after_convolution(lambda y: F.avg_pool2d(F.relu6(y), 3, 2, ceil_mode=True)),
    "resampling": after_convolution(lambda y: F.adaptive_avg_pool2d(F.interpolate(y, scale_factor=2), 3)),
    "dropout of an image": after_convolution(lambda y, w: F.conv2d(F.dropout(y, 0.3), w), (4, 8, 3, 3)),
    "fused dropout": after_convolution(lambda y: torch.native_dropout(y, 0.3, True)[0].sin()),
    "channel dropout": after_convolution(lambda y: F.dropout2d(y, 0.5)),
    "views of an image": after_convolution(lambda y: y.view(6, 2, 4, 100).transpose(1, 2).flatten(1)[:, 7:]),
    "channel slices": after_convolution(lambda y: torch.cat([y[:, 5:, 1:], y[:, :2, :-1].sin()], 1)),
    "batch norm": after_convolution(lambda y, w, b: F.batch_norm(y, None, None, w, b, True).relu(), (8,), (8,)),
    "plain batch norm": (lambda x, w: F.batch_norm(x * w + 100, None, None, training=True).sin(), ROWS, ROWS),
    "batch norm in both modes": (in_both_modes, ROWS, (40,), (40,)),
    "batch norm far from 0": (lambda x, w: F.batch_norm(x * w + 3e4, None, None, training=True).sin(), ROWS, ROWS),
    "batch norm's weight changed": (rescaled_after_use, ROWS, (40,)),
    "batch norm's other results": (with_statistics, ROWS, (40,)),
    "batch norm of one value": (lambda x, w: F.batch_norm(x[:1] * w, x[1], x[2].exp(), x[3], x[4]), ROWS, (40,)),
    "group norm": after_convolution(lambda y, w, b: F.group_norm(y, 2, w, b), (8,), (8,)),
    "layer norm": (lambda x, u, w, b: F.layer_norm(x @ u, (64,), w, b), ROWS, (40, 64), (64,), (64,)),
    "cross entropy": cross_entropy(),
    "ignored labels": cross_entropy(ignored=True, weighted=True),
    "summed loss": cross_entropy(ignored=True, reduction="sum"),
    "unreduced loss": cross_entropy(ignored=True, reduction="none"),
    "smoothed labels": cross_entropy(label_smoothing=0.1),
    "squared error": (lambda x, w: F.mse_loss(x * w, x.cos()), ROWS, (40,)),
    "tied embedding": (
        lambda x, w: F.cross_entropy(F.embedding(labels(x), w, padding_idx=7).mul(x) @ w.t(), labels(x).flip(0)),
        ROWS,
        (90, 40),
    ),
    "masked attention": (masked_softmax, ROWS, (40,)),
    "fused attention": (
        lambda x, w: F.scaled_dot_product_attention(*(x @ w).view(3, 4, 2, 12, 8), is_causal=True),
        ROWS,
        (40, 96),
    ),
    "softmax of the batch itself": (lambda x, w: x.softmax(1) * w, ROWS, (40,)),
    "softmax across samples": (lambda x, w: (x * w).softmax(0) @ w.t(), ROWS, ROWS),
    "samples with each other": (lambda x, w: (y := (x * w).tanh()) @ y.t() - y.mean(0).sum(), ROWS, (40,)),
    "writes to views": (written_in_parts, ROWS, (40,)),
    "literals": (padded_with_a_literal, ROWS, (40,)),
    "stack and select": (lambda x, w: torch.stack([x * w, x + w], -1)[:, -2] * (x * w)[:, -3::2], ROWS, (40,)),
    "negative zeros": (lambda x, w: w.copysign(torch.cat([torch.full_like(x, -0.0), x])), ROWS, (40,)),
    "ops without a kernel": (lambda x, w: (x * w).cumsum(1).sort(0).values.logsumexp(1), ROWS, (40,)),
    "complex": (lambda x, w: (torch.fft.rfft(x * w).conj() * 1j).real, ROWS, (40,)),
    "noise": (lambda x, w: x * w + torch.randn_like(x) * torch.empty_like(x).uniform_(), ROWS, (40,)),
    "empty and single": (lambda x, w, s: torch.cat([x[:0] * w, x[:1] * s]), ROWS, (40,), ()),
}


@pytest.mark.parametrize("case", CASES)
def test_whole(case, device):
    torch.manual_seed(0)
    function, shape, *weights = CASES[case]
    model, batch = moved(Function(function, *weights), [torch.randn(shape)], device)
    assert_same_training(model, [batch] * 2, sgd, tolerance=1e-9)


@pytest.mark.usefixtures("fine_tiles")
@pytest.mark.parametrize("budget", [None, "least"])
@pytest.mark.parametrize("case", CASES)
def test_in_tiles(case, budget, device):
    torch.manual_seed(0)
    function, shape, *weights = CASES[case]
    model, batch = moved(Function(function, *weights), [torch.randn(shape)], device)
    assert_same_training(model, [batch] * 2, sgd, tolerance=1e-9, budget=budget)


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(6, 8, **options)
        count = options.get("num_layers", 1) * (1 + options.get("bidirectional", False))
        self.start = nn.Parameter(torch.randn(count, 4, 8))

    def forward(self, x):
        y, last = self.rnn(x, (self.start, self.start.cos()) if isinstance(self.rnn, nn.LSTM) else self.start)
        return y.square().mean() + sum(state.sin().mean() for state in last)


@pytest.mark.parametrize(
    ("kind", "options", "shape"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True}, (5, 4, 6)),
        (nn.LSTM, {"bias": False, "batch_first": True}, (4, 5, 6)),
        (nn.LSTM, {}, (1, 4, 6)),
        (nn.GRU, {"num_layers": 2}, (5, 4, 6)),
    ],
)
def test_recurrent_layers(kind, options, shape, device):
    torch.manual_seed(0)
    model, batch = moved(Recurrent(kind, **options), [torch.randn(shape)], device, torch.float32)
    assert_same_training(model, [batch] * 3, sgd, tolerance=5e-6)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_large_dropout_masks_are_pytorchs_and_are_kept_as_bits(p, device):
    model, batch = moved(Function(lambda x, w: F.dropout(x * w, p), (1024,)), [torch.randn(200, 1024)], device)
    assert "pack_bits" in kernels(assert_same_training(model, [batch] * 2, sgd).plan)


@pytest.mark.usefixtures("fine_tiles")
def test_logits_far_from_zero_and_masked_classes_lose_no_precision():
    def model(x, w):
        mask = torch.zeros(90).masked_fill(torch.arange(90) >= 40, -torch.inf)
        return F.cross_entropy(x @ w - 1000 + mask, LABELS % 40)

    torch.manual_seed(0)
    batch = [torch.randint(-2, 3, ROWS).float()]
    function = Function(model, (40, 90))
    function.weights[0].data.round_()
    assert_same_training(function, [batch], sgd, tolerance=1e-6, budget="least")


def test_batch_norm_of_channels_last_images_with_a_flat_background_loses_no_precision():
    torch.manual_seed(0)
    x = (3 * torch.randn(8, 1, 1)).expand(4, 8, 96, 96).contiguous(memory_format=torch.channels_last)
    x[:, :, :20] += torch.randn(4, 8, 20, 96)
    norm = nn.BatchNorm2d(8, momentum=1.0)
    nntorch.compile(norm)(x)
    expected = torch.var_mean(x.double(), (0, 2, 3))
    torch.testing.assert_close((norm.running_var, norm.running_mean), expected, rtol=1e-5, atol=1e-5, check_dtype=False)


def test_pooling_and_convolution_of_fewer_channels_than_fill_a_vector():
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 3, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(3, 5, 2), nn.Flatten()]
    batch = torch.randn(9, 1, 9, 8), torch.randint(5, (9,))
    assert_same_training(nn.Sequential(*layers), [batch] * 2, sgd, tolerance=1e-6, loss_fn=F.cross_entropy)


@pytest.mark.parametrize("norm", [partial(nn.BatchNorm2d, 8), partial(nn.GroupNorm, 2, 8), partial(nn.LayerNorm, 10)])
def test_a_normalization_takes_a_16_bit_input_under_autocast(norm):
    class Narrow(nn.Sequential):
        @torch.autocast("cpu", torch.bfloat16)
        def forward(self, x):
            return super().forward(x).float().sin().mean()

    torch.manual_seed(0)
    model = Narrow(nn.Conv2d(8, 8, 1), norm())
    assert_same_training(model, [[torch.randn(IMAGE)]] * 2, sgd, tolerance=2e-3)


@pytest.mark.parametrize(
    ("function", "shape", "order"),
    [
        (lambda y: F.batch_norm(y, None, None, training=True), (2, 4, 3, 1), (0, 2, 1, 3)),
        (lambda y: y.roll(1, 2), (2, 1, 4, 3), (0, 3, 1, 2)),
        (lambda y: y.roll(1, 2), (2, 1, 4, 3), (1, 3, 0, 2)),
        (lambda y: F.interpolate(y, scale_factor=2, mode="bilinear"), (2, 3, 4, 1), (0, 3, 1, 2)),
        (F.gelu, (2, 3, 4, 1), (0, 3, 1, 2)),
    ],
)
def test_dropout_hits_the_same_elements_where_a_size_of_one_leaves_the_layout_open(function, shape, order):
    def model(x, w):
        y = function((x * w).permute(order))
        return F.dropout(y).sum() * F.dropout(F.conv2d(y, y.new_ones(3, y.shape[1], 2, 2), padding=1)).sin().mean()

    model, batch = moved(Function(model, shape), [torch.randn(shape)])
    assert_same_training(model, [batch] * 2, sgd, tolerance=1e-9)


@pytest.mark.parametrize("order", [(0, 3, 1, 2), (0, 1, 3, 2)])
@pytest.mark.parametrize(
    "function",
    [
        lambda y: F.batch_norm(y, None, None, training=True),
        lambda y: F.batch_norm(y.flatten(2), None, None, training=True),
        lambda y: F.group_norm(y, 2),
        lambda y: y.roll(1, 2),
        F.logsigmoid,
    ],
)
def test_dropout_hits_the_same_elements_after_an_op_that_chooses_its_layout(function, order):
    model = Function(lambda x, w: F.dropout(function((x * w).permute(order))), IMAGE)
    model, batch = moved(model, [torch.randn(IMAGE)])
    assert_same_training(model, [batch] * 2, sgd, tolerance=1e-9)
