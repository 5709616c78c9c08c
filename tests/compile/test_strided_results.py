"""A tile writes into part of a tensor, so kernels have to respect strides that PyTorch never gives them."""

import pytest
import torch
from compile.scripts import assert_same, train
from torch import nn

from nntorch.ops import kernel_for
from nntorch.ops.pointwise import is_pointwise
from nntorch.trace.schema import named_arguments

ACTIVATIONS = ["GELU", "SiLU", "Mish", "ELU", "Softplus", "Hardswish", "Hardsigmoid", "LeakyReLU", "Tanh", "Sigmoid"]


class Pointwise(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if is_pointwise(op):
            self.calls.append((op, named_arguments(op, args, kwargs or {}), result))
        return result


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_and_their_derivatives_fill_a_result_with_gaps(name):
    x, dy = torch.randn(16, 64, requires_grad=True), torch.randn(16, 64)
    with Pointwise() as seen:
        torch.autograd.grad(getattr(nn, name)()(x), x, dy)
    assert len(seen.calls) >= 2
    for op, args, expected in seen.calls:
        out = torch.full((16, 128), torch.nan)[:, 64:]
        with torch.no_grad():
            for thunk in kernel_for(op).bind(out, **args):
                thunk()
        torch.testing.assert_close(out, expected)


def test_layer_norm_backward_on_a_tile_of_tokens():
    x, dy, weight = torch.randn(3, 8, 16), torch.randn(3, 8, 16), torch.randn(16)
    _, mean, rstd = torch.native_layer_norm(x, [16], weight, None, 1e-5)
    op, rest = torch.ops.aten.native_layer_norm_backward.default, (weight, None, [True, False, False])
    out = torch.empty(3, 4, 16)
    args = named_arguments(op, (dy[:, 4:], x[:, 4:], [16], mean[:, 4:], rstd[:, 4:], *rest), {})
    for thunk in kernel_for(op).bind(out, None, None, **args):
        thunk()
    torch.testing.assert_close(out, op(dy, x, [16], mean, rstd, *rest)[0][:, 4:])


@pytest.mark.parametrize("channels", [3, 7, 12])
def test_a_strided_pointwise_convolution_of_few_channels(channels):
    def script(model):
        return train(model, 3, lambda model: model(torch.randn(4, channels, 63, 64)).square().mean())

    assert_same(script, lambda: nn.Conv2d(channels, 48, kernel_size=1, stride=2))
