"""nntrainer's learning-rate schedules. Each is a function of the iteration, counted from 0 across epochs."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nntorch.layers.properties import NonNegative, Positive, PropertyError, Rate, whole

Iteration = Annotated[int, partial(whole, low=0, high=2**32 - 1)]


@dataclass(frozen=True)
class Constant:
    learning_rate: NonNegative

    def __call__(self, iteration: int) -> float:
        return self.learning_rate


@dataclass(frozen=True)
class Exponential:
    learning_rate: NonNegative
    decay_rate: Rate
    decay_steps: Positive

    def __call__(self, iteration: int) -> float:
        return self.learning_rate * self.decay_rate ** (iteration / self.decay_steps)


@dataclass(frozen=True)
class Step:
    """Each rate holds up to and including its `iteration`, and the last one for ever."""

    learning_rate: tuple[NonNegative, ...]
    iteration: tuple[Iteration, ...]

    def __post_init__(self) -> None:
        if len(self.learning_rate) != len(self.iteration) + 1 or list(self.iteration) != sorted(set(self.iteration)):
            raise PropertyError("iteration must rise, and learning_rate must have one more value than it.")

    def __call__(self, iteration: int) -> float:
        return self.learning_rate[bisect_left(self.iteration, iteration)]


@dataclass(frozen=True)
class Linear:
    max_learning_rate: NonNegative
    min_learning_rate: NonNegative
    decay_steps: Positive

    def remaining(self, iteration: int) -> float:
        """The share of the way from the lowest rate to the highest."""
        return max(0.0, 1 - iteration / self.decay_steps)

    def __call__(self, iteration: int) -> float:
        return self.min_learning_rate + (self.max_learning_rate - self.min_learning_rate) * self.remaining(iteration)


class Cosine(Linear):
    """It starts again every `decay_steps`."""

    def remaining(self, iteration: int) -> float:
        return (1 + math.cos(math.pi * (iteration % self.decay_steps) / self.decay_steps)) / 2


Schedule = Constant | Exponential | Step | Linear
SCHEDULES: dict[str, type[Schedule]] = {
    cls.__name__.lower(): cls for cls in (Constant, Exponential, Step, Linear, Cosine)
}


class Scheduler(LRScheduler):
    """Sets every group's rate from `schedule`. Call `step()` once after each batch."""

    def __init__(self, optimizer: Optimizer, schedule: Schedule) -> None:
        self.schedule = schedule
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        return [self.schedule(self.last_epoch)] * len(self.optimizer.param_groups)

    def state_dict(self) -> dict[str, Any]:
        return {"iteration": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["iteration"]
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate
