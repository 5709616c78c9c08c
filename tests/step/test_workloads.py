import pytest
import torch
from reference import assert_same_training, kernels, moved

from benchmarks.workloads import SMALL, build

#: transformers computes a language model's loss, and Llama its norms, in float32 whatever the model's type.
PARTLY_FLOAT32 = {"small-gpt2", "small-llama", "small-llama-lora"}
#: Deep networks with batch norm over a few values amplify float32 rounding by orders of magnitude at every step.
CHAOTIC = {"small-resnet18", "small-mobilenet_v2", "small-densenet121"}


def train(name, device, **options):
    model, batch = moved(*build(name), device)
    return assert_same_training(model, [batch] * 3, tolerance=2e-6 if name in PARTLY_FLOAT32 else 1e-8, **options)


@pytest.mark.parametrize("name", SMALL)
def test_float64_training_is_pytorchs(name, device):
    plan = train(name, device).plan
    assert plan.arena_bytes <= 1.01 * plan.lower_bound_bytes


@pytest.mark.parametrize("name", SMALL)
def test_float32_training_is_pytorchs(name, device):
    model, batch = moved(*build(name), device, torch.float32)
    if name in CHAOTIC:
        assert_same_training(model, [batch] * 3, lambda weights: torch.optim.SGD(weights, lr=1e-8), tolerance=2e-3)
    else:
        assert_same_training(model, [batch] * 3, tolerance=1e-5)


@pytest.mark.parametrize("name", sorted(CHAOTIC))
def test_the_smallest_plan_of_a_convolutional_network_gives_the_same_numbers(name, device, tmp_path):
    swap_dir = tmp_path if device == "cpu" and name == "small-resnet18" else None
    plan = train(name, device, budget="min", swap_dir=swap_dir).plan
    assert any(step.added for step in plan.steps)


@pytest.mark.usefixtures("fine_tiles")
@pytest.mark.parametrize("name", [name for name in SMALL if name not in CHAOTIC])
def test_finely_tiled_and_recomputed_training_gives_the_same_numbers(name, device):
    plan = train(name, device, budget="min").plan
    assert any(step.tiles > 1 for step in plan.steps)
    assert "logits_grad" in kernels(plan)


@pytest.mark.usefixtures("fine_tiles")
@pytest.mark.parametrize("name", [name for name in SMALL if name not in CHAOTIC])
def test_swapped_training_gives_the_same_numbers(name, tmp_path):
    plan = train(name, "cpu", budget="min", swap_dir=tmp_path).plan
    assert any(tensor.swapped for tensor in plan.tensors.values())
