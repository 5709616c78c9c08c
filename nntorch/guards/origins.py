"""Where the traced tensors that a forward stores come from, and the real values of those that need no batch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nntorch.guards.observer import unwatched
from nntorch.guards.values import is_traced

CONSTANT, WEIGHTS, BATCH = range(3)  # Random draws count as WEIGHTS: new at each step, but not from the batch.


@dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    results: list[Tensor]
    read: set[int]
    written: set[int]


class _Draws(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += torch.Tag.nondeterministic_seeded in func.tags
        return func(*args, **(kwargs or {}))


class Origins(TorchFunctionMode):
    """Sees torch's functions as the user calls them, where weights and buffers are still real tensors."""

    def __init__(self) -> None:
        super().__init__()
        self._draws = _Draws()
        self._levels: dict[int, int] = {}
        self._used: set[int] = set()
        self._updated: set[int] = set()  # The memory of real tensors that the run writes.
        self._calls: list[_Call] = []
        self._alive: list[Tensor] = []  # Keeps the keys unique.

    def record(self, run: Callable[[], object]) -> None:
        with self._draws, self:
            run()

    def level(self, tensor: Tensor) -> int:
        default = BATCH if is_traced(tensor) else WEIGHTS if tensor.requires_grad else CONSTANT
        return self._levels.get(_memory(tensor), default)

    def was_used(self, tensor: Tensor) -> bool:
        return id(tensor) in self._used

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = (args, kwargs or {})
        inputs = _tensors(arguments)
        versions, draws = [tensor._version for tensor in inputs], self._draws.count
        result = func(*args, **(kwargs or {}))
        self._note(func, arguments, _tensors(result), versions, self._draws.count > draws)
        return result

    @unwatched
    def _note(self, func: Any, arguments: Any, results: list[Tensor], versions: list[int], drew: bool) -> None:
        inputs = _tensors(arguments)
        name = getattr(func, "__name__", "")
        mutated = [tensor for tensor, version in zip(inputs, versions, strict=True) if tensor._version != version]
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            mutated += inputs[:1]  # A real tensor's version stands still while its fake twin is written.
        if not results and not mutated:
            return
        # `x.new_zeros(...)` and `table.to(x)` take only a dtype and a device from x.
        sources = inputs[1:] if name.startswith("new_") else inputs[:1] if name in ("to", "type_as") else inputs
        level = max([WEIGHTS if drew else CONSTANT, *map(self.level, sources)])
        self._alive += inputs + results
        self._used.update(map(id, sources))
        # Batch and instance norm write their running statistics without saying so.
        buffers = [tensor for tensor in sources if not is_traced(tensor) and not tensor.requires_grad]
        written = {_memory(tensor) for tensor in results + mutated}
        hidden = {_memory(tensor) for tensor in buffers if "norm" in name}
        self._updated |= hidden | {_memory(tensor) for tensor in mutated if not is_traced(tensor)}
        for key in written | hidden:
            self._levels[key] = max(level, self._levels.get(key, CONSTANT))
        if level == CONSTANT:
            self._calls.append(_Call(func, arguments, results, set(map(_memory, sources)), written))

    def is_steady(self, tensors: Iterable[Tensor]) -> bool:
        """True if these constants come from no buffer that the step updates."""
        return all(self._updated.isdisjoint(call.read) for call in self._calls_behind(tensors))

    def _calls_behind(self, tensors: Iterable[Tensor]) -> list[_Call]:
        needed, calls = set(map(_memory, tensors)), []
        for call in reversed(self._calls):
            if needed & call.written:
                calls.append(call)
                needed |= call.read
        return calls[::-1]

    def compute(self, wanted: Iterable[Tensor]) -> dict[int, Tensor]:
        """Real values for traced tensors of level CONSTANT, by their ids."""
        values: dict[int, Tensor] = {}

        def real(tensor: Tensor) -> Tensor:
            if id(tensor) not in values:
                values[id(tensor)] = stand_in(tensor) if is_traced(tensor) else tensor.clone()
            return values[id(tensor)]

        for call in self._calls_behind(wanted):
            args, kwargs = tree_map_only(Tensor, real, call.arguments)
            values.update(zip(map(id, call.results), _tensors(call.function(*args, **kwargs)), strict=True))
        return values


def stand_in(tensor: Tensor) -> Tensor:
    """A real tensor of the same layout. Its pages are never touched, so it takes no memory."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _memory(tensor: Tensor) -> int:
    """A key that a tensor shares with its views."""
    return tensor.untyped_storage()._cdata
