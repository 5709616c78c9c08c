"""Real processes against one process on the whole batch."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from distributed import ranks
from partition import networks
from partition.networks import assert_parts_of, batches, build, compare, compiled_step, mlp, planned_step
from reference import train_plainly
from torch import nn

import nntorch
from nntorch import LayerNode as Node
from nntorch import Network
from nntorch.layers import LAYERS, Loss
from nntorch.layers.base import as_tuple

DATA, FEATURES, MIXED = 0, 1, (0, 1, -1)


@pytest.mark.parametrize("dims", [DATA, FEATURES, MIXED])
@pytest.mark.parametrize("make", networks.NETWORKS)
def test_plain_calls(make, dims):
    # The last batch has fewer samples than there are ranks.
    ranks.run(3, compare, make, dims, sizes=(7, 2), max_grad_norm=0.3)


@pytest.mark.parametrize(
    ("size", "make", "dims", "stepper", "options"),
    [
        (2, mlp, DATA, planned_step, {"max_grad_norm": 0.3}),
        (3, mlp, FEATURES, planned_step, {"max_grad_norm": 0.05}),
        (2, networks.unrolled, FEATURES, planned_step, {"budget": "min"}),
        (3, mlp, (1, 1, 0, -1), planned_step, {"budget": "min"}),
        (2, networks.convolutional, (1, 0), compiled_step, {"max_grad_norm": 0.3}),
    ],
)
def test_plans(size, make, dims, stepper, options):
    ranks.run(size, compare, make, dims, stepper, **options)


def _against_torch_nn():
    torch.manual_seed(dist.get_rank())  # Rank 0's seed counts.
    nodes = [Node("fully_connected", name="a", unit=7, activation="relu", input_shape=(4,), partition_dim=1)]
    net = Network([*nodes, Node("fully_connected", name="b", unit=3)], process_group=dist.group.WORLD)
    torch.manual_seed(0)
    a, b = nn.Linear(4, 7), nn.Linear(7, 3)
    torch.manual_seed(0)
    for layer in (a, b):
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
    x, y = torch.randn(5, 4, requires_grad=True), torch.randint(3, (5,))
    expected = torch.autograd.grad(F.cross_entropy(b(a(x).relu()), y), [x, a.weight, b.weight])
    found = torch.autograd.grad(F.cross_entropy(net(x), y), [x, net["a"].weight, net["b"].weight])
    torch.testing.assert_close(found, (expected[0], expected[1].tensor_split(2)[dist.get_rank()], expected[2]))


def test_a_loss_outside_and_the_gradient_of_an_input_match_torch_nn():
    ranks.run(2, _against_torch_nn)


def _among_other_modules():
    def losses(group, seed):
        torch.manual_seed(seed)
        first, last = nn.Linear(4, 5), nn.Linear(7, 3)
        net = Network([Node("fully_connected", unit=7, input_shape=(5,))], partition_dim=1, process_group=group)
        model, x, y = nn.Sequential(first, net, last).double(), torch.randn(5, 4).double(), torch.randn(5, 3).double()
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        if group:
            step = nntorch.TrainStep(model, optimizer, F.mse_loss, max_grad_norm=0.1)
            return [step(x, y) for _ in range(3)]
        return train_plainly(model, optimizer, [(x, y)] * 3, F.mse_loss, max_grad_norm=0.1)

    torch.testing.assert_close(losses(dist.group.WORLD, seed=dist.get_rank()), losses(None, seed=0))


def test_modules_around_the_network_start_from_rank_0s_weights_and_are_clipped_with_it():
    ranks.run(2, _among_other_modules)


def _every_layer():
    for name, cls in LAYERS.items():
        for example in cls.examples if cls.__module__.startswith("nntorch.") and name == cls.type_name else ():
            for dim in (0, 1):
                try:
                    _one_layer(name, example, dim)
                except Exception as error:
                    error.add_note(f"{name} with {example.properties} on dim {dim}")
                    raise


def _one_layer(name, example, dim):
    inputs = [
        Node("identity", name=f"x{k}", input_shape=shape, partition_dim=dim) for k, shape in enumerate(example.shapes)
    ]
    node = Node(name, name="node", input_layers=[x.name for x in inputs], **example.properties)
    results, nets = [], []
    for group in (None, dist.group.WORLD):
        torch.manual_seed(0)
        nodes = [*inputs, node] if inputs else [Node("input", input_shape=(1,)), node]
        nets.append(net := Network(nodes, partition_dim=dim, batch_size=3, process_group=group).double())
        batch = [torch.rand_like(x) + 0.1 for x in net.example_batch()]
        for k, bound in example.indices.items():
            batch[k] = torch.randint(bound, batch[k].shape)
        leaves = [x.requires_grad_() for x in batch if x.is_floating_point()]
        outputs = net.loss_and_outputs(*batch) if isinstance(node.layer, Loss) else as_tuple(net(*batch))
        if (total := sum((y * torch.randn(y.shape)).sum() for y in outputs)).requires_grad:
            total.backward()
        results.append(([y.clone() for y in outputs], [x.grad for x in leaves]))
        if weights := list(net.parameters()):
            torch.optim.SGD(weights, lr=1).step()
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-7)
    assert_parts_of(*nets, rtol=1e-5, atol=1e-7)


def test_every_layer_on_both_dims():
    ranks.run(2, _every_layer)


@mock.patch("nntorch.runtime.allowance.target", lambda: None)  # The room for compiling would set the least budget.
def _unlike_plans():
    """Rank 0 plans for speed, rank 1 for the fewest bytes there can be, and rank 2 has no plan."""

    def make():
        nodes = [Node("input", input_shape=(65,))]
        for _ in range(3):
            nodes += [Node("fully_connected", unit=257, activation="gelu"), Node("dropout", dropout_rate=0.1)]
        return [*nodes, Node("mse")], {}, lambda n: (torch.randn(n, 65), torch.randn(n, 257))

    made = []

    def stepper(net, optimizer):
        if dist.get_rank() == 2:
            return networks.plain_step(net, optimizer)
        budget = None
        if dist.get_rank() == 1:
            with pytest.raises(nntorch.BudgetError) as refusal:
                planned_step(net, optimizer, budget=1).plan_for(*batches(make, [1001])[0])
            budget = refusal.value.minimum_bytes
        made.append(planned_step(net, optimizer, budget=budget))
        return made[0]

    compare(make, (1, 1, 0), stepper, sizes=(1001, 1001))
    return [[(op.kernel, op.added, op.tiles) for op in step.plan.steps] for step in made]


def test_ranks_with_unlike_plans_meet_in_the_same_collectives():
    (fast,), (lean,), _ = ranks.run(3, _unlike_plans)
    assert any(added == "recompute" for _, added, _ in lean)
    assert fast != lean
    fast, lean = ([op for op in plan if "partition_" in op[0]] for plan in (fast, lean))
    assert fast == lean
    assert {op[1:] for op in lean} == {(None, 1)}


def _overflow():
    nets = [
        build(mlp, 1, group, loss_scale=2.0**24, model_tensor_type="FP32-FP16") for group in (None, dist.group.WORLD)
    ]
    for net in nets:
        x, y = batches(mlp, [7])[0]
        net.float().repeat_on_overflow(lambda: net(x.float(), y).backward())  # noqa: B023
        torch.optim.SGD(net.parameters(), lr=0.1).step()
    assert_parts_of(*nets, rtol=0.02, atol=0.002)
    return nets[1].loss_scaler.scale.item()


def test_an_overflow_lowers_the_scale_on_all_ranks():
    first, second = ranks.run(2, _overflow)
    assert first == second < 2**20


def _relatives():
    whole, net = build(mlp, 0), build(mlp, 1, dist.group.WORLD)
    x, _ = batches(mlp, [5])[0]
    validating, twin, weight = net.for_phase("val"), copy.deepcopy(net).eval(), net["a"].weight
    net.set_properties("a", trainable=False)
    assert validating["a"].weight is weight is net["a"].weight
    for each in (validating, twin, net.eval()):
        torch.testing.assert_close(each(x), whole.eval()(x))
    for change in (lambda: net.set_properties(partition_dim=0), lambda: net.for_phase("val", process_group=None)):
        with pytest.raises(nntorch.GraphError, match="divided among the ranks in another way"):
            change()
    return net.summary()


def test_phases_copies_and_rebuilds_keep_the_parts():
    assert "concate(split(b))" in ranks.run(2, _relatives)[0]
