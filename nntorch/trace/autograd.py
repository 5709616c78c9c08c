"""What nntorch needs to know of autograd and has no public way to ask."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_version = attrgetter("_version")
#: By the id of the buffer, since `swap_tensors` refuses a tensor that has a weak reference.
_SHADOWS: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
#: `torch.inference_mode()`, at a third of the cost.
inference_mode = partial(torch._C._InferenceMode, True)


def has_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


@contextmanager
def without_hooks(weights: Sequence[Tensor]) -> Iterator[None]:
    """Hooks on the user's tensors run on the real gradients at every step, so they must not see fake ones."""
    real = (weight for weight in weights if not isinstance(weight, torch._subclasses.FakeTensor))
    hooked = [(weight._backward_hooks, dict(weight._backward_hooks)) for weight in real if weight._backward_hooks]
    for hooks, _ in hooked:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, saved in hooked:
            hooks.update(saved)


@contextmanager
def without_packing() -> Iterator[None]:
    """A checkpoint or an offloading context around the call must not be handed fake tensors to keep."""
    engine, suspended = torch._C._autograd, []
    while (hooks := engine._top_saved_tensors_default_hooks(True)) is not None:
        suspended.append(hooks)
        engine._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(suspended):
            engine._push_saved_tensors_default_hooks(*hooks)


def watcher(tensor: Tensor) -> Callable[[], bool]:
    """Tells whether the user has since asked to see the tensor's gradient, and does not keep the tensor alive."""
    tensor.register_hook(id).remove()
    hooks, alive = tensor._backward_hooks, weakref.ref(tensor)
    return lambda: bool(hooks) or getattr(alive(), "retains_grad", False)


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Counts that go up when a tensor is written in place. Tensors made under inference mode have none."""
    try:
        return list(map(_version, tensors))
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def shadow(buffer: Tensor) -> Tensor:
    """A tensor whose version counts the changes to `buffer` that autograd is not told of. Keep both or neither."""
    with torch.inference_mode(False):
        return _SHADOWS.setdefault(id(buffer), torch.empty(0))


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python around it, which only serves torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def current_node() -> Any:
    return torch._C._current_autograd_node()


def keeps_graph() -> bool:
    """Whether the running backward was given `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def hold_until_backward(outputs: Sequence[Tensor], thing: object) -> None:
    """Keep `thing` alive until a backward frees the graph of the outputs, or nothing refers to that graph any more."""
    held = [thing]
    for output in outputs:
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(lambda _: None if keeps_graph() else held.clear())


def accumulates(node: Any) -> bool:
    """Whether the running backward adds to the `.grad` of the leaf that has this node."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # torch.autograd.grad is going to return that gradient.
        return False


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def reaching(outputs: Sequence[Tensor]) -> dict[Any, int]:
    """For each node of the graph, the outputs whose gradients pass through it, as a set of bits."""
    reach: dict[Any, int] = {}
    for position, output in enumerate(outputs):
        stack = [output.grad_fn]
        while stack:
            if (node := stack.pop()) is not None and not reach.get(node, 0) >> position & 1:
                reach[node] = reach.get(node, 0) | 1 << position
                stack += (following for following, _ in node.next_functions)
    return reach


def derived_from(outputs: Sequence[Tensor], reach: dict[Any, int]) -> dict[int, int]:
    """For each output that others are computed from, by position: those others, as a set of bits."""
    positions = {(output.grad_fn, output.output_nr): position for position, output in enumerate(outputs)}
    derived: dict[int, int] = {}
    for node, bits in reach.items():
        for position in (positions[edge] for edge in node.next_functions if edge in positions):
            derived[position] = derived.get(position, 0) | bits
    return derived
