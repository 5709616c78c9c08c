"""Small networks with sizes that neither 2 nor 3 divides, and a comparison with one process that runs on each rank."""

import itertools

import torch
import torch.distributed as dist
from torch import nn

import nntorch
from nntorch import LayerNode as Node
from nntorch import Network

BATCH = 7


def mlp():
    decays = {"weight_regularizer": "l2norm", "weight_regularizer_constant": 0.1, "weight_decay": 0.1}
    nodes = [
        Node("input", name="x", input_shape=(5,)),
        Node("fully_connected", name="a", unit=11, activation="tanh", clip_grad_by_norm=0.1, **decays),
        Node("batch_normalization", name="norm", momentum=0.5),
        Node("dropout", name="drop", dropout_rate=0.3),
        Node("fully_connected", name="b", unit=11, shared_from="c", weight_initializer="he_normal"),
        Node("fully_connected", name="c", unit=11, clip_grad_by_norm=0.2, weight_initializer="he_normal"),
        Node("addition", name="sum", input_layers=["c", "drop"]),
        Node("fully_connected", name="out", unit=5),
        Node("cross_softmax", name="loss"),
    ]
    return nodes, {}, lambda n: (torch.randn(n, 5), torch.randint(5, (n,)))


def convolutional():
    nodes = [
        Node("preprocess_flip", name="x", input_shape=(2, 6, 6)),
        Node("preprocess_translate", name="shift", random_translate=0.2),
        Node("conv2d", name="conv", filters=5, kernel_size=3, padding="same"),
        Node("batch_normalization", name="norm", activation="relu"),
        Node("pooling2d", name="pool", pooling="max", pool_size=2, stride=2),
        Node("conv2dtranspose", name="up", filters=7, kernel_size=2, flatten=True),
        Node("fully_connected", name="out", unit=5),
        Node("mse", name="loss"),
    ]
    return nodes, {}, lambda n: (torch.randn(n, 2, 6, 6), torch.randn(n, 5))


def unrolled(cell="grucell", **properties):
    nodes = [
        Node("input", name="x", input_shape=(4,), unroll_len=1),
        Node("select_step", name="token", unroll_conn_type="one_to_all"),
        Node("embedding", name="embed", in_dim=5, out_dim=7),
        Node(cell, name="cell", unit=7, **properties or {"dropout_rate": 0.2}),
        Node("fully_connected", name="out", unit=5, shared_weights={"weight": "embed:weight"}),
        Node("select_step", name="label", offset=1, input_layers="x", unroll_conn_type="one_to_all"),
        Node("cross_softmax", name="loss", input_layers=["out", "label"]),
    ]
    return nodes, {"unroll_len": 3, "clip_grad_by_norm": 0.5}, lambda n: (torch.randint(5, (n, 4)),)


def zoneout():
    return unrolled("zoneout_lstmcell", hidden_state_zoneout_rate=0.3, cell_state_zoneout_rate=0.2)


def sequences():
    nodes = [
        Node("input", name="x", input_shape=(5, 4), normalization=True),
        Node("multi_head_attention", name="att", input_layers=["x"] * 3, dropout_rate=0.2, causal_mask=True),
        Node("fully_connected", name="rows", unit=7, distribute=True, lora_rank=2),
        Node("dropout", name="drop", dropout_rate=0.3, distribute=True),
        Node("batch_normalization", name="norm", distribute=True),
        Node("layer_normalization", name="each", axis=2),
        Node("gru", name="gru", unit=5, dropout_rate=0.2),
        Node("reduce_mean", name="mean", axis=0),
        Node("subtract", name="centred", input_layers=["gru", "mean"]),
        Node("cross_sigmoid", name="loss"),
        Node("constant_derivative", name="other", input_layers="gru"),
    ]
    return nodes, {}, lambda n: (torch.randn(n, 5, 4), torch.rand(n, 5), torch.rand(n, 5))


