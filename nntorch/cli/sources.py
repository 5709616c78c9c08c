"""Build a model from its name on the command line, on the default device, with random weights.

A source of models is one function in LIBRARIES.
"""

import inspect
import math
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._pytree import tree_map_only

import nntorch
from nntorch.cli.job import DEFAULT_BATCH_SIZE, Input, Job, check_size, example, with_loss

_TOKENS = 512


def load(name: str, inputs: Sequence[Input], batch_size: int | None) -> Job:
    prefix, _, rest = name.partition(":")
    path, _, function = name.rpartition(":")
    if prefix in LIBRARIES:
        return LIBRARIES[prefix](rest, inputs, batch_size)
    if path.endswith(".py"):
        return _from_python(Path(path), function, inputs, batch_size)
    if name.lower().endswith(".ini"):
        return _from_ini(name, inputs, batch_size)
    forms = ["FILE.ini", "FILE.py:function", *(f"{library}:NAME" for library in LIBRARIES)]
    raise ValueError(f"The model is {name!r}, but it must be one of {', '.join(forms)} or a saved plan, FILE.json.")


def _from_ini(path: str, inputs: Sequence[Input], batch_size: int | None) -> Job:
    if inputs:
        raise ValueError("An INI file states its own input shapes. Change input_shape there, and leave out --input.")
    loaded = nntorch.load_ini(path, process_group=torch.distributed.group.WORLD)
    return replace(_from_network(loaded.network, batch_size or loaded.batch_size), optimizer=loaded.optimizer)


def _from_network(network: nntorch.Network, batch_size: int) -> Job:
    check_size((batch_size, *max(network.input_shapes, key=math.prod)))
    job = Job(network, network.example_batch(batch_size))
    return job if network.wiring.losses else with_loss(job)


def _from_python(path: Path, function: str, inputs: Sequence[Input], batch_size: int | None) -> Job:
    """The function returns a model, `(model, batch)` or `(model, batch, loss_fn)`."""
    sys.path.insert(0, str(path.resolve().parent))  # As when the file is run, it can import its neighbours.
    # Whatever the file imports must not make its own tensors on the meta device.
    with torch.device("cpu"):
        defined = runpy.run_path(str(path.resolve()), run_name=path.stem)
    if not callable(defined.get(function)):
        raise ValueError(f"{path} defines no function or class named {function!r}.")
    built = _build(defined[function])
    model, batch, loss_fn, *extra = (*built, None, None) if isinstance(built, tuple) and built else (built, None, None)
    if not isinstance(model, nn.Module) or len(extra) > 2:
        raise ValueError(
            f"{function}() must return a model, (model, batch) or (model, batch, loss_fn), "
            f"but it returned a {type(built).__name__}."
        )
    model.train()
    if batch is None:
        if isinstance(model, nntorch.Network) and not inputs:
            return _from_network(model, batch_size or DEFAULT_BATCH_SIZE)
        return _fed(model, inputs, batch_size)
    if inputs:
        raise ValueError(f"{function}() returns its own batch, so leave out --input.")
    args = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
    job = Job(model, kwargs=batch, loss_fn=loss_fn) if isinstance(batch, dict) else Job(model, args, loss_fn=loss_fn)
    job = job if loss_fn else with_loss(job)
    return job.with_batch_size(batch_size) if batch_size else job


def _from_torchvision(name: str, inputs: Sequence[Input], batch_size: int | None) -> Job:
    models = _library("torchvision").models
    builder = models.get_model_builder(name)
    if ".detection." in builder.__module__:
        raise ValueError(f"{name} is a detector. Its shapes depend on its data, so its step cannot be planned.")
    # Segmenters download their backbone's weights unless told not to.
    no_weights = {key: None for key in inspect.signature(builder).parameters if key.startswith("weights")}
    side = getattr(models.get_model_weights(name).DEFAULT.transforms, "keywords", {}).get("crop_size", 224)
    default = [Input((3, side, side))] if isinstance(side, int) else []
    return _fed(_build(lambda: builder(**no_weights)), inputs or default, batch_size)


def _from_timm(name: str, inputs: Sequence[Input], batch_size: int | None) -> Job:
    timm = _library("timm")
    model = _build(lambda: timm.create_model(name, pretrained=False))
    return _fed(model, inputs or [Input(tuple(model.pretrained_cfg["input_size"]))], batch_size)


def _from_transformers(name: str, inputs: Sequence[Input], batch_size: int | None) -> Job:
    """Only config.json is read, from a folder or from the hub, and no code that it names is run."""
    transformers = _library("transformers")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config.use_cache = False
    kind = getattr(transformers, (config.architectures or ["AutoModelForCausalLM"])[0], None)
    if kind is transformers.AutoModelForCausalLM:
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise ValueError(f"transformers has no model for the architectures {config.architectures} of {name!r}.")
    model = _build(lambda: kind(config)).train()

    key = model.main_input_name
    if len(inputs) > 1:
        raise ValueError(f"A transformers model takes one --input, the shape of its {key}.")
    if key == "input_ids":
        longest = getattr(config, "max_position_embeddings", None) or _TOKENS
        spec = Input(inputs[0].shape if inputs else (min(longest, _TOKENS),), torch.int64)
    elif key == "pixel_values" and not inputs:
        side = getattr(config, "image_size", 224)
        spec = Input((getattr(config, "num_channels", 3), *([side, side] if isinstance(side, int) else side)))
    else:
        spec = _required(inputs)[0]
    batch = {key: example(spec, batch_size)}
    if "labels" in inspect.signature(model.forward).parameters:
        per_sample = kind.__name__.endswith("Classification") and "Token" not in kind.__name__
        labels = () if per_sample else spec.shape if key == "input_ids" else (_TOKENS // 4,)
        return Job(model, kwargs=batch | {"labels": example(Input(labels, torch.int64), batch_size)})
    return with_loss(Job(model, (batch[key],)))


LIBRARIES: dict[str, Callable[[str, Sequence[Input], int | None], Job]] = {
    "torchvision": _from_torchvision,
    "timm": _from_timm,
    "hf": _from_transformers,
}


def _library(name: str) -> Any:
    try:
        with torch.device("cpu"):
            return import_module(name)
    except ModuleNotFoundError as error:
        raise ValueError(f"This model needs {error.name}. Install it with `pip install {error.name}`.") from None


def _required(inputs: Sequence[Input]) -> Sequence[Input]:
    if not inputs:
        raise ValueError("The shape of this model's input is not known. Give it, as in --input 3x224x224.")
    return inputs


def _fed(model: nn.Module, inputs: Sequence[Input], batch_size: int | None) -> Job:
    return with_loss(Job(model, tuple(example(spec, batch_size) for spec in _required(inputs))))


def _build(make: Callable[[], Any]) -> Any:
    """Call a constructor. Some work out their sizes with tensors, whose values the meta device does not have."""
    try:
        return make()
    except RuntimeError as error:
        if torch.get_default_device().type != "meta" or "meta" not in str(error).lower():
            raise

    # Such a one runs on the CPU, and each weight goes to the meta device before anything is written to it.
    def to_meta(module: nn.Module, name: str, weight: nn.Parameter | None) -> Any:
        return None if weight is None or weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with torch.device("cpu"), register_module_parameter_registration_hook(to_meta):
        built = make()
    return tree_map_only((nn.Module, torch.Tensor), lambda part: part.to("meta"), built)
