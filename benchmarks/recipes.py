"""Ways to run one AdamW training step: PyTorch's, from the plainest to the most frugal, and nntorch's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Step = Callable[[], object]


@dataclass(frozen=True)
class Job:
    model: Any
    batch: tuple[Tensor, ...]
    budget: int | str | None
    swap_dir: str


@dataclass(frozen=True)
class Recipe:
    prepare: Callable[[Job], Step]
    environment: dict[str, str] = field(default_factory=dict)


def _loop(model: Any, batch: tuple[Tensor, ...], optimizer: torch.optim.Optimizer) -> None:
    model(*batch).backward()
    optimizer.step()
    optimizer.zero_grad()


def _fused_adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True)


def eager(job: Job) -> Step:
    """The usual loop, with every default."""
    return partial(_loop, job.model, job.batch, torch.optim.AdamW(job.model.parameters()))


def tuned(job: Job, wrap: Callable[[nn.Module], Any] = lambda model: model) -> Step:
    """Channels-last images and the fused optimizer."""
    inputs, *rest = job.batch
    if inputs.ndim == 4:
        job.model.to(memory_format=torch.channels_last)
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    return partial(_loop, wrap(job.model), (inputs, *rest), _fused_adamw(job.model))


def lean(job: Job) -> Step:
    """A checkpoint around each block, and each weight updated during the backward pass.

    This is a measure of memory only: the recomputation updates batch norm's statistics a second time.
    """
    _checkpoint_blocks(job.model)
    optimizers = {weight: torch.optim.AdamW([weight], fused=True) for weight in job.model.parameters()}

    def update(weight: Tensor) -> None:
        optimizers[weight].step()
        weight.grad = None

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(update)
    return lambda: job.model(*job.batch).backward()


# What a PyTorch user would pick by hand in torchvision and timm models.
_BLOCK_CLASSES = ("BasicBlock", "Block", "Bottleneck", "Conv2dNormActivation", "InvertedResidual", "MBConv")


def _checkpoint_blocks(model: nn.Module) -> None:
    pending: list[Any] = [model]
    while pending:
        module = pending.pop()
        starts_with_a_window = type(module) is nn.Sequential and hasattr(module[0], "kernel_size")
        if getattr(module, "supports_gradient_checkpointing", False):
            module.gradient_checkpointing_enable({"use_reentrant": False})
        elif starts_with_a_window or type(module).__name__ in _BLOCK_CLASSES:
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)
        else:
            pending += module.children()


def lean_compiled(job: Job) -> Step:
    """torch.compile, told to keep a tenth of the activations."""
    torch._functorch.config.activation_memory_budget = 0.1
    return partial(_loop, torch.compile(job.model), job.batch, _fused_adamw(job.model))


def planned(job: Job, **options: Any) -> Step:
    import nntorch

    step = nntorch.TrainStep(job.model, torch.optim.AdamW(job.model.parameters()), budget=job.budget, **options)
    return partial(step, *job.batch)


def planned_loop(job: Job) -> Step:
    """The usual loop around `nntorch.compile`."""
    import nntorch

    optimizer = torch.optim.AdamW(job.model.parameters())
    return partial(_loop, nntorch.compile(job.model, budget=job.budget), job.batch, optimizer)


# PyTorch's recipes get the allocator settings that suit them best. nntorch gets none.
_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}
_RETURN_FREED_MEMORY = {**_HUGE_PAGES, "MALLOC_MMAP_THRESHOLD_": str(2**20)}

RECIPES = {
    "eager": Recipe(eager),
    "tuned": Recipe(tuned, _HUGE_PAGES),
    "compiled": Recipe(partial(tuned, wrap=torch.compile), _HUGE_PAGES),
    "lean": Recipe(lean, _RETURN_FREED_MEMORY),
    "lean-compiled": Recipe(lean_compiled, _RETURN_FREED_MEMORY),
    "nntorch": Recipe(planned),
    "nntorch-swap": Recipe(lambda job: planned(job, swap_dir=job.swap_dir)),
    "nntorch-loop": Recipe(planned_loop),
}
