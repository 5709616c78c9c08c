"""Train stock architectures through both interfaces and compare every number with plain PyTorch.

python -m benchmarks.sweep [PATTERN ...]    for example: 'timm:*' hf:t5
"""

import copy
import fnmatch
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import nntorch
from benchmarks.sweep_models import ARCHITECTURES

_STEPS = 2
#: A tensor may differ by this share of its norm, or by so many times what the last bit of the weights changes in it.
_TOLERANCE, _TIMES_ROUNDING = 1e-4, 20
#: A gradient that is zero but for rounding is measured against this share of a typical one.
_FLOOR = 1e-3

Numbers = dict[str, Tensor]
Trainer = Callable[[nn.Module, torch.optim.Optimizer], tuple[Callable[..., Tensor], nn.Module]]


def _loop(model: nn.Module, optimizer: torch.optim.Optimizer) -> tuple[Callable[..., Tensor], nn.Module]:
    def step(*batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, model


INTERFACES: dict[str, Trainer] = {
    "TrainStep": lambda model, optimizer: (nntorch.TrainStep(model, optimizer, budget="min", poison=True), model),
    "compile": lambda model, optimizer: _loop(nntorch.compile(model, poison=True), optimizer),
}


def _train(model: nn.Module, batch: Sequence[Tensor], trainer: Trainer) -> Numbers:
    """Momentum holds the sum of the gradients, which an update would round away."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9)
    step, evaluated = trainer(model.train(), optimizer)
    torch.manual_seed(1)
    numbers = {f"loss {n}": step(*(tensor.roll(n, -1) for tensor in batch)) for n in range(_STEPS)}
    with torch.no_grad():
        numbers["validation loss"] = evaluated.eval()(*batch)
    for name, weight in model.named_parameters():
        numbers[f"weight {name}"] = weight.detach()
        if weight in optimizer.state:
            numbers[f"gradient {name}"] = optimizer.state[weight]["momentum_buffer"]
    numbers |= {f"buffer {name}": buffer for name, buffer in model.named_buffers()}
    return numbers | {"next draw": torch.rand(4)}


def _jittered(model: nn.Module) -> nn.Module:
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1 + torch.randn_like(weight) * torch.finfo(weight.dtype).eps)
    return model


def _errors(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    sizes = {name: float(tensor.double().nan_to_num(0, 0, 0).norm()) for name, tensor in expected.items()}
    floors = {}
    for kind in {name.split()[0] for name in sizes}:
        alike = [size for name, size in sizes.items() if name.startswith(kind)]
        floors[kind] = _FLOOR * sum(alike) / len(alike) + 1e-30
    differences = ((name, (found[name].double() - t.double()).where(found[name] != t, 0)) for name, t in expected.items())
    return {name: float(d.norm()) / max(sizes[name], floors[name.split()[0]]) for name, d in differences}


def _verdict(train: Callable[[], Numbers], expected: Numbers, rounding: Mapping[str, float]) -> tuple[str, str]:
    try:
        found = train()
    except nntorch.TraceError as error:
        return "refused", str(error).splitlines()[0].rpartition("-packages/")[2]
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error} {' '.join(getattr(error, '__notes__', ()))}"[:600]
    if found.keys() != expected.keys():
        return "wrong", f"only one side has {sorted(found.keys() ^ expected.keys())[:3]}"
    errors = _errors(found, expected)
    for name, size in errors.items():
        if not size <= max(_TOLERANCE, _TIMES_ROUNDING * rounding[name]):
            return "wrong", f"{name} is off by {size:.1e}, and by {rounding[name]:.1e} from rounding"
    return "matches", f"{max(errors.values()):.0e}"


def check(name: str) -> dict[str, tuple[str, str]]:
    """For each interface: "matches", "refused", "failed" or "wrong", and a detail."""
    torch.manual_seed(0)
    model, batch = ARCHITECTURES[name]()
    fresh: Callable[[], Any] = partial(copy.deepcopy, model)
    expected = _train(fresh(), batch, _loop)
    rounding = _errors(_train(_jittered(fresh()), batch, _loop), expected)
    return {
        interface: _verdict(partial(_train, fresh(), batch, trainer), expected, rounding)
        for interface, trainer in INTERFACES.items()
    }


def main(patterns: Sequence[str]) -> int:
    warnings.simplefilter("ignore")
    names = [name for name in ARCHITECTURES if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or ["*"])]
    tally: Counter[str] = Counter()
    for name in names:
        start, verdicts = time.perf_counter(), check(name)
        outcomes = {outcome for outcome, _ in verdicts.values()}
        tally[next(outcome for outcome in ("wrong", "failed", "refused", "matches") if outcome in outcomes)] += 1
        details = "; ".join(f"{interface} {outcome} ({detail})" for interface, (outcome, detail) in verdicts.items())
        print(f"{name:36} {time.perf_counter() - start:4.0f} s  {details}", flush=True)
    print(f"{len(names)} architectures:", ", ".join(f"{count} {outcome}" for outcome, count in tally.most_common()))
    return int(bool(tally["wrong"] or tally["failed"] or tally["matches"] < 0.95 * len(names)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
