"""Batches whose shape changes at every step: time beside plain PyTorch, and whether resident memory stays flat.

python -m benchmarks.shapes time [--budget 1GiB] [--steps 241]
python -m benchmarks.shapes memory [--budget 1GiB] [--steps 1000]
"""

import argparse
import copy
import itertools
import random
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import nntorch
from benchmarks import workloads
from nntorch.runtime.process import resident_bytes

#: The targets: time over plain PyTorch's, and growth of the peak from the first quarter of the steps to the last.
_SLOWDOWN, _GROWTH = 1.2, 1.05
_LENGTHS, _WORDS = range(16, 257), 2000

Step = Callable[[Tensor, Tensor], object]


def _loop(model: nn.Module, optimizer: torch.optim.Optimizer, *batch: Tensor) -> None:
    model(*batch).backward()
    optimizer.step()
    optimizer.zero_grad()


def _step(interface: str, model: nn.Module, budget: str | None) -> Step:
    optimizer = torch.optim.AdamW(model.parameters())
    if interface == "TrainStep":
        return nntorch.TrainStep(model, optimizer, budget=budget)
    return partial(_loop, nntorch.compile(model, budget=budget) if interface == "compile" else model, optimizer)


def _gpt2(width: int, layers: int) -> nn.Module:
    sizes = {"n_embd": width, "n_layer": layers, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
    return workloads.decoder("gpt2", batch=1, length=1, vocab_size=_WORDS, **sizes)[0]


def epoch_time(budget: str | None, count: int) -> bool:
    """The three take turns on each batch, so that they share whatever else the machine is doing."""
    model = _gpt2(width=128, layers=2)
    steps = {name: _step(name, copy.deepcopy(model), budget) for name in ("plain", "compile", "TrainStep")}
    seconds = dict.fromkeys(steps, 0.0)
    for length in itertools.islice(itertools.cycle(random.sample(_LENGTHS, len(_LENGTHS))), count):
        tokens = torch.randint(_WORDS, (8, length))
        for name, step in steps.items():
            start = time.perf_counter()
            step(tokens, tokens)
            seconds[name] += time.perf_counter() - start
    for name, spent in seconds.items():
        print(f"{name:10} {spent:6.1f} s  {spent / seconds['plain']:.2f}x")
    return max(seconds.values()) <= _SLOWDOWN * seconds["plain"]


def flat_memory(budget: str | None, count: int) -> bool:
    step, resident = _step("compile", _gpt2(width=32, layers=1), budget), []
    for shape in random.sample(list(itertools.product(range(1, 6), _LENGTHS)), count):
        tokens = torch.randint(_WORDS, shape)
        step(tokens, tokens)
        resident.append(resident_bytes() / 2**20)
    quarters = [max(resident[count * k // 4 : count * (k + 1) // 4]) for k in range(4)]
    print("most resident MiB in each quarter:", *(f"{mib:.0f}" for mib in quarters))
    return quarters[-1] <= _GROWTH * quarters[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["time", "memory"])
    parser.add_argument("--budget")
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    random.seed(0)
    measure, count = (epoch_time, len(_LENGTHS)) if options.what == "time" else (flat_memory, 1000)
    return int(not measure(options.budget, options.steps or count))


if __name__ == "__main__":
    sys.exit(main())
