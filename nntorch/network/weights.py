"""Gives nodes their weights: new ones, those of another node, or those of another network."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from nntorch.errors import GraphError
from nntorch.layers import Loss
from nntorch.layers.external import Wrapped
from nntorch.layers.part import WHOLE
from nntorch.layers.properties import suggest
from nntorch.layers.quantized import Quantized
from nntorch.network.node import SCALE, LayerNode

Nodes = Mapping[str, LayerNode]


def _shapes(node: LayerNode) -> dict[str, tuple[int, ...]]:
    if isinstance(node.layer, Wrapped):
        return {name: tuple(tensor.shape) for name, tensor in node.layer.tensors().items()}
    return {name: weight.shape for name, weight in node.declared.items()}


def _kind(node: LayerNode) -> type:
    return type(node.layer.module if isinstance(node.layer, Wrapped) else node.layer)


def require_alike(node: LayerNode, source: LayerNode, doing: str) -> None:
    """Refuse what `node` is `doing` with `source` unless their weights match."""
    if _kind(node) is not _kind(source):
        raise GraphError(
            f"Node {node.spec} {doing} {source.spec}, but one is a {_kind(node).__name__} and the other a "
            f"{_kind(source).__name__}; they must be of one type. shared_weights ties single weights across types."
        )
    if _shapes(node) != _shapes(source):
        raise GraphError(
            f"Node {node.spec} {doing} {source.spec}, but needs the shapes {_shapes(node)} where that has "
            f"{_shapes(source)}."
        )


def require_same_parts(node: LayerNode, other: LayerNode) -> None:
    """Refuse to give `node` the tensors of `other`, from another network or build, unless both hold the same."""
    for name in node.declared.keys() & other.declared.keys():
        if node.part_of(name) != other.part_of(name):
            raise GraphError(
                f"Node {node.spec} would take over a {name} that is divided among the ranks in another way. "
                "Build a new Network, and move the weights with save_checkpoint and load_checkpoint."
            )


def _direct_sources(node: LayerNode, nodes: Nodes) -> dict[str, tuple[LayerNode, str]]:
    sources = {}
    # nntrainer asks a source to name itself when a sharer runs before it.
    if node.spec.shared_from not in (None, node.name):
        source = nodes[str(node.spec.shared_from)]
        require_alike(node, source, "shares from")
        sources = {name: (source, name) for name in node.weight_names()}
    for tie in node.spec.shared_weights:
        name, _, target = tie.partition("=")
        other, _, theirs = target.partition(":")
        doing = f"Node {node.spec} ties its {name!r} to {target!r}"
        if other not in nodes:
            raise GraphError(f"{doing}, but {other!r} is no node. {suggest(other, nodes)}")
        if isinstance(node.layer, Wrapped):
            raise GraphError(f"{doing}, but a wrapped module holds its own weights; tie in the other direction.")
        for holder, key in ((node, name), (nodes[other], theirs)):
            if key not in _shapes(holder):
                raise GraphError(f"{doing}, but {holder.name!r} has no {key!r}. {suggest(key, _shapes(holder))}")
        if (needed := _shapes(node)[name]) != (found := _shapes(nodes[other])[theirs]):
            raise GraphError(f"{doing}, but needs the shape {needed} where that has {found}.")
        sources[name] = (nodes[other], theirs)
    return sources


def resolve_sharing(nodes: Nodes) -> None:
    """Point each shared weight at the node that holds it, at the end of any chain."""
    for node in nodes.values():
        node.sources = _direct_sources(node, nodes)
    for node in nodes.values():
        for name in node.sources:
            chain: dict[tuple[LayerNode, str], None] = {}
            at = (node, name)
            while at[1] in at[0].sources:
                if at in chain:
                    loop = " -> ".join(repr(link.name) for link, _ in [*chain, at])
                    raise GraphError(f"The nodes {loop} share weights in a circle; one of them must be the source.")
                chain[at] = None
                at = at[0].sources[at[1]]
            for link, key in chain:
                link.sources[key] = at


def register(node: LayerNode, name: str, tensor: Tensor, scale: Tensor | None) -> None:
    if isinstance(tensor, nn.Parameter):
        node.register_parameter(name, tensor)
    else:
        node.register_buffer(name, tensor)
    node._buffers.pop(name + SCALE, None)
    if scale is not None:
        node.register_buffer(name + SCALE, scale)


def _store(node: LayerNode, name: str, values: Tensor) -> None:
    weight, scale = node.declared[name], None
    storage = node.precision.storage(weight, node.spec)
    if storage is not None and storage.is_floating_point:
        values = values.to(storage)
    elif storage is not None:
        quantized = Quantized.of(values, storage)
        values, scale = quantized.integers, quantized.scale
    trained = node.spec.trainable and weight.kind == "trained"
    register(node, name, values if weight.kind == "state" else nn.Parameter(values, trained), scale)


def borrow(node: LayerNode, name: str, lender: LayerNode) -> None:
    """Make the weight `name` of `node` the very tensor that `lender`, of another network, has."""
    quantized = lender.quantized(name)
    register(node, name, lender.stored(name), quantized.scale if quantized else None)


def _inherit(node: LayerNode, name: str, earlier: LayerNode) -> None:
    """Keep a weight across a change of properties: the same tensor, unless it is now stored in another type."""
    holder, held = earlier.owner(name)
    weight = node.declared[name]
    if name in earlier.sources or node.precision.storage(weight, node.spec) != holder.precision.storage(
        holder.declared[held], holder.spec
    ):
        values = earlier.get_weights()[name]
        _store(node, name, values.to(torch.promote_types(values.dtype, torch.float32)))
    else:
        borrow(node, name, earlier)


def _adopt_module(node: LayerNode, lender: LayerNode | None) -> None:
    assert isinstance(node.layer, Wrapped)
    module = node.layer.module
    if node.sources or lender is not None:
        # A copy that holds the other's tensors, so that the user's module stays as it is and its weights can be freed.
        theirs = {id(own): (lender or node).stored(name) for name, own in node.layer.tensors().items()}
        if any(key != id(tensor) for key, tensor in theirs.items()):
            module = copy.deepcopy(module, theirs)
            node.spec = replace(node.spec, layer=replace(node.layer, module=module))
    elif not node.spec.trainable:
        module.requires_grad_(False)
    if not node.sources:
        node.module = module


def create_weights(nodes: Iterable[LayerNode], like: Tensor, lenders: Nodes, earlier: Nodes) -> None:
    """Weights come from a node's namesake in `lenders` or `earlier`, or are made with `like`'s device and type."""
    for node in nodes:
        lender, before = lenders.get(node.spec.id), earlier.get(node.spec.id)
        if isinstance(node.layer, Wrapped):
            _adopt_module(node, None if node.sources else lender)
        for name, weight in node.declared.items():
            if name in node.sources:
                continue
            if hasattr(node, name):
                raise GraphError(f"Node {node.spec} has a weight called {name!r}, which a node uses itself; rename it.")
            if lender is not None:
                borrow(node, name, lender)
            elif before is not None and name in before.declared:
                _inherit(node, name, before)
            else:
                _store(node, name, weight.create(like.device, node.parts.get(name, WHOLE)).to(like.dtype))
        if isinstance(node.layer, Loss) or any(weight.l2 for weight in node.declared.values()):
            node.register_buffer("last_loss", like.new_zeros(()), persistent=False)


def mark_detached(nodes: Iterable[LayerNode], lenders: Nodes) -> None:
    """A node that is not trainable adds nothing to the gradient of a weight that trains elsewhere."""
    for node in nodes:
        if not node.spec.trainable:
            names = node.weight_names() if node.name in lenders else node.sources
            node.detached |= {name for name in names if node.stored(name).requires_grad}


def borrow_all(node: LayerNode, lender: LayerNode) -> None:
    """Replace the weights that a built node holds with those of `lender`."""
    if isinstance(node.layer, Wrapped) and not node.sources:
        _adopt_module(node, lender)
    for name in node.declared:
        if name not in node.sources:
            borrow(node, name, lender)
