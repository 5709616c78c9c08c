import copy
import errno
import gc
import os

import psutil
import pytest
import torch
import torch.nn.functional as F
from reference import adamw, assert_same_training, minimum_bytes, moved, train_plainly
from torch import nn

import nntorch
from benchmarks.workloads import build
from nntorch.budget import parse_budget

MIB = 1 << 20


def small_cnn(device="cpu"):
    torch.manual_seed(0)

    def block(inputs):
        return [nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1)]

    model = nn.Sequential(*block(3), *block(8), *block(8), *block(8), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(72, 5))
    return moved(model, [torch.randn(8, 3, 12, 12), torch.randint(5, (8,))], device)


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("1.5GiB", 3 << 29), ("800MB", 800_000_000), (" 64 mib", 64 * MIB), ("4096", 4096), (1e6, 10**6)],
)
def test_sizes(text, nbytes):
    assert parse_budget(text) == nbytes


@pytest.mark.parametrize("text", ["lots", "", "-5MB", "1,5GB", -1, True, float("nan")])
def test_a_budget_that_is_no_size_is_refused(text):
    with pytest.raises(ValueError, match="The budget is"):
        parse_budget(text)


@pytest.mark.usefixtures("fine_tiles")
def test_every_budget_holds_gives_the_same_numbers_and_never_raises_the_peak(device):
    model, batch = small_cnn(device)
    options = {"loss_fn": F.cross_entropy}
    least = minimum_bytes(model, adamw(model.parameters()), batch, **options)
    most = nntorch.TrainStep(model, adamw(model.parameters()), **options).plan_for(*batch).peak_bytes
    budgets = [least + (most - least) * share // 5 for share in range(7)]
    peaks = [
        assert_same_training(
            copy.deepcopy(model), [batch] * 2, budget=budget, tolerance=1e-9, **options
        ).plan.peak_bytes
        for budget in budgets
    ]
    assert peaks == sorted(peaks)
    assert peaks[0] < peaks[-1] == most
    assert all(peak <= budget for peak, budget in zip(peaks, budgets, strict=True))


@pytest.mark.usefixtures("fine_tiles")
def test_once_training_has_begun_a_short_batch_gets_a_slow_plan_and_no_refusal(monkeypatch):
    model, batch = small_cnn()
    plain, options = copy.deepcopy(model), {"loss_fn": F.cross_entropy}
    budget = minimum_bytes(model, adamw(model.parameters()), batch, **options)
    step, short = nntorch.TrainStep(model, adamw(model.parameters()), budget=budget, **options), [t[:7] for t in batch]
    torch.manual_seed(1)
    step(*batch)
    monkeypatch.setattr("planner.search._SLOWEST", 1.0)  # As when its leanest plan is just too slow.
    step(*short)
    assert step.plan.peak_bytes <= budget < minimum_bytes(plain, adamw(plain.parameters()), short, **options)
    torch.manual_seed(1)
    train_plainly(plain, adamw(plain.parameters()), [batch, short], **options)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-9, atol=1e-9)


@pytest.mark.usefixtures("fine_tiles")
def test_a_short_batch_is_tiled_as_finely_as_the_full_one_was():
    """With 8 rows the activations are just large enough to be streamed, and with 7 just too small."""
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(2, 34), nn.GELU(), nn.Linear(34, 2))]
    batch = list(torch.randn(2, 8, 2, dtype=torch.float64))
    batches = [batch, [tensor[:7] for tensor in batch]]
    assert_same_training(nn.Sequential(*layers).double(), batches, budget="least", loss_fn=F.mse_loss)


def test_an_impossible_budget_is_refused_with_its_parts_and_remedies_before_anything_changes():
    model, batch = small_cnn()
    before, optimizer = copy.deepcopy(model.state_dict()), adamw(model.parameters())
    with pytest.raises(nntorch.BudgetError, match=r"(?s)smallest plan needs.*arena.*swap_dir.*smaller batch"):
        nntorch.TrainStep(model, optimizer, F.cross_entropy, budget="1MiB")(*batch)
    assert not optimizer.state
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_largest_batch_fits_and_one_more_does_not():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4096, 64), nn.ReLU(), nn.Linear(64, 4096))
        x = torch.empty(4, 4096)
    step = nntorch.TrainStep(model, adamw(model.parameters()), F.mse_loss, budget="200MiB")
    size = nntorch.largest_batch(step, x, x.clone())
    assert step.plan_for(*torch.empty(2, size, 4096, device="meta")).peak_bytes <= 200 * MIB
    with pytest.raises(nntorch.BudgetError):
        step.plan_for(*torch.empty(2, size + 1, 4096, device="meta"))


def test_a_tied_embeddings_gradient_and_the_logits_never_exist_whole():
    with torch.device("meta"):
        model, batch = build("lstm")
    plan = nntorch.TrainStep(model, adamw(model.parameters()), budget="min").plan_for(*batch)
    whole = [tensor for tensor in plan.tensors.values() if tensor.placements and 10000 in tensor.shape]
    assert [tensor.shape for tensor in whole] in ([], [(10000,)])
    assert plan.arena_bytes < plan.unplanned_bytes / 10


@pytest.mark.usefixtures("fine_tiles")
def test_swapped_training_evaluates_saves_and_resumes(tmp_path):
    model, batch = small_cnn()
    model[4].to(memory_format=torch.channels_last)
    plain = copy.deepcopy(model)
    step = assert_same_training(model, [batch] * 2, budget="least", swap_dir=tmp_path, loss_fn=F.cross_entropy)
    assert {"swap_out", "swap_in"} <= {each.added for each in step.plan.steps}
    assert model[4].weight.is_contiguous(memory_format=torch.channels_last)
    assert not os.listdir(tmp_path)

    torch.save([model.state_dict(), step.optimizer.state_dict()], tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_size < 3 * sum(weight.nbytes for weight in model.parameters()) + 32_000
    plain_optimizer = adamw(plain.parameters())
    step(*batch)
    for owners in ((model, step.optimizer), (plain, plain_optimizer)):
        for owner, state in zip(owners, torch.load(tmp_path / "saved", mmap=True), strict=True):
            owner.load_state_dict(state)
    torch.manual_seed(2)
    step(*batch)
    torch.manual_seed(2)
    train_plainly(plain, plain_optimizer, [batch], F.cross_entropy)
    torch.testing.assert_close(model.eval()(batch[0]), plain.eval()(batch[0]))


@pytest.mark.usefixtures("fine_tiles")
def test_the_swap_file_goes_with_the_last_tensor_in_it(tmp_path):
    def open_files():
        gc.collect()
        return [mapped for mapped in psutil.Process().memory_maps() if str(tmp_path) in mapped.path]

    model, batch = small_cnn()
    step = nntorch.TrainStep(model, adamw(model.parameters()), F.cross_entropy, swap_dir=tmp_path)
    step(*batch)
    assert open_files()
    del step, model
    assert not open_files()


@pytest.mark.usefixtures("fine_tiles")
def test_a_full_disk_is_an_error_before_training_and_loses_nothing(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model, batch = small_cnn()
    before = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(OSError, match=r"Could not reserve [\d,]+ bytes of swap"):
        nntorch.TrainStep(model, adamw(model.parameters()), F.cross_entropy, swap_dir=tmp_path)(*batch)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a folder in memory")
def test_a_swap_folder_in_memory_is_refused():
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="itself memory"):
        nntorch.TrainStep(model, adamw(model.parameters()), swap_dir="/dev/shm")
