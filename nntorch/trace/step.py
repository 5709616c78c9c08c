"""Trace forward, loss and backward into one program."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from nntorch.errors import TraceError
from nntorch.guards import Guard, watch
from nntorch.program import Program, Ref, Storage
from nntorch.trace.batch import Batch, Shape, take_apart
from nntorch.trace.recorder import Recorder
from nntorch.trace.scopes import OUTSIDE, module_paths, tensor_names
from planner.records import GRAD

_requires_grad = attrgetter("requires_grad")


@dataclass
class Trace:
    """The program's outputs are the tensors of `results`, followed by the gradients."""

    program: Program
    results: Shape
    inputs: list[Ref]
    #: For each gradient: the weight that it belongs to, or the position of the input.
    owners: list[Tensor | int]
    #: The user's tensors that the step touches, as they were when it was traced.
    touched: list[tuple[Tensor, Ref]]
    guard: Guard = field(init=False)

    def __post_init__(self) -> None:
        self._tensors = [tensor for tensor, _ in self.touched]
        self._trainable = list(map(_requires_grad, self._tensors))

    def same_trainability(self) -> bool:
        return list(map(_requires_grad, self._tensors)) == self._trainable

    def still_describes(self) -> bool:
        """Whether the touched tensors, which may have other data by now, are laid out and aliased as they were."""
        owners: dict[int, Storage] = {}
        for tensor, ref in self.touched:
            storage = tensor.untyped_storage()
            same = Ref.of(tensor, ref.storage) == ref and (storage.nbytes(), tensor.device) == (
                ref.storage.nbytes,
                ref.device,
            )
            if not same or owners.setdefault(storage._cdata, ref.storage) is not ref.storage:
                return False
        return len(owners) == len(set(owners.values()))


def model_device(model: nn.Module, batch: Batch) -> torch.device:
    """Where the step runs. A model on the meta device is planned for the device of its batch, or for the CPU."""
    devices = (tensor.device for tensor in (*model.parameters(), *model.buffers(), *batch.tensors))
    return next((device for device in devices if device.type != "meta"), torch.device("cpu"))


def trace_step(model: nn.Module, loss_fn: Callable[..., Any] | None, weights: Sequence[Tensor], batch: Batch) -> Trace:
    """The gradients are those of `weights`, and of the inputs that require one, that the loss depends on."""
    if torch.is_inference_mode_enabled():
        raise TraceError("A training step cannot run under torch.inference_mode(). Call it outside.")
    shape, paths, names, device = batch.shape, module_paths(model), tensor_names(model), model_device(model, batch)

    def run() -> Trace:
        recorder = Recorder(device, has_values=not stand_ins and not any(t.is_meta for t in batch.tensors))
        inputs = [recorder.placeholder(t, "input").requires_grad_(t.requires_grad) for t in batch.tensors]
        input_refs = [recorder.ref(tensor) for tensor in inputs]
        owners: dict[Tensor | int, Tensor] = {w: stand_ins.get(w, w) for w in weights if w.requires_grad}
        owners |= {position: tensor for position, tensor in enumerate(inputs) if tensor.requires_grad}
        with torch.enable_grad(), recorder.recording(), recorder.scopes.following(paths):
            tensors, layout = take_apart(_results(_forward(model, loss_fn, *shape.fill(inputs))))
            outputs = [recorder.ref(tensor) for tensor in tensors]
            _refuse_outside_graphs(recorder)
            with recorder.scopes.backward(), torch.autocast(device.type, enabled=False), _without_hooks(weights):
                found = torch.autograd.grad(tensors[0], list(owners.values()), allow_unused=True) if owners else ()
            gradients = {owner: recorder.ref(g) for owner, g in zip(owners, found, strict=True) if g is not None}

        originals = {stand_in: tensor for tensor, stand_in in stand_ins.items()}
        touched = [(originals.get(tensor, tensor), recorder.ref(twin)) for tensor, twin in recorder.twins.values()]
        for _, ref in touched:
            ref.storage.tensor = originals.get(ref.storage.tensor, ref.storage.tensor)  # type: ignore[arg-type]
        named = {names[id(tensor)]: ref for tensor, ref in touched if id(tensor) in names}
        named |= {f"input{position}": ref for position, ref in enumerate(input_refs)}
        for number, (owner, ref) in enumerate(gradients.items()):
            name = f"input{owner}" if isinstance(owner, int) else names.get(id(owner), f"{OUTSIDE}:weight{number}")
            named[name + GRAD] = ref
        named |= recorder.scopes.names
        program = Program(recorder.calls, (*outputs, *gradients.values()), named, device)
        return Trace(program, layout, input_refs, list(gradients), touched)

    with _on_device(model, device) as stand_ins:
        trace, trace.guard = watch(run, (model, loss_fn, *shape.objects()))
    return trace


def _forward(
    model: nn.Module, loss_fn: Callable[..., Any] | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if loss_fn is None:
        return model(*args, **kwargs)
    if not args:
        raise TraceError("With a loss_fn, the last positional argument is the target, but there is none.")
    return loss_fn(model(*args[:-1], **kwargs), args[-1])


def _results(returned: Any) -> Any:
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


def _refuse_outside_graphs(recorder: Recorder) -> None:
    if any(tensor.grad_fn is not None for tensor, _ in recorder.twins.values()):
        raise TraceError(
            "The step reads a stored tensor that was computed from weights before it began. Compute it inside the "
            "forward, pass it as an argument, or detach it."
        )


@contextmanager
def _on_device(model: nn.Module, device: torch.device) -> Iterator[dict[Tensor, Tensor]]:
    """Stand in for tensors on the meta device, so that the model and torch take the real device's paths.

    The stand-ins all lie over one block that is never touched, so they take no memory.
    """
    absent = {path: tensor for path, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta}
    if not absent:
        yield {}
        return
    block = torch.UntypedStorage(max(tensor.untyped_storage().nbytes() for tensor in absent.values()), device=device)
    stand_ins = {}
    for tensor in absent.values():
        storage, blank = block[: tensor.untyped_storage().nbytes()], torch.empty(0, dtype=tensor.dtype, device=device)
        blank.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        stand_ins[tensor] = nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank
    with _reparametrize_module(model, {path: stand_ins[tensor] for path, tensor in absent.items()}, tie_weights=True):
        yield stand_ins


def has_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


@contextmanager
def _without_hooks(weights: Sequence[Tensor]) -> Iterator[None]:
    """Hooks on weights run on the real gradients at every step, so they must not see fake ones."""
    hooked = [(weight._backward_hooks, dict(weight._backward_hooks)) for weight in weights if weight._backward_hooks]
    for hooks, _ in hooked:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, saved in hooked:
            hooks.update(saved)
