"""Trains an INI model on its data sets, so that a run resumed from any checkpoint ends with the same weights."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nntorch.checkpoint import CheckpointError, load_checkpoint, read_progress, save_checkpoint
from nntorch.compiled import compile, release
from nntorch.layers.losses import CrossSigmoid
from nntorch.network import Network
from nntorch.network.build import typical_tensor
from nntorch.nntrainer.dataset import DatFile
from nntorch.nntrainer.ini import IniModel
from nntorch.nntrainer.weight_file import load_bin, save_bin


class Samples(NamedTuple):
    """Some of the samples in a file."""

    file: DatFile
    indices: Sequence[int]


class Score(NamedTuple):
    loss: float
    #: None if the first output is a single number that is not a probability.
    accuracy: float | None


class Epoch(NamedTuple):
    number: int
    loss: float
    validation: Score | None


@dataclass
class Progress:
    #: Finished epochs, and finished steps of the next one with the sum of their losses.
    epoch: int = 0
    step: int = 0
    loss_sum: float = 0.0
    best_loss: float | None = None


class _Scored(nn.Module):
    """A batch's loss, and the share of its samples in which the first labelled output has the label's class."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network, wiring = network, network.wiring
        self.output = self.label = -1
        self.binary = False
        if name := next((name for name in wiring.outputs if name in wiring.labels), None):
            single = math.prod(network[name].output_shapes[0]) == 1
            self.binary = single and isinstance(network[name].layer, CrossSigmoid)
            if self.binary or not single:
                before = wiring.outputs[: wiring.outputs.index(name)]
                self.output = sum(len(network[other].output_shapes) for other in before)
                self.label = len(wiring.inputs) + wiring.labels.index(name)

    def forward(self, *batch: Tensor) -> tuple[Tensor, ...]:
        loss, *outputs = self.network.loss_and_outputs(*batch)
        if self.output < 0:
            return (loss,)
        y, label = outputs[self.output].flatten(1), batch[self.label].flatten(1)
        right = (y > 0.5) == (label > 0.5) if self.binary else y.argmax(1) == label.argmax(1)
        return loss, right.float().mean()


def hold_out(file: DatFile, share: float, seed: int) -> tuple[Samples, Samples]:
    """The samples to train on, and a random `share` of them kept apart for validation."""
    order, kept = np.random.default_rng(seed).permutation(len(file)), max(1, round(share * len(file)))
    return Samples(file, np.sort(order[kept:]).tolist()), Samples(file, np.sort(order[:kept]).tolist())


