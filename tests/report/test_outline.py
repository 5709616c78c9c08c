"""The graph of nodes, for a traced module and for a Network, against the edges written in their source."""

import torch
from torch import nn

from nntorch import LayerNode, Network, TrainStep
from planner.report import facts


def plan_of(model, *shape):
    step = TrainStep(model, torch.optim.SGD(model.parameters()), lambda output, target: (output * target).sum())
    return step.plan_for(torch.randn(shape), torch.ones(()))


def edges(plan):
    return {
        (node.name, plan.nodes[reader].name): output.shape
        for node in plan.nodes
        for output in node.outputs
        for reader in output.readers
    }


def dangled(plan):
    return {output.name: node.name for node in plan.nodes for output in node.outputs if output.dangled}


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.spare = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.relu = nn.ReLU(inplace=True)
        self.second.weight = self.first.weight

    def forward(self, x):
        self.spare(x)
        return self.relu(self.second(self.relu(self.first(x))) + x)


def test_module_with_a_skip_a_tied_weight_and_an_unused_head():
    plan = plan_of(nn.Sequential(nn.Flatten(), Residual()), 3, 2, 2)
    inner = ["0", "1.spare", "1.first", "1.relu", "1.second", "1", "1.relu"]
    assert [node.name for node in plan.nodes] == ["input0", "input1", *inner, "loss"]
    flat = [("0", "1.spare"), ("0", "1.first"), ("0", "1"), ("1.first", "1.relu"), ("1.relu", "1.second")]
    flat += [("1.second", "1"), ("1", "1.relu"), ("1.relu", "loss")]
    assert edges(plan) == {("input0", "0"): (3, 2, 2), ("input1", "loss"): (), **dict.fromkeys(flat, (3, 4))}
    assert facts.shared_weights(plan) == {"1.first:weight": ["1.first", "1.second"]}
    assert dangled(plan) == {"1.spare:output0": "1.spare"}


def test_network_with_a_dangled_slot_and_a_weight_shared_from_a_later_node():
    network = Network(
        [
            LayerNode("input", name="x", input_shape=(8,)),
            LayerNode("fully_connected", name="a", unit=8, shared_from="b"),
            LayerNode("fully_connected", name="b", unit=8),
            LayerNode("split", name="parts", axis=1, split_number=2),
            LayerNode("fully_connected", name="out", unit=2, input_layers=["parts(0)"]),
        ]
    )
    plan = plan_of(network, 3, 8)
    whole = dict.fromkeys([("input0", "x"), ("x", "a"), ("a", "b"), ("b", "parts")], (3, 8))
    assert edges(plan) == whole | {("parts", "out"): (3, 4), ("out", "loss"): (3, 2), ("input1", "loss"): ()}
    assert facts.shared_weights(plan) == {"b:weight": ["a", "b"], "b:bias": ["a", "b"]}
    assert dangled(plan) == {"parts:output1": "parts"}


def test_a_long_chain_of_views_keeps_its_order():
    plan = plan_of(nn.Sequential(nn.Linear(2, 2), *(nn.Identity() for _ in range(1200))), 1, 2)
    assert {(str(index), str(index + 1)) for index in range(1200)} < edges(plan).keys()
