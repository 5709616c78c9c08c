"""The compiled CPU kernels against torch's, at every vector width that this processor has."""

import dataclasses
import random
from functools import partial

import psutil
import pytest
import torch
import torch.nn.functional as F
from reference import assert_same_training, kernels, sgd, train_plainly
from torch import nn

import nntorch
from nntorch.native import compiler, gemm, launch, twister
from nntorch.native.elementwise import Term, evaluate
from nntorch.native.formulas import FORMULAS
from nntorch.ops import draws, kernel_for, winograd
from nntorch.program import Call, Origin, Ref
from nntorch.runtime.views import bind
from nntorch.tiling import fusing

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


@pytest.fixture(params=[1, 3])
def _threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("_width", "_threads")
@pytest.mark.parametrize(("shape", "biased"), [((96, 17), False), ((5, 70), True), ((3, 40, 24), True)])
def test_products_with_many_terms_and_a_small_result(shape, biased):
    *batch, m, n = shape
    left, right = (torch.randint(-3, 4, (*batch, 20_011, size)).float() for size in (m, n))
    out = torch.ones(shape)
    gemm.product(out, left.mT, right, out if biased else None)()
    assert torch.equal(out, left.mT @ right + biased)


ATEN = torch.ops.aten
#: Each gives the op and its arguments, from three tensors.
POINTWISE = [
    *((op, lambda x, y, z: (x, y)) for op in (ATEN.mul.Tensor, ATEN.div.Tensor)),
    *((op, lambda x, y, z: (x, y)) for op in (ATEN.add.Tensor, ATEN.sub.Tensor, ATEN.silu_backward.default)),
    *((op, lambda x, y, z: (x, y.tanh())) for op in (ATEN.sigmoid_backward.default, ATEN.tanh_backward.default)),
    *((getattr(ATEN, n).default, lambda x, y, z: (x,)) for n in ("neg", "rsqrt", "exp", "tanh", "sigmoid", "silu")),
    *((ATEN.pow.Tensor_Scalar, lambda x, y, z, n=n: (x, n)) for n in (1, 2.0, 3)),
    (ATEN.add.Scalar, lambda x, y, z: (x, 2, 0.5)),
    (ATEN.sub.Scalar, lambda x, y, z: (x, 2, 0.5)),
    (ATEN.rsub.Scalar, lambda x, y, z: (x, 2, 0.5)),
    (ATEN.where.self, lambda x, y, z: (z > 0, x, y)),
    (ATEN.addcmul.default, lambda x, y, z: (x, y, z)),
    (ATEN.clamp_min.default, lambda x, y, z: (x, 0.5)),
    (ATEN.hardtanh.default, lambda x, y, z: (x, 0, 6)),
    (ATEN.hardtanh_backward.default, lambda x, y, z: (x, y, 0, 6)),
    (ATEN.threshold_backward.default, lambda x, y, z: (x, y, 0)),
    (ATEN.leaky_relu.default, lambda x, y, z: (x, 0.2)),
    (ATEN.gelu.default, lambda x, y, z: (x.clamp(max=1e9),)),
    (ATEN.gelu_backward.default, lambda x, y, z: (x.clamp(-1, 1), y.clamp(-1e9, 1e9))),
]


def test_every_formula_is_among_the_cases():
    assert {op.overloadpacket.__name__ for op, _ in POINTWISE} | {"copy"} == set(FORMULAS)


@pytest.mark.usefixtures("_width")
@pytest.mark.parametrize(("op", "arguments"), POINTWISE, ids=lambda each: str(each) if each in dict(POINTWISE) else "")
def test_a_formula_gives_torchs_numbers_also_for_extreme_values(op, arguments, monkeypatch):
    monkeypatch.setattr(fusing, "_gains", lambda calls, tree: bool(tree))
    torch.manual_seed(0)
    odd = torch.tensor([0.0, -0.0, 6, 1e-20, -1e-20, 88, -88, 100, -110, 1e9, -1e9, torch.inf, -torch.inf, torch.nan])
    x, y, z = torch.randn(3, 1 << 15) * torch.logspace(-3, 1.3, 1 << 15)
    x[: len(odd) ** 2], y[: len(odd) ** 2] = torch.cartesian_prod(odd, odd).T
    given = dict(zip((each.name for each in op._schema.arguments), arguments(x, y, z), strict=False))
    for extra in [{"approximate": "none"}, {"approximate": "tanh"}] if "gelu" in str(op) else [{}]:
        args = {name: Ref.constant(v.clone()) if torch.is_tensor(v) else v for name, v in (given | extra).items()}
        (call,), _ = fusing.fuse([Call(kernel_for(op), args, (Ref.constant(x.clone()),), Origin())], [], ())
        assert call.kernel is fusing.fused
        for thunk in bind(call, lambda ref: ref.storage.tensor):
            thunk()
        expected = op(*given.values(), **extra)
        slack = 1e-5 if "backward" in str(op) or "addcmul" in str(op) else 1e-6 if "gelu" in str(op) else 1e-37
        torch.testing.assert_close(call.out.storage.tensor, expected, rtol=2e-6, atol=slack, equal_nan=True)


@pytest.mark.usefixtures("_width", "_threads")
def test_a_chain_follows_any_strides_and_stays_inside_its_result():
    choose = random.Random(0)
    terms = (Term("mul", (("self", 0), ("other", 1)), ()), Term("add", (("self", 3), ("other", 2)), ()))
    for _ in range(40):
        shape = [choose.choice([1, 5, 37, 64]) for _ in range(3)]
        (frame, out), (_, x), (_, y) = (framed(choose, shape, torch.float32) for _ in range(3))
        y = choose.choice([y, y[:1], y[:, :1], y[..., :1], y > 0])
        evaluate(out, [x, y], [0.5], terms)()
        assert torch.equal(out, x * y + 0.5)
        assert frame.isnan().sum() == frame.numel() - out.numel()


def test_a_kernel_with_fewer_tasks_than_threads_leaves_torchs_threads_alive(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(4)
    x, out, large = torch.randn(1 << 15), torch.empty(1 << 15), torch.zeros(1 << 18)
    negate, seen = evaluate(out, [x], [], (Term("neg", (("self", 0),), ()),)), []
    for _ in range(2):
        negate()
        large.add_(1)
        seen.append({thread.id for thread in psutil.Process().threads()})
    assert seen[1] <= seen[0]
    assert torch.equal(out, -x)


@pytest.mark.usefixtures("fine_tiles", "_width", "_threads")
@pytest.mark.parametrize(
    "window",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": (5, 2), "stride": (2, 3), "padding": (4, 0), "dilation": (2, 1), "bias": False},
        {"kernel_size": 1, "stride": 2},
    ],
)
def test_depthwise_convolution_and_batch_norm_far_from_zero(window, monkeypatch):
    monkeypatch.setattr(launch, "_GRAIN", 64)
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 75, 1), nn.BatchNorm2d(75), nn.SiLU(), nn.Conv2d(75, 75, groups=75, **window)]
    layers[0].bias.data += 100
    model = nn.Sequential(*layers, nn.BatchNorm2d(75), nn.Hardtanh(), nn.Flatten())
    batch = torch.randn(4, 3, 9, 11), torch.randint(12, (4,))
    for budget in (None, "min"):
        doubled = [(batch[0].double(), batch[1])] * 2
        assert_same_training(model.double(), doubled, sgd, tolerance=1e-10, loss_fn=F.cross_entropy, budget=budget)
