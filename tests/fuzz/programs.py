"""Small torch programs. A program is a list of lines, each an op applied to earlier values.

A line holds one number, from which its op takes every choice. Ops adapt to the shape that they are given, so a line
stays meaningful when others are removed, which is what lets hypothesis shrink a failure.
"""

import copy
import math

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

MAX_ELEMENTS = 20_000
OPS = {}


def op(function):
    OPS[function.__name__] = function
    return function


class Line:
    def __init__(self, model, index, number, values):
        self.model, self.index, self.number, self.values, self.count = model, index, number, values, 0

    def pick(self, *options):
        self.number = (self.number * 6364136223846793005 + 1442695040888963407) % 2**64
        return options[(self.number >> 33) % len(options)]

    def value(self):
        """Mostly the latest, so that chains are long."""
        return self.pick(self.values[-1], self.values[-1], self.pick(*self.values))

    def dim(self, x):
        return self.pick(*range(x.ndim))

    def partner(self, x):
        """Something that broadcasts to `x`: an earlier value or a weight."""
        shape = [self.pick(size, size, 1) for size in x.shape][self.pick(0, 0, *range(x.ndim + 1)) :]
        earlier = [y for y in self.values if y.ndim <= x.ndim and all(map(_fits, y.shape[::-1], x.shape[::-1]))]
        return self.pick(*earlier) if earlier and self.pick(True, False) else self.weight(*shape)

    def weight(self, *shape):
        key = self._key("weight", shape)
        frozen, reversed_dims = self.pick(False, False, False, True), self.pick(False, False, False, True)
        if key not in self.model.weights:
            data = torch.randn(shape, dtype=self.values[0].dtype) / max(math.prod(shape[1:]), 1) ** 0.5
            self.model.weights[key] = nn.Parameter(_reversed_in_memory(data) if reversed_dims else data, not frozen)
        return self.model.weights[key]

    def maybe(self, *shape):
        return self.weight(*shape) if self.pick(True, True, False) else None

    def statistics(self, channels):
        keys = [self._key(kind, [channels]) for kind in ("mean", "variance")]
        for key in keys:
            if not hasattr(self.model, key):
                self.model.register_buffer(key, torch.rand(channels, dtype=self.values[0].dtype) + 0.5)
        return [getattr(self.model, key) for key in keys]

    def _key(self, kind, shape):
        """Lines share a tensor if they ask for one of the same shape under the common name."""
        self.count += 1
        owner = self.pick("common", f"line{self.index}n{self.count}")
        return "_".join([kind, owner, *map(str, shape)])


def _fits(size, into):
    return size in (1, into)


def _reversed_in_memory(x):
    dims = list(range(x.ndim))[::-1]
    return x.permute(dims).contiguous().permute(dims)


