"""Batches whose shape changes at every step: time beside plain PyTorch, flat memory, and a budget that holds.

python -m benchmarks.shapes time [--budget 1GiB] [--steps 241]
python -m benchmarks.shapes memory [--budget 1GiB] [--steps 1000]
python -m benchmarks.shapes peak --budget 400MiB [--interface TrainStep] [--model convolutions] [--device cuda]
"""

import argparse
import copy
import itertools
import random
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch._dynamo  # Every optimizer imports it on first use, which is no part of a budget.
from torch import Tensor, nn

import nntorch
from benchmarks import workloads
from benchmarks.measure import MIB, _restart_high_water_mark, _status_mib
from nntorch.budget import parse_budget
from nntorch.runtime.process import resident_bytes

#: The targets: time over plain PyTorch's, and growth of the peak from the first quarter of the steps to the last.
_SLOWDOWN, _GROWTH = 1.2, 1.05
_LENGTHS, _WORDS = range(16, 257), 2000


class Loop:
    """The loop that most people write."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.optimizer = model, optimizer

    @property
    def plan(self) -> Any:
        return getattr(self.model, "plan", None)

    def __call__(self, *batch: Tensor) -> None:
        self.model(*batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


class Tagger(nn.Module):
    def __init__(self, width: int, body: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(_WORDS, width), body(width), nn.Linear(width, _WORDS))

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.net(tokens).flatten(0, 1), labels.flatten())


def _convolutions(width: int) -> nn.Module:
    """Takes the embeddings of a text for an image."""
    blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in [(1, 16), (16, 16), (16, 1)]]
    return nn.Sequential(nn.Unflatten(0, (-1, 1)), *itertools.chain(*blocks), nn.Flatten(0, 1))


def _gpt2(width: int, layers: int) -> nn.Module:
    sizes = {"n_embd": width, "n_layer": layers, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
    return workloads.decoder("gpt2", batch=1, length=1, vocab_size=_WORDS, **sizes)[0]


MODELS: dict[str, Callable[[], nn.Module]] = {
    "gpt2": partial(_gpt2, width=128, layers=2),
    "attention": partial(
        Tagger, 32, partial(nn.TransformerEncoderLayer, nhead=2, dim_feedforward=64, batch_first=True)
    ),
    "convolutions": partial(Tagger, 32, _convolutions),
}


def _step(interface: str, model: nn.Module, budget: str | None, kind: Any = torch.optim.AdamW) -> Any:
    optimizer = kind(model.parameters())
    if interface == "TrainStep":
        return nntorch.TrainStep(model, optimizer, budget=budget)
    return Loop(nntorch.compile(model, budget=budget) if interface == "compile" else model, optimizer)


def _texts(options: argparse.Namespace) -> Iterator[Tensor]:
    lengths = itertools.cycle(random.sample(_LENGTHS, len(_LENGTHS)))
    for length in itertools.islice(lengths, options.steps or len(_LENGTHS)):
        yield torch.randint(_WORDS, (8, length), device=options.device)


def epoch_time(options: argparse.Namespace) -> bool:
    """The three take turns on each batch, so that they share whatever else the machine is doing."""
    model = MODELS[options.model]().to(options.device)
    steps = {name: _step(name, copy.deepcopy(model), options.budget) for name in ("plain", "compile", "TrainStep")}
    seconds, planned = dict.fromkeys(steps, 0.0), dict.fromkeys(steps, 0)
    for tokens in _texts(options):
        for name, step in steps.items():
            start = time.perf_counter()
            step(tokens, tokens)
            torch.get_device_module(options.device).synchronize()
            seconds[name] += time.perf_counter() - start
            planned[name] += step.plan is not None
    for name, spent in seconds.items():
        print(f"{name:10} {spent:6.1f} s  {spent / seconds['plain']:.2f}x  {planned[name]} steps from a plan")
    return max(seconds.values()) <= _SLOWDOWN * seconds["plain"]


def flat_memory(options: argparse.Namespace) -> bool:
    step, resident = _step(options.interface, _gpt2(width=32, layers=1), options.budget), []
    count = options.steps or 1000
    for shape in random.sample(list(itertools.product(range(1, 6), _LENGTHS)), count):
        tokens = torch.randint(_WORDS, shape)
        step(tokens, tokens)
        resident.append(resident_bytes() / MIB)
    quarters = [max(resident[count * k // 4 : count * (k + 1) // 4]) for k in range(4)]
    print("most resident MiB in each quarter:", *(f"{mib:.0f}" for mib in quarters))
    return quarters[-1] <= _GROWTH * quarters[0]


def peak_memory(options: argparse.Namespace) -> bool:
    """With SGD, which has no state for the budget of `compile` to leave out."""
    budget = parse_budget(options.budget)
    if not isinstance(budget, int):
        raise SystemExit("Give a size with --budget.")
    MODELS[options.model]()  # Loads the model's libraries.
    on_cpu, start = options.device == "cpu", 0
    if on_cpu:
        _restart_high_water_mark()
        start = _status_mib("VmRSS")
    step = _step(options.interface, MODELS[options.model]().to(options.device), options.budget, torch.optim.SGD)
    plain = []
    for tokens in _texts(options):
        step(tokens, tokens)
        plain.append(step.plan is None)
    peak = _status_mib("VmHWM") - start if on_cpu else torch.cuda.max_memory_reserved() // MIB
    print(f"peak {peak} MiB of {budget // MIB} over {len(plain)} steps, {sum(plain)} of them plain")
    return peak * MIB <= budget


def main() -> int:
    measures = {"time": epoch_time, "memory": flat_memory, "peak": peak_memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=measures)
    parser.add_argument("--budget")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--model", choices=MODELS, default="gpt2")
    parser.add_argument("--interface", choices=["compile", "TrainStep"], default="compile")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    random.seed(0)
    return int(not measures[options.what](options))


if __name__ == "__main__":
    sys.exit(main())
