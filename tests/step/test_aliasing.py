"""Tensors that share memory, which a plan must not overwrite early, move apart or lay out anew."""

import copy

import pytest
import torch
import torch.nn.functional as F
from reference import Function, assert_same_training, moved, sgd, train_plainly
from torch import nn

import nntorch


def assert_same_when_built_twice(build, batch_of, **options):
    """A copy of a model would lose what it shares."""
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(build())
    model, plain = models
    step, optimizer = nntorch.TrainStep(model, sgd(model.parameters()), poison=True, **options), sgd(plain.parameters())
    for _ in range(3):
        torch.testing.assert_close([step(*batch_of(model))], train_plainly(plain, optimizer, [batch_of(plain)]))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-10, atol=1e-10)
    return step


def test_a_product_does_not_overwrite_a_bias_that_is_also_a_factor():
    function = Function(lambda x, w: torch.addmm(y := x.sin(), y, w.detach()) * w[0], (9, 9))
    model, batch = moved(function, [torch.randn(63, 9)])
    assert_same_training(model, [batch] * 2, sgd)


def test_empty_tensors_at_one_offset_are_not_taken_for_one():
    def scattered(x, gain):
        return x.clone().index_add_(1, torch.arange(4), x * gain).sum() + gain.sin().sum()

    assert_same_training(Function(scattered, (4,)).double(), [[torch.zeros(0, 4, dtype=torch.float64)]] * 2)


def test_an_image_that_is_viewed_as_a_type_of_another_size_keeps_its_layout():
    def function(x, w):
        return torch.view_as_real(torch.view_as_complex(F.conv2d(x, w)[0, 0, 0].view(-1, 2)) * 1j)

    model, batch = moved(Function(function, (4, 4, 1, 1)), [torch.randn(2, 4, 1, 8)])
    assert_same_training(model, [batch] * 2, sgd)


def test_a_gradient_that_is_another_weight_is_read_before_that_is_updated():
    class Dot(torch.autograd.Function):
        @staticmethod
        def forward(context, a, b):
            context.save_for_backward(a, b)
            return a @ b

        @staticmethod
        def backward(context, _):
            return context.saved_tensors[::-1]

    model, batch = moved(Function(lambda x, a, b: Dot.apply(a, b), (5,), (5,)), [torch.randn(1)])
    assert_same_training(model, [batch] * 2, sgd)


def chain(x, first, second, third):
    return ((x @ first).tanh() @ second).tanh() @ third


@pytest.mark.usefixtures("fine_tiles")
def test_a_batch_that_is_a_view_of_a_weight_is_read_before_the_update():
    assert_same_when_built_twice(
        lambda: Function(chain, *[(16, 16)] * 3).double(), lambda model: [model.weights[2].detach()]
    )


def test_a_write_to_an_input_is_refused_only_if_another_input_would_see_it():
    model = Function(lambda x, y, w: x.neg_() @ w - y, (8, 8)).double()
    step = assert_same_when_built_twice(
        lambda: copy.deepcopy(model), lambda _: torch.arange(32.0).double().div(32).view(4, 8).chunk(2)
    )
    data = torch.ones(3, 8, dtype=torch.float64)
    with pytest.raises(nntorch.TraceError, match=r"shares memory with another input.*clone"):
        step(data[:2], data[1:])
    assert data.eq(1).all()


def test_a_write_to_a_buffer_that_is_also_an_input_is_refused():
    state = torch.ones(2, 8)
    model = Function(lambda x, w: state.neg_() @ w - x, (8, 8))
    with pytest.raises(nntorch.TraceError, match=r"shares memory with an input.*clone"):
        nntorch.TrainStep(model, sgd(model.parameters()))(state)
    assert state.eq(1).all()


def one_flat_buffer():
    model = Function(chain, *[(16, 16)] * 3).double()
    nn.utils.vector_to_parameters(torch.randn(3 * 256, dtype=torch.float64), model.parameters())
    return model


def tied_by_data():
    model = Function(chain, *[(16, 16)] * 3).double()
    model.weights[2].data = model.weights[0].data.t()
    return model


def aliased_by_an_attribute():
    model = Function(None, *[(16, 16)] * 2).double()
    alias = model.weights[0].data
    model.function = lambda x, first, second: chain(x, first, alias, second)
    return model


@pytest.mark.usefixtures("fine_tiles")
@pytest.mark.parametrize("swap", [False, True, "after numpy has seen them"])
@pytest.mark.parametrize("build", [one_flat_buffer, tied_by_data, aliased_by_an_attribute])
def test_weights_that_share_a_storage_go_on_sharing_it(build, swap, tmp_path):
    x = torch.randn(8, 16, dtype=torch.float64)

    def batch_of(model):
        for weight in model.parameters() if isinstance(swap, str) else ():
            weight.detach().numpy()
        return [x]

    assert_same_when_built_twice(build, batch_of, budget="min", swap_dir=tmp_path if swap else None)