def image(line, x):
    if x.ndim == 4:
        return x
    side = line.pick(*(n for n in (1, 2, 3, 4, 6) if x.shape[-1] % n == 0))
    x = x.unflatten(-1, (side, x.shape[-1] // side))
    return x if x.ndim == 4 else x[:, None] if x.ndim == 3 else x[None, None] if x.ndim == 2 else x.flatten(0, -4)


def labels(line, x, classes):
    numbers = torch.arange(x.numel() // x.shape[-1]).view(x.shape[:-1])
    return (numbers * line.pick(1, 7) + line.pick(0, 3)) % classes


@op
def activation(line, x):
    functions = (F.relu, F.relu, F.relu6, F.hardtanh, F.gelu, F.silu, F.leaky_relu, F.elu, F.hardswish, F.softplus)
    return line.pick(*functions, torch.tanh, torch.sigmoid, torch.sin, torch.neg, torch.abs)(x)


@op
def arithmetic(line, x):
    y = line.partner(x)
    return line.pick(
        lambda: x + y,
        lambda: y * x,
        lambda: torch.sub(y, x, alpha=0.5),
        lambda: x / (y * y + 1),
        lambda: torch.addcmul(x, x, y),
        lambda: torch.where(y > 0.1, x, y),
        lambda: x.masked_fill(y > 0.1, 0.5),
        lambda: 1 - x * 0.5,
        lambda: x + torch.ones_like(x) * torch.zeros_like(y),
    )()


@op
def in_place(line, x):
    target = line.pick(x, x.clone(), x * 2)
    part = line.pick(target, line.pick(view, piece)(line, target))
    y = line.partner(part)
    line.pick(
        part.relu_,
        part.tanh_,
        part.zero_,
        lambda: part.mul_(0.5),
        lambda: part.add_(y.sin()),
        lambda: part.copy_(y.cos()),
        lambda: part.masked_fill_(y > 0.1, 2),
        lambda: F.hardtanh(part, inplace=True),
        lambda: F.dropout(part, 0.3, inplace=True),
        lambda: part.detach().add_(1),
    )()
    return target


@op
def view(line, x):
    a, b = line.dim(x), line.dim(x)
    factor = line.pick(*(n for n in (1, 2, 3, 4) if x.shape[a] % n == 0))
    return line.pick(
        lambda: x.transpose(a, b),
        lambda: x.movedim(a, b),
        lambda: x.flatten(min(a, b), max(a, b)),
        lambda: x.unflatten(a, (factor, x.shape[a] // factor)),
        lambda: x.reshape(x.shape[::-1]),
        lambda: x.unsqueeze(a).expand(*x.shape[:a], factor, *x.shape[a:]),
        lambda: x.unfold(a, 2, factor),
        lambda: x.diagonal(0, a, b),
    )()


@op
def piece(line, x):
    dim = line.dim(x)
    part = line.pick(slice(1, None), slice(None, -1), slice(None, None, 2), slice(-3, None), slice(1, 2), slice(0), -1)
    return line.pick(lambda: x[(slice(None),) * dim + (part,)], lambda: line.pick(*x.chunk(line.pick(2, 3), dim)))()


@op
def copied(line, x):
    return line.pick(
        x.clone, x.contiguous, x.detach, lambda: _reversed_in_memory(x), lambda: x.flip(line.dim(x)), lambda: x.roll(1)
    )()


@op
def reinterpreted(line, x):
    pairs = x.contiguous().unflatten(-1, (-1, 2))
    return line.pick(
        lambda: torch.view_as_real(torch.view_as_complex(pairs) * 1j).flatten(-2),
        lambda: x * (x.detach().view(torch.int64 if x.dtype == torch.float64 else torch.int32) < 0),
        lambda: x * (x.detach().view(torch.int32)[..., 1::2] < 0),
    )()


@op
def joined(line, x):
    dim, y = line.dim(x), line.partner(x).expand_as(x)
    return line.pick(
        lambda: torch.cat([x, y], dim),
        lambda: torch.cat([torch.zeros_like(x), x.narrow(dim, 0, 0), x], dim),
        lambda: torch.stack([y, x], dim),
        lambda: F.pad(x, (1, 2)),
    )()


@op
def linear(line, x):
    units = line.pick(1, 6, 16, 24, 48, x.shape[-1])
    if line.pick(True, True, False):
        return F.linear(x, line.weight(units, x.shape[-1]), line.maybe(units))
    return x @ line.weight(x.shape[-1], units)


@op
def product(line, x):
    y = line.partner(x).expand_as(x).tanh()
    if line.pick(True, False):
        return x @ y.mT / max(x.shape[-1], 1)
    return torch.addmm(x, x, line.weight(x.shape[1], x.shape[1])) if x.ndim == 2 else y.mT @ x / max(x.shape[-2], 1)


@op
def reduction(line, x):
    dims = sorted({line.dim(x), line.dim(x)})
    function = line.pick(torch.mean, torch.mean, lambda *args: torch.sum(*args) / 8, torch.logsumexp)
    return x - function(x, dims, True) / 2 if line.pick(True, False) else function(x, dims, line.pick(True, False))


@op
def softmax(line, x):
    return line.pick(torch.softmax, torch.log_softmax, torch.cumsum)(x, line.pick(-1, line.dim(x)))


@op
def random(line, x):
    return line.pick(
        lambda: F.dropout(x, line.pick(0.1, 0.5, 0.0, 1.0)),
        lambda: F.dropout(x, 0.3),
        lambda: F.dropout2d(image(line, x), 0.3),
        lambda: F.alpha_dropout(x, 0.2, True),
        lambda: x + torch.randn_like(x),
        lambda: x * torch.rand(x.shape[-1:], dtype=x.dtype),
        lambda: F.rrelu(x, training=True),
    )()


@op
def batch_norm(line, x):
    channels, training = x.shape[1], line.pick(True, True, False)
    running = line.statistics(channels) if line.pick(True, not training) else (None, None)
    function = line.pick(F.batch_norm, F.batch_norm, F.batch_norm, F.instance_norm)
    return function(x, *running, line.maybe(channels), line.maybe(channels), training, 0.2, 0.01)


@op
def other_norm(line, x):
    if line.pick(True, False):
        shape = x.shape[-line.pick(1, 1, 2) :]
        return F.layer_norm(x, shape, line.maybe(*shape), line.maybe(*shape), 0.01)
    return F.group_norm(x, line.pick(1, 2, x.shape[1]), line.weight(x.shape[1]), line.weight(x.shape[1]), 0.01)


@op
def convolution(line, x):
    x = image(line, x)
    groups = line.pick(1, 1, 1, x.shape[1], 2 - x.shape[1] % 2)
    filters, window = groups * line.pick(1, 1, 2, max(8 // groups, 1)), line.pick((1, 1), (3, 3), (3, 3), (2, 1))
    options = {"stride": line.pick(1, 1, 2), "padding": line.pick(window[1] // 2, 1), "groups": groups}
    # For an empty batch the kernel allows an empty image too, which torch's shape rule refuses.
    if line.pick(False, False, False, False, True) and len(x):
        return F.conv_transpose2d(x, line.weight(x.shape[1], filters // groups, *window), None, **options)
    weight, bias = line.weight(filters, x.shape[1] // groups, *window), line.maybe(filters)
    if line.pick(False, False, False, False, True):
        return F.conv1d(x.flatten(2), weight.flatten(2), bias, **options)
    return F.conv2d(x, weight, bias, dilation=line.pick(1, 1, 1, 2), **options)


@op
def pooling(line, x):
    x = x if x.ndim == 3 else image(line, x)
    window = line.pick((2, 2, 0), (3, 2, 1), (2, 1, 1))
    return line.pick(
        lambda: F.max_pool2d(x, *window, ceil_mode=line.pick(True, False)),
        lambda: F.avg_pool2d(x, *window, ceil_mode=line.pick(True, False)),
        lambda: F.adaptive_avg_pool2d(x, line.pick(1, 2)),
        # torch's shape rule for "nearest" fails on an empty batch.
        lambda: F.interpolate(x, scale_factor=2, mode=line.pick("nearest", "bilinear") if len(x) else "bilinear"),
    )()


@op
def embedding(line, x):
    table = line.weight(24, x.shape[-1])
    y = x + F.embedding(labels(line, x, 24), table, padding_idx=line.pick(None, 3))
    return line.pick(y, y @ table.t())


@op
def attention(line, x):
    if not x.numel():  # torch 2.11's own kernel may divide by zero, which ends the process.
        return x
    x = image(line, x)
    mask = line.pick(None, None, torch.ones(x.shape[2], x.shape[2], dtype=torch.bool).tril(-1))
    causal, dropout = mask is None and line.pick(True, False), line.pick(0.0, 0.0, 0.2)
    return F.scaled_dot_product_attention(x, x.tanh(), line.partner(x).expand_as(x) + x, mask, dropout, causal)


@op
def loss(line, x):
    reduction = line.pick("mean", "mean", "sum", "none")
    if line.pick(True, False, False):
        return F.mse_loss(x, line.partner(x).expand_as(x).cos(), reduction=reduction).add(1).log()
    rows = x.flatten(0, -2) if x.ndim > 1 else x
    weight = line.pick(None, torch.linspace(1, 2, x.shape[-1], dtype=x.dtype))
    options = {"ignore_index": line.pick(-100, 1), "reduction": reduction, "label_smoothing": line.pick(0.0, 0.0, 0.1)}
    return F.cross_entropy(rows, labels(line, rows, x.shape[-1]), weight, **options).add(1).log()


@op
def indexed(line, x):
    dim = line.dim(x)
    at, y = (torch.arange(x.shape[dim]) * line.pick(1, 2, 5) + 1) % x.shape[dim], line.partner(x).expand_as(x)
    everywhere = at.view(-1, *[1] * (x.ndim - 1 - dim)).expand_as(x)
    return line.pick(
        lambda: x[(slice(None),) * dim + (at,)],
        lambda: x.index_select(dim, at),
        lambda: x.gather(dim, everywhere),
        lambda: x.scatter_add(dim, everywhere, y),
        lambda: x.clone().index_add_(dim, at, y),
        lambda: x.repeat_interleave(2, dim),
        lambda: x.tril(),
    )()


@op
def statistic(line, x):
    dim = line.dim(x)
    # The ramp breaks ties, which rounding would otherwise decide.
    ramped = x + torch.linspace(0, 1, x.numel(), dtype=x.dtype).view(x.shape).sqrt()
    return line.pick(
        lambda: x - ramped.max(dim, True).values,
        lambda: ramped.amax(dim),
        lambda: ramped.sort(dim).values,
        lambda: torch.addcmul(x, *torch.var_mean(x.tanh(), dim, correction=0, keepdim=True)),
        lambda: F.normalize(x + 0.37, dim=dim, eps=0.1),
        lambda: F.rms_norm(x, x.shape[-1:], line.maybe(x.shape[-1]), 0.01),
    )()


@op
def recurrent(line, x):
    x, units = x[:, :4].flatten(2), line.pick(4, 16)
    gates, state = line.pick(3, 4), x.new_zeros(1, len(x), units)
    weights = [line.weight(gates * units, *shape) for shape in ([x.shape[-1]], [units], [], [])]
    function, start = (torch.gru, state) if gates == 3 else (torch.lstm, (state, state))
    return line.pick(*function(x, start, weights, True, 1, 0.0, True, False, True))


@op
def stateful(line, x):
    """A buffer that is read before or after the forward writes it."""
    running, _ = line.statistics(x.shape[-1])
    before = x * running.clone()
    running.lerp_(x.detach().reshape(-1, x.shape[-1]).tanh().sum(0) / max(len(x), 1), 0.1)
    return line.pick(before, x + running, before + running)


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return (grad * ctx.saved_tensors[0].cos()).div_(2)


@op
def steered(line, x):
    y, hooked = line.partner(x), x * 1
    if hooked.requires_grad:
        hooked.register_hook(torch.tanh)
    return line.pick(
        lambda: hooked,
        lambda: Halved.apply(x),
        lambda: checkpoint(lambda x: (x * y).sin().tanh(), x, use_reentrant=False, preserve_rng_state=False),
        lambda: x.sin() if x.sum().mul(3).sin() > 0.123 else x * y.tanh(),
    )()


class Program(nn.Module):
    """The loss takes in the last value and some others. The rest are used by later lines, or by nothing."""

    def __init__(self, lines):
        super().__init__()
        self.lines, self.weights = tuple(lines), nn.ParameterDict()

    def forward(self, x):
        if "gain" not in self.weights:
            self.weights["gain"] = nn.Parameter(torch.rand(x.shape[-1:], dtype=x.dtype) + 0.5)
        values, kept = [x, x * self.weights["gain"]], []
        for index, (name, number) in enumerate(self.lines):
            line = Line(self, index, number, values)
            values.append(OPS[name](line, line.value()))
            if values[-1].numel() > MAX_ELEMENTS or values[-1].ndim > 5:
                raise ValueError("The value is too large.")
            kept += line.pick([], [], values[-1:])
        return sum((y + 0.3).sin().sum() / max(y.numel(), 1) ** 0.5 for y in [*kept, values[-1]])


def runnable(lines, x):
    """A program of those lines that plain PyTorch can run, with its weights made."""
    model = Program([])
    model(copy.deepcopy(x))
    for line in lines:
        longer = copy.deepcopy(model)
        longer.lines += (line,)
        try:
            result = longer(copy.deepcopy(x))
            result.backward()
        except (RuntimeError, ValueError, IndexError, ZeroDivisionError):
            continue
        longer.zero_grad()
        model = longer if result.isfinite() else model
    return model


LAYOUTS = {
    "contiguous": lambda x: x,
    "reversed": _reversed_in_memory,
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "gaps": lambda x: torch.stack([x, x], -1)[..., 1],
    "offset": lambda x: torch.cat([x, x])[len(x) :],
    "broadcast": lambda x: x[:1].expand_as(x),
}
SHAPES = [(6, 4, 6, 6), (4, 8, 5, 7), (24, 48), (8, 12, 16), (2, 6, 8, 8), (32, 24), (1, 4, 12, 12), (7, 1, 9, 9)]
SHAPES += [(12, 16, 1, 1), (1, 160), (130, 1), (1, 1), (5, 3), (0, 4, 4, 4), (0, 6)]
_COMMON = ["activation", "arithmetic", "linear", "convolution", "batch_norm", "view", "in_place"]

lines = st.lists(st.tuples(st.sampled_from(_COMMON + list(OPS)), st.integers(0, 1 << 20)), min_size=3, max_size=14)
inputs = st.tuples(st.sampled_from(SHAPES), st.sampled_from(["contiguous"] * 4 + list(LAYOUTS)))
