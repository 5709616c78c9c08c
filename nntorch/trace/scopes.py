"""Which module and which line each op comes from, and the names of what modules return."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves

from nntorch.guards import unwatched, user_line
from nntorch.network.node import LayerNode
from nntorch.program import Origin, Ref
from nntorch.trace.autograd import current_node
from nntorch.trace.corrections import padding_to_zero
from planner.records import GRAD

#: The node of the model's own forward, and of whatever runs outside any module.
ROOT, OUTSIDE = "model", "loss"


class Scopes:
    def __init__(self, ref: Callable[[Tensor], Ref]) -> None:
        self.names: dict[str, Ref] = {}
        self._ref = ref
        self._stack = [OUTSIDE]
        #: Where the node that runs now was declared, for one that runs none of the user's lines.
        self._declared = ""
        self._entered: Counter[str] = Counter()
        #: By the sequence number of an autograd node, so that a backward op gets the origin of its forward.
        self._forward: dict[int, Origin] = {}
        self._backward = False
        self.segment = 0

    def origin(self) -> Origin:
        if self._backward:
            node = current_node()
            forward = self._forward.get(node._sequence_nr() if node else -1, Origin(OUTSIDE))
            return forward._replace(phase="calc_derivative", segment=self.segment)
        return self.note()

    def note(self) -> Origin:
        origin = Origin(self._stack[-1], user_line() or self._declared)
        self._forward.setdefault(torch._C._autograd._get_sequence_nr() - 1, origin)
        return origin

    @contextmanager
    def backward(self, segment: int) -> Iterator[None]:
        self._backward, self.segment = True, segment
        try:
            yield
        finally:
            self._backward = False

    def as_root(self, forward: Callable[[], Any]) -> Any:
        """Run the model's own `forward` method, which no module hook reports."""
        self._stack.append(ROOT)
        output = forward()
        unwatched(self._name_outputs)(self._stack.pop(), output)
        return output

    @contextmanager
    def following(self, paths: Mapping[int, str]) -> Iterator[None]:
        """Follow calls of the modules whose ids are in `paths`."""
        thread = threading.get_ident()

        @unwatched
        def enter(module: nn.Module, args: Any) -> None:
            if id(module) in paths and threading.get_ident() == thread:
                self._stack.append(paths[id(module)])
                self._declared = module.source_line if isinstance(module, LayerNode) else self._declared

        @unwatched
        def leave(module: nn.Module, args: Any, output: Any) -> Any:
            if threading.get_ident() != thread:
                return None
            if output is not None and (padding := padding_to_zero(module)) is not None:
                output = output.masked_fill(padding, 0)
            if id(module) in paths:
                self._name_outputs(self._stack.pop(), output)
                self._declared = "" if isinstance(module, LayerNode) else self._declared
            return output

        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
            yield

    def _name_outputs(self, node: str, output: Any) -> None:
        if self._backward:  # A checkpointed module runs again.
            return
        self._entered[node] += 1
        label = node if self._entered[node] == 1 else f"{node}#{self._entered[node]}"
        for index, tensor in enumerate(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)):
            name = f"{label}:output{index}"
            self.names[name] = self._ref(tensor)
            if tensor.grad_fn is not None:
                self._forward.setdefault(tensor.grad_fn._sequence_nr(), Origin(node, user_line()))
                # Held weakly: a cycle through an autograd node is never collected, and would keep the weights alive.
                hook = partial(Scopes._name_gradient, weakref.proxy(self), name, tensor.output_nr)
                tensor.grad_fn.register_prehook(hook)

    @unwatched
    def _name_gradient(self, name: str, position: int, gradients: tuple[Tensor | None, ...]) -> None:
        if (gradient := gradients[position]) is not None:
            self.names[name + GRAD] = self._ref(gradient)


def module_paths(model: nn.Module) -> dict[int, str]:
    return {id(module): path or ROOT for path, module in model.named_modules()}


def tensor_names(model: nn.Module) -> dict[int, str]:
    """`node:weight` for each parameter and buffer, by id. A shared one has the name under which it is first found."""
    names: dict[int, str] = {}
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        node, _, own = path.rpartition(".")
        names.setdefault(id(tensor), f"{node or ROOT}:{own}")
    return names
