"""Trace forward, loss and backward into one program."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nntorch.errors import TraceError
from nntorch.trace.batch import Batch, take_apart
from nntorch.trace.tracing import Trace, Tracing, guarded_trace


def trace_step(
    model: nn.Module,
    loss_fn: Callable[..., Any] | None,
    weights: Sequence[Tensor],
    batch: Batch,
    *,
    scaled: bool = False,
    frugal: bool = False,
    accumulate: int = 1,
) -> Trace:
    """The gradients are those of `weights`, and of the inputs that require one, that the loss depends on.

    If `scaled`, the backward starts from a seed, the loss scale, and not from 1. `frugal` is for a step with a budget.
    The backward is that of the loss over `accumulate`, which a hook or a 16-bit type can tell from dividing afterwards.
    """
    if torch.is_inference_mode_enabled():
        raise TraceError("A training step cannot run under torch.inference_mode(). Call it outside.")
    shape = batch.shape

    def body(tracing: Tracing) -> Trace:
        recorder = tracing.recorder
        with torch.enable_grad(), tracing.recording():
            tensors, results = take_apart(step_results(step_forward(model, loss_fn, *shape.fill(tracing.inputs))))
            outputs = [recorder.ref(tensor) for tensor in tensors]
            seeds = [recorder.seed(tensors[0])] if scaled else []
            losses = [tensors[0] / accumulate if accumulate > 1 else tensors[0]]
            gradients = tracing.gradients(losses, seeds or [None], weights)
        return Trace(*tracing.parts(outputs, results, gradients), list(map(recorder.ref, seeds)))

    return guarded_trace(model, batch, [loss_fn], body, frugal)


def step_forward(
    model: nn.Module, loss_fn: Callable[..., Any] | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if loss_fn is None:
        return model(*args, **kwargs)
    if not args:
        raise TraceError("With a loss_fn, the last positional argument is the target, but there is none.")
    return loss_fn(model(*args[:-1], **kwargs), args[-1])


def step_results(returned: Any) -> Any:
    """What the step hands back: the loss, or a tuple that begins with it."""
    if isinstance(returned, Mapping):
        returned = returned.get("loss")
    returned = getattr(returned, "loss", returned)
    loss = returned[0] if isinstance(returned, tuple) and returned else returned
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(type(loss).__name__)
        raise TraceError(
            f"The loss must be a tensor with one element, but it is {found}. Pass a loss_fn, or have the model return "
            "the loss, a tuple that begins with it, or a mapping or object with `loss`."
        )
    if not loss.requires_grad:
        raise TraceError("The loss depends on nothing that requires a gradient. Check `requires_grad` and `detach`.")
    return returned
