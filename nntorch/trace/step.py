"""Trace forward, loss and backward into one program."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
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
    shape, paths, names = batch.shape, module_paths(model), tensor_names(model)

    def run() -> Trace:
        recorder = Recorder(model_device(model, batch))
        inputs = [recorder.placeholder(t, "input").requires_grad_(t.requires_grad) for t in batch.tensors]
        input_refs = [recorder.ref(tensor) for tensor in inputs]
        with _on_device(model, recorder) as stand_ins, _without_hooks(weights):
            owners: dict[Tensor | int, Tensor] = {w: stand_ins.get(id(w), w) for w in weights if w.requires_grad}
            owners |= {position: tensor for position, tensor in enumerate(inputs) if tensor.requires_grad}
            with torch.enable_grad(), recorder.recording(), recorder.scopes.following(paths):
                results = _results(_forward(model, loss_fn, *shape.fill(inputs)))
                tensors, layout = take_apart(results)
                outputs = [recorder.ref(tensor) for tensor in tensors]
                _refuse_outside_graphs(recorder)
                with recorder.scopes.backward(), torch.autocast(recorder.device.type, enabled=False):
                    found = torch.autograd.grad(tensors[0], list(owners.values()), allow_unused=True)
                gradients = {owner: recorder.ref(g) for owner, g in zip(owners, found, strict=True) if g is not None}

        touched = [(tensor, recorder.ref(twin)) for tensor, twin in recorder.twins.values()]
        named = {names[id(tensor)]: ref for tensor, ref in touched if id(tensor) in names}
        named |= {f"input{position}": ref for position, ref in enumerate(input_refs)}
        for number, (owner, ref) in enumerate(gradients.items()):
            name = f"input{owner}" if isinstance(owner, int) else names.get(id(owner), f"{OUTSIDE}:weight{number}")
            named[name + GRAD] = ref
        named |= recorder.scopes.names
        program = Program(recorder.calls, (*outputs, *gradients.values()), named, recorder.device)
        return Trace(program, layout, input_refs, list(gradients), touched)

    if torch.is_inference_mode_enabled():
        raise TraceError("A training step cannot run under torch.inference_mode(). Call it outside.")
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
def _on_device(model: nn.Module, recorder: Recorder) -> Iterator[dict[int, Tensor]]:
    """Stand fake tensors in for those on the meta device, so that the model and torch pick the real device's paths."""
    stand_ins: dict[int, Tensor] = {}
    by_path = {}
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta:
            by_path[path] = stand_ins[id(tensor)] = recorder.twin(tensor).requires_grad_(tensor.requires_grad)
    with ExitStack() as stack:
        if by_path:
            stack.enter_context(_reparametrize_module(model, by_path, tie_weights=True))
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
