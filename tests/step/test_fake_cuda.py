"""Plans for models of fake CUDA tensors. They take torch's and nntorch's paths for a GPU, but nothing can run."""

from collections import defaultdict
from functools import partial
from itertools import compress
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from reference import adamw, kernels, minimum_bytes
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import nntorch
from nntorch.layers.base import as_tuple

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a torch that is built for CUDA")


def grad_without_engine(outputs, leaves, seeds, **_):
    """`torch.autograd.grad`, whose engine asks the driver for streams even if every tensor is fake."""
    sums = defaultdict(dict)

    def add(node, slot, grad):
        if grad is not None:
            expected = node._input_metadata[slot]
            grad = grad.sum_to_size(expected.shape).to(expected.dtype)
            sums[node][slot] = sums[node][slot] + grad if slot in sums[node] else grad

    with torch.no_grad():
        for output, seed in zip(outputs, seeds, strict=True):
            add(output.grad_fn, output.output_nr, torch.ones_like(output) if seed is None else seed)
        while waiting := [node for node in sums if not hasattr(node, "variable")]:
            node = max(waiting, key=lambda node: node._sequence_nr())
            given = map(sums.pop(node).get, range(len(node._input_metadata)))
            grads = getattr(node, "apply", node)(*given)
            edges = [edge for edge in node.next_functions if edge[0] is not None]
            wanted = getattr(node, "needs_input_grad", [edge[0] is not None for edge in node.next_functions])
            for edge, grad in zip(edges, compress(as_tuple(grads), wanted), strict=True):
                add(*edge, grad)
    found = {id(node.variable): slots[0] for node, slots in sums.items()}
    return [found.get(id(leaf)) for leaf in leaves]


def on_fake_cuda(make, *args, **kwargs):
    with FakeTensorMode(allow_non_fake_inputs=True), torch.device("cuda:0"):
        return make(*args, **kwargs)


@pytest.fixture(autouse=True)
def _no_driver(monkeypatch):
    monkeypatch.setattr(torch.autograd, "grad", grad_without_engine)
    # Folding constants is the one thing that planning allocates on the device.
    full = partial(on_fake_cuda, torch.full)
    monkeypatch.setattr("nntorch.rewrites.simplify.torch", SimpleNamespace(**vars(torch) | {"full": full}))


def cnn():
    blocks = [nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(6)]
    model = nn.Sequential(*blocks, nn.MaxPool2d(8), nn.Flatten(), nn.Dropout(0.1), nn.Linear(4096, 10))
    return model, torch.empty(64, 64, 64, 64), torch.empty(64, dtype=torch.int64)


def noisy_mlp():
    """Draws cannot be computed again."""
    blocks = [nn.Sequential(nn.Linear(512, 512), nn.RReLU()) for _ in range(12)]
    return nn.Sequential(*blocks), torch.empty(16384, 512), torch.empty(16384, dtype=torch.int64)


def language_model():
    layer = nn.TransformerEncoderLayer(256, 4, batch_first=True)
    model = nn.Sequential(nn.Embedding(30_000, 256), layer, nn.Flatten(0, 1), nn.Linear(256, 30_000))
    return model, torch.empty(32, 256, dtype=torch.int64), torch.empty(32 * 256, dtype=torch.int64)


@pytest.mark.parametrize("make", [cnn, language_model])
def test_a_plan_is_for_the_device_and_uses_none_of_the_cpus_kernels(make):
    model, *batch = on_fake_cuda(make)
    step = nntorch.TrainStep(model, adamw(model.parameters()), F.cross_entropy, budget="min")
    plan, weights = step.plan_for(*batch), sum(weight.nbytes for weight in model.parameters())
    assert plan.device == "cuda:0"
    assert (plan.parts["weight"], plan.parts["optimizer_state"]) == (weights, 2 * weights)
    assert plan.arena_bytes < (plan.unplanned_bytes - 3 * weights) / 2
    assert "dropout_mask" in kernels(plan) and "bernoulli" not in kernels(plan)
    (entry,) = step._session._all()
    calls = entry.planned.program.calls
    assert {ref.device.type for call in calls for ref in call.results} == {"cuda"}
    assert not [call.kernel.name for call in calls if "winograd" in call.kernel.name]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_swapping_lowers_the_least_budget_and_leaves_the_state_on_the_device(accumulate, tmp_path):
    model, *batch = on_fake_cuda(noisy_mlp)
    optimizer, options = adamw(model.parameters()), {"loss_fn": F.cross_entropy, "accumulate": accumulate}
    least = minimum_bytes(model, optimizer, batch, swap_dir=tmp_path, **options)
    with pytest.raises(nntorch.BudgetError, match="pass swap_dir to keep activations in host memory"):
        nntorch.TrainStep(model, optimizer, budget=least, **options).plan_for(*batch)
    step = nntorch.TrainStep(model, optimizer, budget=least, swap_dir=tmp_path, **options)
    plan, weights = step.plan_for(*batch), sum(weight.nbytes for weight in model.parameters())
    assert {"swap_out", "swap_in"} <= kernels(plan)
    assert plan.parts["weight"] == weights and plan.parts["optimizer_state"] >= 2 * weights


def test_fake_weights_are_not_trained():
    model, *batch = on_fake_cuda(cnn)
    with pytest.raises(nntorch.TraceError, match="no weights to train"):
        nntorch.TrainStep(model, adamw(model.parameters()), F.cross_entropy)(*batch)