def wrapped():
    nodes = [
        Node(nn.Linear(5, 7), name="plain", input_shape=(5,)),
        Node(nn.Sequential(nn.Linear(7, 7), nn.BatchNorm1d(7)), name="coupled"),
        Node(nn.Dropout(0.3), name="drawing"),
        Node("fully_connected", name="frozen", unit=5, trainable=False, weight_dtype="QINT8"),
        Node("mse", name="loss"),
    ]
    return nodes, {}, lambda n: (torch.randn(n, 5), torch.randn(n, 5))


NETWORKS = (mlp, convolutional, unrolled, zoneout, sequences, wrapped)


def build(make, dims, group=None, **more):
    """`dims` is the network's partition_dim, or those that the nodes take in turn wherever they can."""
    torch.manual_seed(0)
    nodes, options, _ = make()
    if isinstance(dims, int):
        return Network(nodes, partition_dim=dims, process_group=group, **options | more).double()
    for position, dim in zip(range(len(nodes)), itertools.cycle(dims)):
        node = nodes[position].clone(partition_dim=dim)
        nodes[position] = nodes[position] if node.name in _CANNOT.get((make, dim), ()) else node
    return Network(nodes, process_group=group, **options | more).double()


_CANNOT = {
    (sequences, 0): ("x", "mean", "centred", "other"),
    (sequences, 1): ("att", "each", "gru"),
    (wrapped, 0): ("coupled", "drawing"),
    (wrapped, 1): ("plain", "coupled"),
}


def batches(make, sizes):
    torch.manual_seed(1)
    return [tuple(x.double() if x.is_floating_point() else x for x in make()[2](size)) for size in sizes]


def plain_step(net, optimizer, max_grad_norm=None, model=None):
    def step(*batch):
        optimizer.zero_grad()
        loss = (model or net)(*batch)
        loss.backward()
        if max_grad_norm:
            net.clip_grad_norm_(max_grad_norm)
        optimizer.step()
        return loss.detach()

    return step


def compiled_step(net, optimizer, max_grad_norm=None, **options):
    return plain_step(net, optimizer, max_grad_norm, nntorch.compile(net, poison=True, **options))


def planned_step(net, optimizer, **options):
    return nntorch.TrainStep(net, optimizer, poison=True, **options)


def train(net, stepper, data, **options):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    step = stepper(net, optimizer, **options)
    torch.manual_seed(2)
    return [step(*batch) for batch in data], torch.get_rng_state()


def assert_parts_of(whole, net, **tolerance):
    """Every weight and statistic is this rank's part of the whole network's, cut here with `tensor_split`."""
    tolerance = tolerance or {"rtol": 1e-7, "atol": 1e-9}
    for node in whole:
        own = net[node.name]
        for name, expected in node.get_weights().items():
            if part := own.part_of(name):
                blocks = expected.chunk(part.blocks, part.axis)
                pieces = [block.tensor_split(dist.get_world_size(), part.axis)[dist.get_rank()] for block in blocks]
                expected = torch.cat(pieces, part.axis)
            torch.testing.assert_close({node.name: own.get_weights()[name]}, {node.name: expected}, **tolerance)
        torch.testing.assert_close(own.loss, node.loss, **tolerance)


def compare(make, dims, stepper=plain_step, sizes=(BATCH, BATCH), **options):
    """Train the partitioned network as `stepper` does, and the whole one in plain PyTorch."""
    whole, net, data = build(make, 0), build(make, dims, dist.group.WORLD), batches(make, sizes)
    assert_parts_of(whole, net, rtol=0, atol=0)
    expected = train(whole, plain_step, data, max_grad_norm=options.get("max_grad_norm"))
    torch.testing.assert_close(train(net, stepper, data, **options), expected)
    assert_parts_of(whole, net)
    inputs = data[0][: len(net.input_shapes)]
    torch.testing.assert_close(net.eval().predict(*inputs), whole.eval().predict(*inputs))
