"""`Network.summary`: the nodes as a text table."""

import io
from collections.abc import Sequence
from typing import Literal, get_args

from humanfriendly import format_size
from rich import box
from rich.console import Console
from rich.table import Table

from nntorch.layers import properties as props
from nntorch.network.node import LayerNode
from nntorch.network.wiring import Wiring

Detail = Literal["connections", "shapes", "weights", "all"]


def execution_orders(nodes: Sequence[LayerNode]) -> list[tuple[int, int, int, int]]:
    """nntrainer's numbers for each node: forward, calc_gradient, calc_derivative and apply_gradient."""
    orders, step = [], len(nodes)
    for forward in reversed(range(len(nodes))):
        apart = nodes[forward].spec.trainable
        orders.append((forward, step, step + apart, step + 2 * apart))
        step += 1 + 2 * apart
    return orders[::-1]


def _weight(node: LayerNode, name: str) -> str:
    tensor, (holder, held) = node.stored(name), node.owner(name)
    state = f"= {holder.name}:{held}" if name in node.sources else "" if tensor.requires_grad else "not trained"
    return f"{name} {tuple(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')} {state}".strip()


def _divided(axis: int | None) -> str:
    return "whole" if axis is None else f"axis {axis}" if axis else "batch"


def _cells(node: LayerNode, orders: tuple[int, ...], dangled: set[str], batch: int) -> list[dict[str, str]]:
    """The cells that each level of detail adds."""
    shapes = (
        f"{(batch, *shape)}{' dangled' * (f'{node.name}({slot})' in dangled)}"
        for slot, shape in enumerate(node.output_shapes)
    )
    settings = node.get_properties(defaults=False) | props.values(node.layer)
    return [
        {"node": node.spec.id, "type": node.layer.type_name, "reads": "\n".join(map(str, node.spec.input_layers))},
        {
            "outputs": "\n".join(shapes),
            "parameters": f"{sum(weight.numel() for weight in node.parameters()):,}",
            "orders": " ".join(map(str, orders)),
            **({"divided": _divided(node.division.axis)} if node.division else {}),
        },
        {"weights": "\n".join(_weight(node, name) for name in node.weight_names())},
        {"properties": "\n".join(f"{k}={v}" for k, v in settings.items() if k not in ("name", "input_layers"))},
    ]


def summarize(nodes: Sequence[LayerNode], wiring: Wiring, batch: int, detail: Detail) -> str:
    if detail not in get_args(Detail):
        raise ValueError(f"detail is {detail!r}, but must be one of {', '.join(get_args(Detail))}.")
    level, dangled = get_args(Detail).index(detail), set(wiring.dangled)
    rows = [
        {key: text for cells in _cells(node, orders, dangled, batch)[: level + 1] for key, text in cells.items()}
        for node, orders in zip(nodes, execution_orders(nodes), strict=True)
    ]
    table = Table(*rows[0], box=box.MARKDOWN, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row.values())
    text = io.StringIO()
    Console(file=text, width=10_000, markup=False, emoji=False, color_system=None, force_jupyter=False).print(table)
    weights = {weight for node in nodes for weight in node.parameters()}
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    size = format_size(sum(weight.nbytes for weight in weights), binary=True)
    lines = [line.rstrip() for line in text.getvalue().splitlines()]
    lines += ["", f"{sum(weight.numel() for weight in weights):,} parameters ({size}), {trained:,} trained."]
    return "\n".join(lines + ["Orders: forward, calc_gradient, calc_derivative, apply_gradient."] * (level > 0))
