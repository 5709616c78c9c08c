"""Train stock architectures through both interfaces and compare every number with plain PyTorch.

python -m benchmarks.sweep [PATTERN ...]    for example: 'timm:*' hf:t5
"""

import copy
import fnmatch
import gc
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

import nntorch
from benchmarks.sweep_models import ARCHITECTURES

_STEPS = 2
#: The share of its norm by which a tensor may differ from plain PyTorch's.
_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-8}
#: Float64 decides where float32 is off by no more than rounding can explain: so many times what the last bit of the
#: weights changes, or what a gradient moves when one input of a ReLU falls on the other side of zero.
_TIMES_ROUNDING, _KINK = 20, 5e-2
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
    differences = (
        (name, (found[name].double() - t.double()).where(found[name] != t, 0)) for name, t in expected.items()
    )
    return {name: float(d.norm()) / max(sizes[name], floors[name.split()[0]]) for name, d in differences}


class _Case:
    """One model in one type, with what plain PyTorch makes of it."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        torch.manual_seed(0)
        model, batch = ARCHITECTURES[name]()
        self.model, self.batch = model.to(dtype), [t.to(dtype) if t.is_floating_point() else t for t in batch]
        gc.freeze()  # Or planning would spend seconds walking the libraries that the model has just imported.
        self.tolerance = _TOLERANCE[dtype]
        self.expected = _train(copy.deepcopy(self.model), self.batch, _loop)

    @cached_property
    def rounding(self) -> dict[str, float]:
        return _errors(_train(_jittered(copy.deepcopy(self.model)), self.batch, _loop), self.expected)

    def verdict(self, trainer: Trainer) -> tuple[str, str]:
        try:
            found = _train(copy.deepcopy(self.model), self.batch, trainer)
        except nntorch.TraceError as error:
            return "refused", str(error).splitlines()[0].rpartition("-packages/")[2]
        except Exception as error:
            return "failed", f"{type(error).__name__}: {error} {' '.join(getattr(error, '__notes__', ()))}"
        if found.keys() != self.expected.keys():
            return "wrong", f"only one side has {sorted(found.keys() ^ self.expected.keys())[:3]}"
        errors = _errors(found, self.expected)
        off = [name for name, error in errors.items() if not error <= self.tolerance]
        if not off:
            return "matches", f"{max(errors.values()):.0e}"
        kinks = {name: _KINK if name.startswith(("gradient", "weight")) else 0 for name in off}
        close = all(errors[name] <= max(kinks[name], _TIMES_ROUNDING * self.rounding[name]) for name in off)
        return "close" if close else "wrong", f"{off[0]} is off by {errors[off[0]]:.0e}"


def check(name: str) -> dict[str, tuple[str, str]]:
    """For each interface: "matches", "refused", "failed" or "wrong", and a detail."""
    single, double = _Case(name, torch.float32), None
    verdicts = {interface: single.verdict(trainer) for interface, trainer in INTERFACES.items()}
    for interface in [interface for interface, (outcome, _) in verdicts.items() if outcome == "close"]:
        double = double or _Case(name, torch.float64)
        outcome, detail = double.verdict(INTERFACES[interface])
        verdicts[interface] = "matches" if outcome == "matches" else "wrong", f"in float64, {detail}"
    return verdicts


def main(patterns: Sequence[str]) -> int:
    warnings.simplefilter("ignore")
    names = [name for name in ARCHITECTURES if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or ["*"])]
    tally: Counter[str] = Counter()
    for name in names:
        start, verdicts = time.perf_counter(), check(name)
        gc.unfreeze()
        outcomes = {outcome for outcome, _ in verdicts.values()}
        tally[next(outcome for outcome in ("wrong", "failed", "refused", "matches") if outcome in outcomes)] += 1
        details = "; ".join(f"{interface} {outcome} ({detail})" for interface, (outcome, detail) in verdicts.items())
        print(f"{name:36} {time.perf_counter() - start:4.0f} s  {details}", flush=True)
    print(f"{len(names)} architectures:", ", ".join(f"{count} {outcome}" for outcome, count in tally.most_common()))
    return int(bool(tally["wrong"] or tally["failed"] or tally["matches"] < 0.95 * len(names)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
