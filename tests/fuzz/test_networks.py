"""Generated graphs of LayerNodes, planned, against the same Network called directly."""

import math

import pytest
import torch
from fuzz.trials import assert_trains_alike, examples, tallied, trainings
from hypothesis import assume, given
from hypothesis import strategies as st

from nntorch import LayerNode, Network

ACTIVATIONS = st.sampled_from(["none", "relu", "tanh", "sigmoid", "softmax"])


def fully_connected(draw, shape, shapes):
    unit = draw(st.sampled_from([shape[-1], 16, 1, 24]))
    return {"unit": unit, "activation": draw(ACTIVATIONS)}, [(*shape[:-1], unit)]


def conv2d(draw, shape, shapes):
    filters, side = draw(st.sampled_from([shape[0], 6, 1])), draw(st.sampled_from([3, 1]))
    properties = {"filters": filters, "kernel_size": (side, side), "padding": "same", "activation": draw(ACTIVATIONS)}
    return properties, [(filters, *shape[1:])]


def pooling2d(draw, shape, shapes):
    window = tuple(min(size, 2) for size in shape[1:])
    pooled = (shape[0], *(size // side for size, side in zip(shape[1:], window, strict=True)))
    return {"pooling": draw(st.sampled_from(["max", "average"])), "pool_size": window, "stride": window}, [pooled]


def split(draw, shape, shapes):
    axis = draw(st.integers(0, len(shape) - 1))
    count = next(count for count in (2, 3, 1) if shape[axis] % count == 0)
    part = (*shape[:axis], shape[axis] // count, *shape[axis + 1 :])
    return {"axis": axis + 1, "split_number": count}, [part] * count


def recurrent(draw, shape, shapes):
    unit, every = draw(st.sampled_from([shape[-1], 8])), draw(st.booleans())
    return {"unit": unit, "return_sequences": every}, [(*shape[:every], unit)]


def _alike(draw, shape, shapes):
    return draw(st.sampled_from([name for name, other in shapes.items() if other == shape]))


def concat(draw, shape, shapes):
    return {"axis": 1, "other": _alike(draw, shape, shapes)}, [(2 * shape[0], *shape[1:])]


#: From the shape of the input, and those of all outputs so far: a node's properties and the shapes of its outputs.
LAYERS = {
    "fully_connected": fully_connected,
    "conv2d": conv2d,
    "pooling2d": pooling2d,
    "lstm": recurrent,
    "gru": recurrent,
    "multi_head_attention": lambda draw, shape, shapes: ({"num_heads": 2 - shape[-1] % 2}, [shape]),
    "split": split,
    "concat": concat,
    "addition": lambda draw, shape, shapes: ({"other": _alike(draw, shape, shapes)}, [shape]),
    "multiply": lambda draw, shape, shapes: ({"other": _alike(draw, shape, shapes)}, [shape]),
    "batch_normalization": lambda draw, shape, shapes: ({"axis": draw(st.integers(1, len(shape)))}, [shape]),
    "layer_normalization": lambda draw, shape, shapes: ({"axis": draw(st.integers(1, len(shape)))}, [shape]),
    "dropout": lambda draw, shape, shapes: ({"dropout_rate": 0.3}, [shape]),
    "activation": lambda draw, shape, shapes: ({"activation": draw(ACTIVATIONS)}, [shape]),
    "flatten": lambda draw, shape, shapes: ({}, [(math.prod(shape),)]),
    "reshape": lambda draw, shape, shapes: ({"target_shape": shape[::-1]}, [shape[::-1]]),
}
WEIGHTED = ["fully_connected", "conv2d", "batch_normalization", "layer_normalization"]
RANKS = {"conv2d": 3, "pooling2d": 3, "lstm": 2, "gru": 2, "multi_head_attention": 2}
#: After a batch of this size come shorter ones, under the same budget.
SHORTER = {8: 7}
TREATMENTS = [{}, {}, {"clip_grad_by_norm": 0.05}, {"weight_decay": 0.1}, {"weight_regularizer": "l2norm"}]


@st.composite
def graphs(draw):
    """The nodes, as (layer, properties), with the shape of a sample and of its labels. Every end has a loss."""
    sample = draw(st.sampled_from([(4, 6, 6), (48,), (6, 16), (1, 8, 8), (1,)]))
    nodes, shapes, owners = [("input", {"name": "x", "input_shape": sample})], {"x": sample}, {}
    ends = {}
    for index in range(draw(st.integers(2, 10))):
        source = draw(st.just(list(shapes)[-1]) | st.sampled_from(list(shapes)))
        shape, name = shapes[source], f"n{index}"
        kinds = [kind for kind in (*WEIGHTED, *LAYERS) if len(shape) == RANKS.get(kind, len(shape))]
        kinds = [kind for kind in kinds if LAYERS[kind] is not recurrent or shape[0] <= 6]
        kind = draw(st.sampled_from(kinds)) if index else "fully_connected"
        properties, outputs = LAYERS[kind](draw, shape, shapes)
        inputs = [source, *([properties.pop("other")] if "other" in properties else [])]
        inputs *= 3 if kind == "multi_head_attention" else 1
        if kind in WEIGHTED or RANKS.get(kind) == 2:
            owner = owners.setdefault(repr((kind, shape, properties | {"activation": None})), name)
            if owner != name and draw(st.booleans()):
                properties["shared_from"] = owner
            elif owner != name:
                properties["trainable"] = draw(st.booleans())
        properties |= draw(st.sampled_from(TREATMENTS)) if kind in WEIGHTED[:2] else {}
        nodes.append((kind, {"name": name, "input_layers": inputs, **properties}))
        slots = [f"{name}({slot})" for slot in range(len(outputs))]
        shapes |= dict(zip(slots, outputs, strict=True))
        ends = {node: slot for node, slot in ends.items() if not any(i.startswith(f"{node}(") for i in inputs)}
        ends[name] = slots[-1]
    losses = [(draw(st.sampled_from(["mse", "cross_softmax", "cross_sigmoid"])), slot) for slot in ends.values()]
    # Declared in any order, a node may come before its inputs and before the source of its weights.
    nodes = [*draw(st.permutations(nodes)), *((kind, {"input_layers": [slot]}) for kind, slot in losses)]
    return nodes, [sample, *(shapes[slot] for _, slot in losses)]


@tallied
def check(folder, graph, size, training):
    nodes, shapes = graph

    def make_batches(count):
        torch.default_generator.manual_seed(0)
        sizes = [size, *[SHORTER.get(size, size)] * (count - 1)]
        return [[torch.rand(rows, *shape, dtype=torch.float64) for shape in shapes] for rows in sizes]

    if size in SHORTER and training.budget == "least":
        training = training._replace(budget=1.02)  # The manual asks for such a margin where shapes vary.
    torch.default_generator.manual_seed(0)
    network = Network([LayerNode(kind, **properties) for kind, properties in nodes]).double()
    assert_trains_alike(network, make_batches, training, folder)


@pytest.mark.usefixtures("fine_tiles")
@examples(15)
@given(graphs(), st.sampled_from([8, 5, 1, 12]), trainings)
def test_in_tiles(tmp_path, graph, size, training):
    assume(size > 1 or all(kind != "batch_normalization" for kind, _ in graph[0]))
    check(tmp_path, graph, size, training)
