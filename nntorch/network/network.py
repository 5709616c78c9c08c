"""`Network`: a graph of `LayerNode`s as an ordinary `nn.Module`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, TypeVar

import networkx as nx
import torch
import torch.distributed as dist
from torch import Tensor, nn

from nntorch.errors import GraphError
from nntorch.layers import Loss
from nntorch.layers import properties as props
from nntorch.layers.base import Outputs, as_tuple
from nntorch.layers.external import Wrapped
from nntorch.network import build, order, weights
from nntorch.network.gradients import Treatment, find_rules
from nntorch.network.node import LayerNode
from nntorch.network.precision import widened
from nntorch.network.realizers import name_nodes
from nntorch.network.scaling import LossScaler, ScaleGradient
from nntorch.network.spec import NetworkSpec, NodeSpec
from nntorch.network.summary import Detail, summarize
from nntorch.partition import graph, held
from nntorch.partition.partition import Pass
from nntorch.partition.team import Team
from nntorch.trace.recorder import is_recording

T = TypeVar("T")


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return props.check(NetworkSpec, options)
    except props.PropertyError as error:
        raise GraphError(f"Network: {error}") from None


class Network(nn.Module):
    """Finalizes a graph of nodes and creates its weights.

    Called with its inputs, it returns its output, or a tuple of them. Called with its inputs and then a label for
    each loss node, it returns the loss. `options` are the fields of `NetworkSpec`. With `weights_from`, nodes use the
    very weights of that network's nodes of the same name. With a `process_group`, each of its ranks builds and holds
    its part, as `partition_dim` says; all of them then make the same calls, with the same whole batch.
    """

    loss_scaler: LossScaler | None

    def __init__(
        self,
        nodes: Iterable[LayerNode],
        *,
        weights_from: "Network | None" = None,
        process_group: "dist.ProcessGroup | None" = None,
        **options: Any,
    ) -> None:
        super().__init__()
        nodes = list(nodes)
        for position, node in enumerate(nodes):
            if not isinstance(node, LayerNode):
                raise GraphError(f"Item {position} is a {type(node).__name__}; wrap it as LayerNode(layer).")
        self._nodes: dict[str, LayerNode] = {}
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise GraphError(f"process_group is {process_group!r}, but must be a group that this rank belongs to.")
        self._team = Team(process_group) if process_group is not None and process_group.size() > 1 else None
        spec = NetworkSpec(**_checked(options))
        self._build(name_nodes([node.spec for node in nodes], spec), spec, weights_from)
        if self.wiring.dangled:
            shown = build.some(self.wiring.dangled)
            props.log.warning("Dangled outputs, which nothing reads and which get no gradient: %s", shown)

    def _build(self, declared: Sequence[NodeSpec], spec: NetworkSpec, lender: "Network | None" = None) -> None:
        lending = lender._nodes if lender else {}
        nodes, self.wiring, self.partition = build.build(declared, spec, lending, self._nodes, self._team)
        scaler, old_scale = self._modules.get("loss_scaler"), self._initial_scale() if self._nodes else None
        modes = {name: node.training for name, node in self._nodes.items()}
        self._nodes, self.network_spec = nodes, spec
        self._remember(declared)
        self._modules.clear()
        scale = self._initial_scale()
        if scale != old_scale:
            scaler = None if scale is None else LossScaler(scale, build.typical_tensor(self).device)
        self._rules = find_rules(self, scaled=scaler is not None)
        vars(self).pop("loss_scaler", None)
        self.loss_scaler = scaler  # type: ignore[assignment]
        for name, node in nodes.items():
            # A module's key has no dots and hides no attribute; a node's name may do both.
            key = name.replace(".", "_")
            while hasattr(self, key) or (key != name and key in nodes):
                key += "_"
            self.add_module(key, node)
            node.training = modes.get(name, self.training)

    def _remember(self, declared: Iterable[NodeSpec]) -> None:
        """Keep the declarations for rebuilding. A node that shares weights wraps a copy of its declared module."""

        def current(one: NodeSpec) -> NodeSpec:
            if not isinstance(one.layer, Wrapped) or not one.in_phase(self.network_spec.phase):
                return one
            return replace(one, layer=self._nodes[one.id if one.id in self._nodes else f"0#{one.id}"].layer)

        self._declared = tuple(map(current, declared))

    def _initial_scale(self) -> float | None:
        """None if the loss is not scaled."""
        scale = self.network_spec.loss_scale or build.agreed(self, "loss_scale") or 1.0
        overflows = any(
            torch.float16 in (node.precision.activations, node.spec.trainable and node.precision.weights)
            for node in self
        )
        return scale if overflows or scale != 1 else None

    def __getitem__(self, name: str) -> LayerNode:
        if name not in self._nodes:
            raise KeyError(f"There is no node {name!r}. {props.suggest(name, self._nodes)}")
        return self._nodes[name]

    def __contains__(self, name: object) -> bool:
        return name in self._nodes

    def __iter__(self) -> Iterator[LayerNode]:
        """The nodes in order of declaration, with those that realizers added."""
        return iter(self._nodes.values())

    def __len__(self) -> int:
        return len(self._nodes)

    @property
    def execution_order(self) -> list[LayerNode]:
        return [self._nodes[call.node] for call in self.wiring.calls]

    @property
    def node_graph(self) -> "nx.DiGraph[str]":
        """The names of the nodes, with an edge from each producer to each consumer."""
        return order.node_graph([node.spec for node in self])

    def partition_graph(self, ranks: int | None = None) -> "nx.DiGraph[str]":
        """The nodes and connectors of all partitions, as SINGA names them. With `ranks`, it needs no processes."""
        if ranks is not None and ranks < 1:
            raise ValueError(f"ranks is {ranks}, but must be at least 1.")
        if self.partition and ranks is None:
            return graph.partition_graph(self.partition.layout, self.batch_size)
        return graph.partition_graph(build.lay_out(self._declared, self.network_spec, ranks or 1), self.batch_size)

    @property
    def batch_size(self) -> int:
        """What `example_batch` and `summary` assume. Any batch size runs."""
        return self.network_spec.batch_size or 1

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        return [shape for name in dict.fromkeys(self.wiring.inputs) for shape in self._nodes[name].input_shapes]

    @property
    def label_shapes(self) -> list[tuple[int, ...]]:
        return [self._nodes[name].output_shapes[0] for name in self.wiring.labels]

    def example_batch(self, batch_size: int | None = None) -> tuple[Tensor, ...]:
        """Zeros for each input and then each label."""
        like = build.typical_tensor(self)
        shapes = self.input_shapes + self.label_shapes
        return tuple(like.new_zeros(batch_size or self.batch_size, *shape) for shape in shapes)

    def forward(self, *batch: Tensor) -> Outputs:
        if self.wiring.losses and len(batch) == len(self.wiring.inputs) + len(self.wiring.labels):
            return self._run(batch, losses=True, outputs=False)[0]
        return self.predict(*batch)

    def predict(self, *inputs: Tensor) -> Outputs:
        """The outputs, even where the graph makes its own labels and a call would return the loss."""
        outputs = self._run(inputs, losses=False, outputs=True)
        return outputs[0] if len(outputs) == 1 else outputs

    def loss_and_outputs(self, *batch: Tensor) -> tuple[Tensor, ...]:
        """The loss and then each output, from one pass."""
        if not self.wiring.losses:
            raise GraphError("The network has no loss node; add one, or give it a loss.")
        return self._run(batch, losses=True, outputs=True)

    def _check_batch(self, batch: Sequence[Tensor], labelled: bool) -> None:
        inputs, labels = list(self.wiring.inputs), list(self.wiring.labels)
        if len(batch) != len(inputs) + labelled * len(labels):
            then = f", and for the loss a label for each of {labels}" if labels else ""
            raise GraphError(f"The network got {len(batch)} tensor(s), but needs an input for each of {inputs}{then}.")
        for name, shape, x in zip(inputs, self.input_shapes, batch, strict=False):
            if x.ndim == 0 or x.shape[1:] != shape or x.shape[0] != batch[0].shape[0]:
                needed = (batch[0].shape[0] if batch[0].ndim > len(self.input_shapes[0]) else "batch", *shape)
                raise GraphError(
                    f"Node {self._nodes[name].spec} got an input of the shape {tuple(x.shape)}, but needs "
                    f"({', '.join(map(str, needed))}). set_input_shapes() changes what the network takes."
                )

    def _run(self, batch: Sequence[Tensor], *, losses: bool, outputs: bool) -> tuple[Tensor, ...]:
        """The loss and the outputs, as far as they are asked for."""
        self._check_batch(batch, losses)
        asked = " and ".join(["the loss"] * losses + ["the outputs"] * outputs)
        divided = self.partition and Pass(self.partition, self._nodes, batch, asked)
        scale = self.loss_scaler.scale if self.loss_scaler and torch.is_grad_enabled() else None
        if scale is not None:
            batch = [ScaleGradient.apply(x, 1 / scale) if x.requires_grad else x for x in batch]
        treatment = Treatment(self._rules, scale, self._team)
        labels = dict(zip(self.wiring.labels, batch[len(self.wiring.inputs) :], strict=False))
        own: dict[LayerNode, Tensor] = {}

        def call(node: LayerNode, inputs: list[Tensor], keywords: dict[str, Any]) -> Outputs:
            if treated := treatment.weights_of(node):
                keywords["treated"] = treated
            if divided:
                keywords |= divided.keywords(node, treated)
                inputs = inputs if node.spec.input_layers else divided.inputs(node, inputs)
            if not isinstance(node.layer, Loss):
                return node(*inputs, **keywords)
            if losses:
                label = inputs[1] if inputs[1:] else labels[node.spec.id]
                label = divided.label(node, label) if divided and not inputs[1:] else label
                own[node] = node(inputs[0], label=label, **keywords)
            return node(inputs[0], **keywords) if outputs else ()

        try:
            results = self.run_nodes(batch, call)
        except BaseException as error:
            if self._team and not (is_recording() or batch[0].is_meta):
                self._team.fail(error)
            raise
        parts = divided.losses(own) if divided and losses else own.values()
        if divided and outputs:
            results = divided.outputs([self._nodes[name] for name in self.wiring.outputs], results)
        results = [*([reduce(torch.add, parts)] if losses else ()), *(results if outputs else ())]
        if scale is not None:
            results = [ScaleGradient.apply(y, scale) if y.requires_grad else y for y in results]
        terms = treatment.regularizer_terms() if losses or torch.is_grad_enabled() else []
        if losses:
            results[0] = reduce(torch.add, terms + treatment.zeros, results[0])
        return tuple(results)

    def run_nodes(
        self, inputs: Sequence[Tensor], call: Callable[[LayerNode, list[Tensor], dict[str, Any]], Outputs]
    ) -> list[Tensor]:
        """The network's outputs, with `call(node, its inputs, its keywords)` standing for each node in turn."""
        fed: dict[str, list[Tensor]] = {}
        for name, x in zip(self.wiring.inputs, inputs, strict=False):
            fed.setdefault(name, []).append(x)
        values: dict[str, tuple[Tensor, ...]] = {}
        for name, reads, frees in self.wiring.calls:
            node = self._nodes[name]
            keywords = {"batch": inputs[0].shape[0]} if inputs and node.layer.arity[0] == 0 else {}
            try:
                values[name] = as_tuple(call(node, fed.get(name) or [values[at][k] for at, k in reads], keywords))
            except Exception as error:
                error.add_note(f"In the node {node.spec}.")
                raise
            for dead in frees:
                del values[dead]
        return [
            widened(y) if self._nodes[name].precision.activations else y
            for name in self.wiring.outputs
            for y in values[name]
        ]

    def repeat_on_overflow(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, which runs forward and backward, lowering the loss scale until no gradient overflows."""
        if self.loss_scaler is None:
            return attempt()
        return self.loss_scaler.repeat(attempt, (buffer for node in self for buffer in node.buffers()))

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """`torch.nn.utils.clip_grad_norm_` over all weights. If they are in parts, the norm is that of the whole."""
        return held.clip_grad_norm_(self, self.parameters(), max_norm)

    def for_phase(self, phase: str, **options: Any) -> "Network":
        """The network of another phase, with these very weights. Outside "train" it is in evaluation mode."""
        group = {"process_group": self._team and self._team.group}
        options = props.changed(self.network_spec) | group | options | {"phase": phase}
        network = Network(map(LayerNode, self._declared), weights_from=self, **options)
        return network.train(network.network_spec.phase == "train")

    def share_weights_from(self, other: "Network") -> list[str]:
        """Use the very weights of `other` in each node whose name it has too. Returns those names."""
        lenders = build.find_lenders(self._nodes, other._nodes)
        for name, lender in lenders.items():
            weights.borrow_all(self._nodes[name], lender)
        weights.mark_detached(self, lenders)
        self._remember(self._declared)
        return list(lenders)

    def set_properties(self, node: str | None = None, /, **properties: Any) -> None:
        """Change properties of a declared node, or without one the network's options. The weights are kept."""
        if node is None:
            self._build(self._declared, replace(self.network_spec, **_checked(properties)))
        else:
            self._reconfigure({node: properties})

    def set_input_shapes(self, shapes: Mapping[str, Any]) -> None:
        """Give input nodes new shapes, keeping the weights. It is refused if a weight would need another shape."""
        self._reconfigure({name: {"input_shape": shape} for name, shape in shapes.items()})

    def set_batch_size(self, batch_size: int) -> None:
        self.set_properties(batch_size=batch_size)

    def _reconfigure(self, changes: Mapping[str, Mapping[str, Any]]) -> None:
        names = [spec.id for spec in self._declared]
        for name, properties in changes.items():
            if name not in names:
                raise GraphError(f"There is no declared node {name!r}. {props.suggest(name, names)}")
            if "name" in properties:
                raise GraphError(f"Node {name!r} cannot be renamed in its network, which keeps weights by name.")
        declared = [
            LayerNode(one).clone(**changes[one.id]).spec if one.id in changes else one for one in self._declared
        ]
        self._build(declared, self.network_spec)

    def summary(self, detail: Detail = "shapes") -> str:
        """A table of the nodes: "connections", then also "shapes", "weights", and with "all" every property."""
        return summarize(self.execution_order, self.wiring, self.batch_size, detail)
