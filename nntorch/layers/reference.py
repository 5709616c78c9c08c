"""Writes the layer reference: `python -m nntorch.layers.reference > docs/layers.md`."""

import inspect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal, get_args, get_origin

import torch

from nntorch.layers import LAYERS, Example, Layer, Weighted
from nntorch.layers import properties as props
from nntorch.layers.activation import ACTIVATIONS
from nntorch.layers.base import MANY
from nntorch.layers.weight import INITIALIZERS
from nntorch.network import LayerNode, Network

INTRODUCTION = """\
# Layers

<!-- Generated: python -m nntorch.layers.reference > docs/layers.md -->

Each heading below is a type for `LayerNode(type, **properties)` and for `type =` in an INI file. The properties that
every node has are in [layernodes.md](layernodes.md). Shapes in the examples leave out the batch. Weights have torch's
layouts and are listed in the order of nntrainer's files.

- Activations: {activations}.
- Initializers: {initializers}. `none` gives zeros.
- `padding` is `valid`, `same`, one size, one size for each axis, or two for each axis (top, bottom, left, right).
  `same` gives ceil(size / stride) outputs and puts an odd cell last; `causal`, for `conv1d`, puts every cell first.
- `backbone_tflite` and `backbone_nnstreamer` are not supported; wrap an `nn.Module` instead.

## Weight properties

Layers that say so also take these. `l2norm` adds 0.5 * constant * sum(w ** 2) to the loss. A decay adds decay * w to
the gradient and nothing to the loss.

{weight_properties}"""


def _quoted(words: Iterable[Any]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _table(cls: type[Layer], keys: Iterable[str]) -> str:
    hints, defaults = props.hints(cls), props.defaults(cls)
    rows = [
        f"| `{key}` | {f'`{defaults[key]!r}`' if key in defaults else 'required'} "
        f"| {_quoted(get_args(hints[key]) if get_origin(hints[key]) is Literal else ())} |"
        for key in keys
    ]
    return "\n".join(["| Property | Default | Choices |", "|---|---|---|", *rows]) if rows else ""


def _example(name: str, example: Example) -> str:
    with torch.device("meta"):
        node = LayerNode(name, name="node", input_shape=example.shapes or None, **example.properties)
        node = Network([node])["node"]
    arguments = "".join(f", {key}={value!r}" for key, value in example.properties.items()).replace("'", '"')
    shapes = [", ".join(map(str, shapes)) or "nothing" for shapes in (node.input_shapes, node.output_shapes)]
    weights = ", ".join(f"{key} {weight.shape}" for key, weight in node.declared.items())
    lines = [f'LayerNode("{name}"{arguments})', f"# {shapes[0]} -> {shapes[1]}", *[f"# {weights}"] * bool(weights)]
    return "\n".join(["```python", *lines, "```"])


def _section(cls: type[Layer]) -> str:
    common = props.defaults(Weighted) if issubclass(cls, Weighted) else {}
    own = [key for key in props.hints(cls) if key not in common or props.defaults(cls)[key] != common[key]]
    fewest, most = cls.arity
    facts = [f"Inputs: {fewest}{'' if fewest == most else ' or more' if most == MANY else f' to {most}'}."]
    facts += ["Takes the [weight properties](#weight-properties)."] * bool(common)
    facts += [f"Also called `{alias}`." for alias, same in LAYERS.items() if same is cls and alias != cls.type_name]
    # Formulas hold asterisks, which Markdown would take for emphasis.
    text = inspect.cleandoc(cls.__doc__ or "").replace("*", r"\*")
    parts = [f"### {cls.type_name}", text, " ".join(facts), _table(cls, own), _example(cls.type_name, cls.examples[0])]
    return "\n\n".join(filter(None, parts))


def reference() -> str:
    families: dict[str, list[type[Layer]]] = defaultdict(list)
    for cls in dict.fromkeys(LAYERS.values()):
        if cls.__module__.startswith(f"{__package__}."):
            families[cls.__module__.rpartition(".")[2]].append(cls)
    parts = [
        INTRODUCTION.format(
            activations=_quoted(ACTIVATIONS),
            initializers=_quoted(INITIALIZERS),
            weight_properties=_table(Weighted, props.hints(Weighted)),
        )
    ]
    for family, classes in sorted(families.items()):
        parts += [f"## {family.capitalize()} layers".replace("Losses", "Loss"), *map(_section, classes)]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(reference())