class Training:
    """One run. Each epoch's order depends only on the seed and the epoch's number."""

    def __init__(
        self,
        model: IniModel,
        train: Samples,
        valid: Samples | None,
        *,
        checkpoint: Path,
        seed: int = 0,
        budget: int | str | None = None,
        swap_dir: Path | None = None,
    ) -> None:
        self.model, self.train, self.valid = model, train, valid
        self.step = model.train_step(budget, swap_dir)
        self.checkpoint, self.seed = checkpoint, seed
        self.progress = Progress()
        self.steps_per_epoch = len(train.indices) // model.batch_size
        if not self.steps_per_epoch:
            raise ValueError(
                f"{train.file.path} gives {len(train.indices)} samples to train on, fewer than one batch of "
                f"{model.batch_size}. Lower the batch size."
            )
        for path in filter(None, (str(checkpoint), model.settings.save_path, model.settings.save_best_path)):
            if not os.access(Path(path).parent, os.W_OK):
                raise OSError(f"{path} cannot be written: its folder does not exist, or is read-only.")
        #: If not, as with centroid_knn on frozen layers, the forward pass is the whole step.
        self.trains_weights = any(weight.requires_grad for weight in model.network.parameters())
        self._device = typical_tensor(model.network).device
        self.plan = self.step.plan_for(*model.network.example_batch()) if self.trains_weights else None
        # Validation takes the place of the training arena, but the optimizer's state stays.
        limit = self.step.budget
        if isinstance(limit, int) and self.plan is not None:
            limit -= self.plan.parts.get("optimizer_state", 0)
        self._scored = compile(_Scored(model.network), budget=limit, swap_dir=model.swap_dir(swap_dir))
        self._saved_at = time.monotonic()

    @property
    def _identity(self) -> dict[str, int]:
        """What decides the batches."""
        return {"seed": self.seed, "batch size": self.model.batch_size, "number of samples": len(self.train.indices)}

    def resume(self) -> None:
        """Continue from the checkpoint."""
        saved = read_progress(self.checkpoint)
        for key, value in self._identity.items():
            if saved.get(key) != value:
                raise CheckpointError(f"{self.checkpoint} is from a run whose {key} was {saved.get(key)}, not {value}.")
        load_checkpoint(self.checkpoint, self.model.network, self.model.optimizer, self.model.scheduler)
        self.progress = Progress(**{key: saved[key] for key in asdict(self.progress)})

    def continue_from_bin(self, path: str) -> None:
        """nntrainer's `continue_train`: take the weights, the moments and the counters from a .bin file."""
        counters = load_bin(self.model.network, path, self.model.optimizer)
        assert self.model.scheduler is not None
        self.model.scheduler.load_state_dict({"iteration": counters.iteration})
        # A file that nntrainer saves after its last epoch counts one epoch more than it ran.
        self.progress.epoch = min(counters.epoch, math.ceil(counters.iteration / self.steps_per_epoch))

    def save(self) -> None:
        model = self.model
        progress = asdict(self.progress) | self._identity
        save_checkpoint(self.checkpoint, model.network, model.optimizer, model.scheduler, progress)
        self._saved_at = time.monotonic()

    def _batches(self, samples: Samples, order: Sequence[int], size: int) -> Iterator[list[Tensor]]:
        return ([part.to(self._device) for part in batch] for batch in samples.file.batches(size, order))

    @torch.no_grad()
    def evaluate(self, samples: Samples) -> Score:
        """The means over whole batches."""
        self._scored.eval()
        self.step.release()
        batches = self._batches(samples, samples.indices, min(self.model.batch_size, len(samples.indices)))
        loss, *accuracy = np.mean([[float(value) for value in self._scored(*batch)] for batch in batches], 0).tolist()
        release(self._scored)
        return Score(loss, accuracy[0] if accuracy else None)

    def steps(self, save_every: float) -> Iterator[float]:
        """Run the rest of the current epoch, yielding each loss. Saves after `save_every` seconds without a save."""
        progress, size = self.progress, self.model.batch_size
        order = np.random.default_rng([self.seed, progress.epoch + 1]).permutation(self.train.indices)
        self.model.network.train()
        assert self.model.scheduler is not None
        run = self.step if self.trains_weights else self.model.network
        for batch in self._batches(self.train, order[progress.step * size :].tolist(), size):
            if not math.isfinite(loss := float(run(*batch))):
                raise FloatingPointError(
                    f"The loss is {loss} at step {progress.step + 1} of epoch {progress.epoch + 1}, so this state is "
                    "not saved. Lower the learning rate, set clip_grad_by_norm, or look for NaN in the data."
                )
            if self.trains_weights:
                self.model.scheduler.step()
            progress.step, progress.loss_sum = progress.step + 1, progress.loss_sum + loss
            if time.monotonic() - self._saved_at >= save_every:
                self.save()
            yield loss

    def finish_epoch(self) -> Epoch:
        """Validate, and write the files. The checkpoint comes last, so a kill before it repeats all of this."""
        model, before = self.model, self.progress
        epoch = Epoch(before.epoch + 1, before.loss_sum / before.step, self.valid and self.evaluate(self.valid))
        self.progress = Progress(epoch.number, best_loss=before.best_loss)
        paths = [model.settings.save_path]
        if epoch.validation and (before.best_loss is None or epoch.validation.loss < before.best_loss):
            self.progress.best_loss = epoch.validation.loss
            paths.append(model.settings.save_best_path)
        assert model.scheduler is not None
        for path in filter(None, paths):
            optimizer = model.optimizer if model.optimizer_type == "adam" else None
            save_bin(model.network, path, optimizer, (epoch.number, model.scheduler.last_epoch))
        self.save()
        return epoch
