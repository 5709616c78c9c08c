"""A second face of a module: the same class and state, with another forward."""

import inspect
import os
from functools import WRAPPER_ASSIGNMENTS, cache
from types import MethodType
from typing import Any, TypeVar

from torch import nn

from nntorch.budget import parse_budget
from nntorch.compiled.engine import Engine

M = TypeVar("M", bound=nn.Module)


def compile(
    model: M, *, budget: int | str | None = None, swap_dir: str | os.PathLike[str] | None = None, poison: bool = False
) -> M:
    """A module that shares everything with `model`, and runs its forward and backward from a plan.

    It is an instance of the model's class, with the same parameters, `state_dict` keys, attributes and methods.
    Its `plan` is the plan that ran last. `model` itself still runs as plain PyTorch.

    Args:
        budget: bytes, a size such as "1.5GiB", "min", or None for the leanest of the fastest plans. It covers the
            weights, one forward with its inputs and outputs, and every `.grad`, but not the optimizer's state.
        swap_dir: a folder on disk for weights and saved activations.
        poison: overwrite dead memory with NaN, which makes a fault in a plan or a kernel show.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"nntorch.compile takes an nn.Module, but got {type(model).__name__}. Wrap it in one.")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ValueError(
            "The model is a DistributedDataParallel, whose hooks a plan never runs. Compile first and wrap the result: "
            "DistributedDataParallel(nntorch.compile(model))."
        )
    if isinstance(vars(type(model)).get("forward"), _Forward):
        model = model._nntorch_engine.model  # type: ignore[assignment, union-attr]
    compiled = object.__new__(_compiled_class(type(model)))  # type: ignore[arg-type]
    object.__setattr__(compiled, "__dict__", vars(model))
    object.__setattr__(compiled, "_nntorch_engine", Engine(model, parse_budget(budget), swap_dir, poison))
    object.__setattr__(compiled, "_nntorch_forward", None)
    return compiled


def release(model: nn.Module) -> None:
    """Give back the arena of a compiled model until it is next called. Its plans stay."""
    engine: Any = model._nntorch_engine
    with engine.lock:
        engine.session.release()


class _Forward:
    """Trainers wrap `model.forward` and assign the result. That must not reach the dict, which the original shares."""

    def __init__(self, plain: Any) -> None:
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._nntorch_engine(args, kwargs)

        # Trainers choose a batch's columns by the signature. There is no `__wrapped__`, which they would unwrap.
        for name in WRAPPER_ASSIGNMENTS:
            if hasattr(plain, name):
                setattr(forward, name, getattr(plain, name))
        if inspect.isfunction(plain):
            forward.__signature__ = inspect.signature(plain)  # type: ignore[attr-defined]
        self._function = forward

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        return self._function if module is None else module._nntorch_forward or MethodType(self._function, module)

    def __set__(self, module: Any, forward: Any) -> None:
        object.__setattr__(module, "_nntorch_forward", forward)

    def __delete__(self, module: Any) -> None:
        self.__set__(module, None)


def _restored(model: nn.Module, options: dict[str, Any]) -> nn.Module:
    return compile(model, **options)


@cache
def _compiled_class(plain: Any) -> Any:
    def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        # A slice of a Sequential, or `from_pretrained`, makes another model, and that one has no plan.
        return plain(*args, **kwargs)

    def getattr_(self: Any, name: str) -> Any:
        try:
            return plain.__getattr__(self, name)
        except AttributeError:
            if name == "plan":
                return self._nntorch_engine.plan
            raise

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _restored, (self._nntorch_engine.model, self._nntorch_engine.options)

    namespace = {
        # Libraries save, look up and log a model by the name of its class.
        "__module__": plain.__module__,
        "__qualname__": plain.__qualname__,
        "__doc__": plain.__doc__,
        "__slots__": ("_nntorch_engine", "_nntorch_forward"),
        "__new__": new,
        "__getattr__": getattr_,
        "__reduce_ex__": reduce,
        "__deepcopy__": None,
        "forward": _Forward(inspect.getattr_static(plain, "forward")),
    }
    return type(plain)(plain.__name__, (plain,), namespace)
