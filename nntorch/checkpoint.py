"""Checkpoints: safetensors files that hold a model, and optionally all that resuming its training needs.

The model's tensors have their `state_dict` keys. Everything else is JSON in the metadata, with its tensors under keys
that begin with "training:". Loading never runs code, and checks every name and shape before it changes anything.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nntorch.files import PathLike, replacing
from nntorch.layers.part import WHOLE, Part
from nntorch.network.node import SCALE, LayerNode
from nntorch.partition.held import held_by
from nntorch.partition.saving import write_whole

FORMAT_VERSION = 1
VERSION_KEY, STATE_KEY, TRAINING = "nntorch_checkpoint", "state", "training:"
#: The pages of a mapped file stay resident until it is closed, so it is reopened after this many bytes.
_REMAP_BYTES = 16 << 20
#: What torch and this module raise when metadata does not have the form that was written.
_DAMAGE = (LookupError, TypeError, ValueError, AttributeError, RuntimeError, SafetensorError)


class CheckpointError(ValueError):
    """The file is damaged, too new, or for another model. Nothing was loaded."""


@dataclass(frozen=True)
class LoadReport:
    #: The file that each of the model's tensors came from.
    loaded: dict[str, Path]
    #: The model's tensors that no file has.
    missing: list[str]
    #: Names in the files that the model does not have.
    unused: list[str]


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON, with its tensors moved to `tensors`."""
    if isinstance(value, Tensor):
        key = f"{TRAINING}{len(tensors)}"
        tensors[key] = value
        return {"tensor": key}
    if isinstance(value, Mapping):
        return {"dict": [[key, _encode(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_encode(item, tensors) for item in value]}
    return value


def _decode(value: Any, tensor: Callable[[str], Any]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensor(content)
    if kind == "dict":
        return {key: _decode(item, tensor) for key, item in content}
    return {"list": list, "tuple": tuple}[kind](_decode(item, tensor) for item in content)


def _aliases(model: nn.Module) -> list[tuple[Tensor, list[str]]]:
    """Each tensor of the model with its keys. A tied weight has several."""
    found: dict[int, tuple[Tensor, list[str]]] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        found.setdefault(id(tensor), (tensor, []))[1].append(key)
    return list(found.values())


def _parts(model: nn.Module) -> dict[int, Part]:
    """By the id of each tensor that a partitioned model holds only a part of."""
    return held.parts if (held := held_by(model)) else {}


def _whole_shape(tensor: Tensor, parts: Mapping[int, Part]) -> tuple[int, ...]:
    return parts.get(id(tensor), WHOLE).whole_shape(tensor.shape)


def _optimizes(optimizer: Optimizer, parts: Mapping[int, Part]) -> list[Any]:
    shapes = [[list(_whole_shape(weight, parts)) for weight in group["params"]] for group in optimizer.param_groups]
    return [type(optimizer).__name__, shapes]


def _state_in_parts(
    optimizer: Optimizer, saved: Mapping[str, Any], parts: Mapping[int, Part]
) -> Iterator[tuple[Any, Tensor, Part]]:
    """Each value of a `state_dict` of the optimizer that belongs to a part of a weight, with that weight and part."""
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    for number, weight in zip(numbers, (w for group in optimizer.param_groups for w in group["params"]), strict=True):
        if id(weight) in parts:
            yield from ((value, weight, parts[id(weight)]) for value in saved["state"].get(number, {}).values())


def _cannot_divide(optimizer: Optimizer) -> CheckpointError:
    return CheckpointError(
        f"{type(optimizer).__name__} has state that is not shaped like its weight, so it cannot be divided with it. "
        "Leave the optimizer out."
    )


def save_checkpoint(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | None = None,
    progress: Mapping[str, Any] | None = None,
) -> None:
    """Write atomically. With an optimizer, the random state is saved too. `progress` is the caller's own numbers.

    All ranks of a partitioned network call it, and rank 0 writes what the whole network would.
    """
    state: dict[str, Any] = {"progress": progress or {}}
    parts = _parts(model)
    if optimizer is not None:
        state["optimizer"] = optimizer.state_dict()
        state["optimizes"] = _optimizes(optimizer, parts)
        for value, weight, part in _state_in_parts(optimizer, state["optimizer"], parts):
            if isinstance(value, Tensor) and value.ndim:
                if value.shape != weight.shape:
                    raise _cannot_divide(optimizer)
                parts[id(value)] = part
        state["random"] = torch.get_rng_state()
        state["cuda_random"] = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    if scheduler is not None:
        state["scheduler"] = scheduler.state_dict()
    tensors = {keys[0]: tensor for tensor, keys in _aliases(model)}
    metadata = {"format": "pt", VERSION_KEY: str(FORMAT_VERSION), STATE_KEY: json.dumps(_encode(state, tensors))}
    if held := held_by(model):
        write_whole(held.team, tensors, parts, Path(path), lambda whole: _write(path, whole, metadata))
    else:
        _write(path, tensors, metadata)


def _write(path: PathLike, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    with replacing(path) as partial:
        try:
            save_file({key: tensor.detach().contiguous() for key, tensor in tensors.items()}, partial, metadata)
        except SafetensorError as error:
            raise OSError(f"Could not write {path}: {error}. Any earlier file there is unchanged.") from error


def _header(path: Path) -> tuple[dict[str, tuple[tuple[int, ...], bool]], dict[str, str]]:
    """Each tensor's shape and whether it is floating, and the metadata."""
    try:
        with safe_open(path, "pt") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (it is not a mapping)
            found = {key: (tuple(one.get_shape()), "F" in one.get_dtype()) for key, one in slices.items()}
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise CheckpointError(f"{path} is truncated, or is not a safetensors file: {error}.") from None
    if (version := metadata.get(VERSION_KEY, str(FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise CheckpointError(f"{path} has the format version {version}; this nntorch reads {FORMAT_VERSION}.")
    return found, metadata


def _read(path: Path, keys: Iterable[str]) -> Iterator[Tensor]:
    waiting = list(keys)[::-1]
    while waiting:
        with safe_open(path, "pt") as file:
            mapped = 0
            while waiting and mapped < _REMAP_BYTES:
                tensor = file.get_tensor(waiting.pop())
                mapped += tensor.nbytes
                yield tensor


def _match(model: nn.Module, paths: list[Path]) -> tuple[LoadReport, Callable[[], None]]:
    """What loading would do, and a function that does it."""
    # A network's first unrolled copy holds what the same network has without unrolling.
    targets = {key.removeprefix("0#"): (tensor, keys[0]) for tensor, keys in _aliases(model) for key in keys}
    chosen: dict[str, tuple[Path, str, Tensor, bool]] = {}
    unused: dict[str, None] = {}
    parts = _parts(model)
    for path in paths:
        for key, (shape, floating) in _header(path)[0].items():
            if key.removeprefix("0#") not in targets:
                unused |= {} if key.startswith(TRAINING) else {key: None}
                continue
            tensor, name = targets[key.removeprefix("0#")]
            quantizes = floating and not tensor.is_floating_point() and name.removeprefix("0#") + SCALE in targets
            if shape != (needed := _whole_shape(tensor, parts)):
                raise CheckpointError(f"{path} has {key} of the shape {shape}; the model's is {needed}.")
            if floating != tensor.is_floating_point() and not (quantizes or tensor.is_complex()):
                kind = "floating" if floating else "integer"
                raise CheckpointError(f"{path} has {kind} values for {key}; the model's is {tensor.dtype}.")
            if tensor.is_meta:
                raise CheckpointError(f"The model's {name} is on the meta device, which holds no values.")
            chosen[name] = path, key, tensor, quantizes
    derived = {name + SCALE: path for name, (path, _, _, quantizes) in chosen.items() if quantizes}
    loaded = {name: path for name, (path, *_) in chosen.items()} | derived

    @torch.no_grad()
    def load() -> None:
        for path in paths:
            own = {name: rest for name, (source, *rest) in chosen.items() if source == path and name not in derived}
            for name, values in zip(own, _read(path, (chosen[name][1] for name in own)), strict=True):
                _, _, tensor, quantizes = chosen[name]
                values = parts.get(id(tensor), WHOLE).of(values)
                holder, _, leaf = name.rpartition(".")
                if quantizes and isinstance(node := model.get_submodule(holder), LayerNode):
                    node.set_weights({leaf: values})
                else:
                    tensor.copy_(values)

    missing = list(dict.fromkeys(name for _, name in targets.values() if name not in loaded))
    return LoadReport(loaded, missing, list(unused)), load


def load_weights(model: nn.Module, *paths: PathLike) -> LoadReport:
    """Load tensors by name from checkpoints or other safetensors files. Where several have a name, the last wins."""
    report, load = _match(model, [Path(path) for path in paths])
    load()
    return report


def _state(path: Path, tensor: Callable[[str], Any]) -> dict[str, Any]:
    metadata = _header(path)[1]
    if VERSION_KEY not in metadata:
        raise CheckpointError(f"{path} holds only tensors, so training cannot resume from it; use load_weights.")
    try:
        state = dict(_decode(json.loads(metadata[STATE_KEY]), tensor))
        return state | {"progress": dict(state["progress"])}
    except _DAMAGE as error:
        raise CheckpointError(f"{path} has damaged metadata: {error!r}.") from None


def read_progress(path: PathLike) -> dict[str, Any]:
    """The `progress` that a checkpoint was saved with, without loading anything."""
    return _state(Path(path), str)["progress"]


class _Stored(str):
    """The key of a tensor that is not read yet."""


def _read_state(
    path: Path, keys: list[str], optimizer: Optimizer, saved: Mapping[str, Any], parts: Mapping[int, Part]
) -> dict[str, Tensor]:
    divided = {key: (w, part) for key, w, part in _state_in_parts(optimizer, saved, parts) if isinstance(key, _Stored)}
    tensors = {}
    for key, tensor in zip(keys, _read(path, keys), strict=True):
        if key in divided and tensor.ndim:
            weight, part = divided[_Stored(key)]
            if tensor.shape != part.whole_shape(weight.shape):
                raise _cannot_divide(optimizer)
            tensor = part.of(tensor)
        tensors[key] = tensor.clone(memory_format=torch.contiguous_format)
    return tensors


def load_checkpoint(
    path: PathLike, model: nn.Module, optimizer: Optimizer | None = None, scheduler: LRScheduler | None = None
) -> dict[str, Any]:
    """Restore what is given, and with an optimizer the random state. Returns the saved `progress`."""
    path = Path(path)
    report, load = _match(model, [path])
    if report.missing or report.unused:
        raise CheckpointError(
            f"{path} is for another model: it lacks {report.missing[:5]} and has {report.unused[:5]} besides. "
            "load_weights loads the names that match."
        )
    keys: list[str] = []

    def note(key: str) -> _Stored:
        keys.append(key)
        return _Stored(key)

    outline, parts = _state(path, note), _parts(model)
    for part, wanted in (("optimizer", optimizer), ("scheduler", scheduler)):
        if wanted is not None and part not in outline:
            raise CheckpointError(f"{path} was saved without the state of a {part}.")
    optimizes = outline.get("optimizes")
    if optimizer is not None and optimizes != _optimizes(optimizer, parts):
        saved = optimizes[0] if isinstance(optimizes, list) and optimizes else "damaged optimizer"
        raise CheckpointError(
            f"{path} has the state of a {saved}, which is not this {type(optimizer).__name__} or is over other weights."
        )
    try:
        tensors = _read_state(path, keys, optimizer, outline["optimizer"], parts) if optimizer else {}
        _restore(_state(path, tensors.get), optimizer, scheduler)
    except _DAMAGE as error:
        if isinstance(error, torch.OutOfMemoryError | CheckpointError):
            raise
        raise CheckpointError(f"{path} has damaged metadata: {error!r}.") from error
    load()
    return outline["progress"]


def _restore(state: Mapping[str, Any], optimizer: Optimizer | None, scheduler: LRScheduler | None) -> None:
    """All of it or nothing, since only loading shows whether torch accepts a state."""
    with ExitStack() as undo:
        if optimizer is not None:
            undo.callback(optimizer.load_state_dict, optimizer.state_dict())
            optimizer.load_state_dict(state["optimizer"])
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            torch.set_rng_state(state["random"])
            torch.cuda.set_rng_state_all(state["cuda_random"][: torch.cuda.device_count()])
        if scheduler is not None:
            undo.callback(scheduler.load_state_dict, scheduler.state_dict())
            scheduler.load_state_dict(state["scheduler"])
        undo.pop_all()


def reset_optimizer(optimizer: Optimizer, *modules: nn.Module) -> None:
    """Forget the optimizer's moments and step counts: for the weights of `modules`, such as nodes, or for all."""
    for weight in (
        [weight for module in modules for weight in module.parameters()] if modules else list(optimizer.state)
    ):
        optimizer.state.pop(weight, None)
