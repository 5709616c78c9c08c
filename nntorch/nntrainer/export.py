"""`save_ini`: a Network as an nntrainer model file, whose weights are in the same order as the network's."""

import configparser
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor
from torch.optim import Optimizer

from nntorch.errors import GraphError
from nntorch.files import PathLike, replacing
from nntorch.layers import LAYERS, Loss
from nntorch.layers import properties as props
from nntorch.layers.shape import Reshape
from nntorch.network import LayerNode, Network
from nntorch.network.shapes import probe, slot_read
from nntorch.network.spec import Connection, NodeSpec
from nntorch.network.unrolling import renamed_sources
from nntorch.nntrainer.ini import RESERVED
from nntorch.nntrainer.optimizers import optimizer_keys
from nntorch.nntrainer.schedules import Scheduler

Shape = tuple[int, ...]


def _empty(shapes: list[Shape] | tuple[Shape, ...], batch: int) -> tuple[Tensor, ...]:
    return tuple(torch.empty(batch, *shape, device="meta") for shape in shapes)


def _require_expressible(node: LayerNode) -> None:
    layer, cause = node.layer, None
    if LAYERS.get(layer.type_name) is not type(layer):
        cause = "it is a wrapped module or a layer that is not registered"
    elif ignored := props.changed(layer).keys() & set(layer.ignored_in_ini):
        cause = f"nntrainer would ignore its {', '.join(sorted(ignored))}"
    elif any(len(shape) > 3 - node.spec.distribute + layer.four_axes for shape in node.input_shapes):
        cause = "an input has more axes than nntrainer's tensors"
    elif any(len(shape) > 3 for shape in node.output_shapes):
        cause = "an output has more axes than nntrainer's tensors"
    elif isinstance(layer, Loss) and len(set(node.input_shapes)) > 1:
        cause = "its label is class indices; add a one_hot node"
    if cause:
        raise GraphError(f"Node {node.spec} cannot be written to an INI file: {cause}.")


def _with_four_axes(network: Network) -> Iterator[NodeSpec]:
    """The same computation on tensors of four axes, with a reshape wherever two layers pad a shape differently."""
    batch, converted = network.network_spec.batch_size or 2, {}
    outputs: dict[str, list[Shape]] = {}
    for node in network.execution_order:
        spec, shapes = node.spec, node.input_shapes
        rows = [shape[1:] for shape in shapes] if spec.distribute else shapes
        layer = replace(node.layer.with_four_axes(*_empty(rows, batch)), four_axes=True)
        wanted = [(1, *shape) if spec.distribute else layer.four_axis_shape(shape) for shape in shapes]
        sources, reshapes = list(spec.input_layers), []
        for slot, source in enumerate(spec.input_layers):
            if outputs[source.node][slot_read(source, network[source.node].spec)] != wanted[slot]:
                name = f"{spec.id}/reshape_input{slot}"
                reshapes.append(NodeSpec(layer=Reshape(target_shape=wanted[slot]), name=name, input_layers=(source,)))
                sources[slot] = Connection(name)
        fed = tuple(wanted) if wanted and not sources else None
        spec = replace(spec, layer=layer, input_layers=tuple(sources), input_shape=fed)
        try:
            outputs[spec.id] = [tuple(y.shape[1:]) for y in probe(spec, _empty(wanted, batch), batch).outputs]
        except ValueError as error:
            raise GraphError(f"Node {spec} cannot be written to an INI file: with four axes, {error}.") from None
        converted[spec.id] = [*reshapes, spec]
    return (spec for node in network for spec in converted[node.spec.id])


def _section_names(specs: list[NodeSpec]) -> dict[str, str]:
    """Names in nntrainer's alphabet, distinct even though case is lost."""
    names, taken = {}, set(RESERVED)
    for spec in specs:
        name = re.sub(r"[^-a-z0-9_./]", "_", spec.id.lower())
        while name in taken:
            name += "_"
        taken.add(name)
        names[spec.id] = name
    return names


def _is_shape(hint: Any) -> bool:
    return getattr(hint, "func", hint) is props.shape or any(map(_is_shape, get_args(hint)))


def _text(value: Any, separator: str = ",") -> str:
    if isinstance(value, tuple | list) and not isinstance(value, Connection):
        return separator.join(_text(item, ":") for item in value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _layer_section(spec: NodeSpec, names: dict[str, str]) -> dict[str, Any]:
    sources = tuple(source._replace(node=names[source.node]) for source in spec.input_layers)
    spec = replace(renamed_sources(spec, names.__getitem__), input_layers=sources, name=None, include=(), exclude=())
    hints = props.hints(type(spec.layer))
    keys = {key: _text(value, ":") if _is_shape(hints.get(key)) else value for key, value in spec.properties().items()}
    return {"type": spec.layer.type_name, **keys}


def save_ini(
    network: Network,
    path: PathLike,
    optimizer: Optimizer | None = None,
    scheduler: Scheduler | None = None,
    epochs: int = 1,
) -> None:
    """Write the realized nodes, so activations, losses and unrolled copies each get a section.

    Shapes are padded to four axes. `save_bin` writes the weights that go with the file.
    """
    if network.partition:
        raise GraphError("An INI file has no connectors between ranks. Save the network without a process_group.")
    for node in network:
        _require_expressible(node)
    options = network.network_spec
    specs = [node.spec for node in network] if options.four_axes else list(_with_four_axes(network))
    names = _section_names(specs)
    model = {
        "type": "NeuralNetwork",
        "batch_size": network.batch_size,
        "epochs": epochs,
        "input_layers": [names[name] for name in dict.fromkeys(network.wiring.inputs)],
        "label_layers": [names[name] for name in network.wiring.labels],
        "loss_scale": options.loss_scale,
        "model_tensor_type": options.model_tensor_type.upper(),
    }
    sections = {"model": {key: value for key, value in model.items() if value}}
    if optimizer is not None:
        if (keys := optimizer_keys(optimizer)) is None:
            raise GraphError(f"nntrainer has no optimizer like this {type(optimizer).__name__}; leave it out.")
        # In a section of its own the rate is not rounded.
        schedule = {"type": "constant", "learning_rate": keys.pop("learning_rate")}
        if scheduler is not None:
            schedule = {"type": type(scheduler.schedule).__name__.lower(), **props.values(scheduler.schedule)}
        sections |= {"optimizer": keys, "LearningRateScheduler": schedule}
    sections |= {names[spec.id]: _layer_section(spec, names) for spec in specs}
    parser = configparser.RawConfigParser()
    parser.read_dict({name: {key: _text(value) for key, value in keys.items()} for name, keys in sections.items()})
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        parser.write(file)
