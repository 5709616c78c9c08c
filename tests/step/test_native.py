"""The compiled CPU kernels against torch's, at every vector width that this processor has."""

import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from reference import assert_same_training, kernels, sgd, train_plainly
from torch import nn

import nntorch
from nntorch.native import compiler, gemm, launch, twister
from nntorch.ops import draws, winograd

pytestmark = pytest.mark.skipif(compiler.target() is None, reason="needs Linux on x86 with AVX2")


@pytest.fixture(params=["widest", "avx2"])
def _width(request, monkeypatch):
    if request.param == "avx2":
        narrow = dataclasses.replace(compiler.target(), features="+avx2,+fma", vector_bytes=32)
        monkeypatch.setattr(launch, "target", lambda: narrow)


def framed(choose, shape, dtype):
    """Small integers, whose products are exact, stored by rows or by columns amid NaN."""
    flipped = choose.random() < 0.5
    *batch, rows, columns = (*shape[:-2], shape[-1], shape[-2]) if flipped else shape
    frame = torch.full((*batch, rows + 2, columns + choose.choice([2, 19])), torch.nan, dtype=dtype)
    inside = frame[..., 1 : rows + 1, 1 : columns + 1].random_(-3, 4)
    return frame, inside.mT if flipped else inside


@pytest.mark.usefixtures("_width")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_products_of_any_size_layout_and_bias_are_exact_and_stay_inside_their_result(dtype, request):
    choose, threads = random.Random(0), torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    for _ in range(150):
        torch.set_num_threads(choose.choice([1, 1, 1, 3]))
        m, n, k = (choose.choice([choose.randint(2, 20), choose.randint(2, 130), 530]) for _ in range(3))
        batch = choose.choice([(), (), (3,)]) if m * n * k < 10**6 else ()
        (frame, out), (_, left), (_, right) = (framed(choose, (*batch, *s), dtype) for s in ((m, n), (m, k), (k, n)))
        bias = choose.choice([None, out, out[..., :1].clone(), out[..., :1, :].clone(), torch.ones((), dtype=dtype)])
        expected = left @ right + (0 if bias is None else bias)
        gemm.product(out, left, right, bias)()
        assert torch.equal(out, expected)
        assert frame.isnan().sum() == frame.numel() - out.numel()


@pytest.mark.usefixtures("_width")
def test_draws_and_the_state_after_them_are_torchs():
    if not draws._twister_matches():
        pytest.skip("this build of torch draws in another way")
    own, theirs = torch.Generator().manual_seed(3), torch.Generator().manual_seed(3)
    for count, p in [(312, 0.5), (1, 0.9), (311, 0.1), (2048, 1.0), (5003, 0.9), (17, 0.0), (70_000, 1 / 3)]:
        frame = torch.zeros(count + 40, dtype=torch.bool)
        twister.bernoulli(frame[:count], p, own)()
        assert torch.equal(frame, F.pad(torch.empty(count).bernoulli_(p, generator=theirs), (0, 40)).bool())
        assert torch.equal(own.get_state(), theirs.get_state())
        if count > 400:  # One word, so that later draws straddle the twister's refills.
            assert torch.rand(1, generator=own) == torch.rand(1, generator=theirs)


@pytest.mark.usefixtures("fine_tiles", "_width")
@pytest.mark.parametrize(("side", "padding", "first"), [(8, 1, True), (11, 1, False), (10, 0, False), (6, 2, True)])
def test_winograd_convolution(side, padding, first, monkeypatch):
    for limit in ("_MIN_CHANNELS", "_MIN_PATCHES", "_MIN_PRODUCTS"):
        monkeypatch.setattr(winograd, limit, 1)
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 19, 1), nn.Conv2d(19, 12, 3, padding=padding), nn.Flatten()][first:]
    batch = torch.randn(5, layers[0].in_channels, side, side), torch.randint(12, (5,))
    step = assert_same_training(nn.Sequential(*layers), [batch] * 3, sgd, tolerance=5e-6, loss_fn=F.cross_entropy)
    assert {"winograd", "winograd_weight_grad"} <= kernels(step.plan)


def test_weights_that_move_to_shared_memory_are_still_the_ones_that_are_used():
    torch.manual_seed(0)
    model, plain, batch = nn.Linear(40, 30), nn.Linear(40, 30), (torch.randn(8, 40), torch.randn(8, 30))
    plain.load_state_dict(model.state_dict())
    step = nntorch.TrainStep(model, sgd(model.parameters()), F.mse_loss)
    step(*batch)
    model.share_memory()
    step(*batch), step(*batch)
    train_plainly(plain, sgd(plain.parameters()), [batch] * 3, F.mse_loss)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
