"""The graph of all partitions, which needs no processes."""

import networkx as nx
import pytest
import torch
from torch import nn

from nntorch import GraphError, Network
from nntorch import LayerNode as Node
from nntorch.layers import Layer, Weight
from nntorch.layers.part import Part
from nntorch.layers.weight import INITIALIZERS


def chain(**last):
    nodes = [Node("identity", name="in", input_shape=(20,)), Node("identity", name="mid")]
    return Network([*nodes, Node("identity", name="out", **last)], batch_size=20).partition_graph(2)


def test_singas_direct_connection():
    graph = chain()
    assert set(graph) == {f"{name}@{rank}" for name in ("in", "mid", "out") for rank in (0, 1)}
    assert set(graph.edges) == {("in@0", "mid@0"), ("in@1", "mid@1"), ("mid@0", "out@0"), ("mid@1", "out@1")}


def test_singas_fan_out():
    nodes = [Node("identity", name="in", input_shape=(20,))]
    for branch in "ab":
        nodes += [Node("identity", name=branch, input_layers="in"), Node("identity", name=f"{branch}_out")]
    graph = Network(nodes, batch_size=20).partition_graph(2)
    assert (len(graph), graph.size()) == (12, 10)
    assert set(graph.succ["split(in)@1"]) == {"a@1", "b@1"}


def test_singas_slice_and_concate():
    graph = chain(partition_dim=1)
    assert (len(graph), graph.size()) == (14, 14)
    assert graph.nodes["mid@0"]["shapes"] == [(10, 20)]
    assert graph.nodes["slice(mid)@0"]["shapes"] == [(10, 10), (10, 10)]
    assert graph.nodes["concate(slice(mid))@1"]["shapes"] == [(20, 10)]
    edge = "(slice(mid)@0->concate(slice(mid))@1)"
    path = nx.shortest_path(graph, "slice(mid)@0", "concate(slice(mid))@1")
    assert path[1:3] == [f"bridge_src{edge}", f"bridge_dst{edge}"]
    assert [graph.nodes[name]["partition"] for name in path] == [0, 0, 1, 1]
    assert list(graph.pred["concate(slice(mid))@1"]) == [f"bridge_dst{edge}", "slice(mid)@1"]


SLICE, SPLIT = ["slice(a)", "concate(slice(a))"], ["split(a)", "concate(split(a))"]


@pytest.mark.parametrize(
    ("source", "target", "one_to_one", "one_to_all"),
    [
        *[(0, 0, [], []), (1, 1, [], SPLIT), (1, 0, SLICE, SLICE), (0, 1, SLICE, SPLIT)],
        *[(0, -1, SPLIT, SPLIT), (1, -1, SPLIT, SPLIT), (-1, 0, SLICE[:1], SLICE[:1]), (-1, 1, SLICE[:1], [])],
    ],
)
def test_the_table(source, target, one_to_one, one_to_all):
    first = Node("fully_connected", name="a", unit=6, input_shape=(4,), partition_dim=source)
    for second, inserted in ((Node("dropout"), one_to_one), (Node("fully_connected", unit=4), one_to_all)):
        graph = Network([first, second.clone(name="b", partition_dim=target)], batch_size=4).partition_graph(2)
        assert nx.shortest_path(graph, "a@1", "b@1")[1:-1] == [f"{name}@1" for name in inserted]


def test_readers_share_a_connector_and_uneven_sizes_lose_nothing():
    nodes = [Node("input", name="x", input_shape=(4,))]
    nodes += [Node("fully_connected", name=name, unit=7, input_layers="x", partition_dim=1) for name in "ab"]
    graph = Network(nodes, batch_size=5).partition_graph(3)
    assert set(graph.succ["concate(split(x))@2"]) == {"a@2", "b@2"}
    assert [graph.nodes[f"x@{rank}"]["shapes"] for rank in range(3)] == [[(2, 4)], [(2, 4)], [(1, 4)]]
    assert [graph.nodes[f"a@{rank}"]["shapes"] for rank in range(3)] == [[(5, 3)], [(5, 2)], [(5, 2)]]


class Noise(Layer):
    def forward(self, x):
        return x + torch.randn_like(x)


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize(
    ("layer", "properties", "dim"),
    [
        (Noise, {}, 0),
        (Centre(), {}, 0),
        (nn.BatchNorm1d(4), {}, 0),
        (nn.Dropout(), {}, 0),
        ("input", {"normalization": True}, 0),
        ("reduce_sum", {"axis": 0}, 0),
        ("centroid_knn", {"num_class": 3}, 0),
        ("fully_connected", {"unit": 1}, 1),
        ("layer_normalization", {"axis": 1}, 1),
        ("grucell", {"unit": 4, "reset_after": False}, 1),
        ("embedding", {"in_dim": 4, "out_dim": 4, "trainable": False, "weight_dtype": "QINT8"}, 1),
    ],
)
def test_what_cannot_be_divided_is_refused_if_asked_and_whole_if_inherited(layer, properties, dim, caplog):
    node = Node(layer, name="n", input_shape=(4,), **properties)
    whole = Network([node], batch_size=6, partition_dim=dim)
    assert whole.partition_graph(2).nodes["n@1"]["shapes"] == whole.partition_graph().nodes["n@0"]["shapes"]
    assert "whole on every rank: n" in caplog.text
    with pytest.raises(GraphError, match=rf"Node 'n' .* has partition_dim={dim}, but .* partition_dim=-1"):
        Network([node.clone(partition_dim=dim)]).partition_graph(2)


def test_trying_a_module_leaves_no_mark():
    module = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
    net, state = Network([Node(module, input_shape=(4,))]), torch.get_rng_state()
    net.partition_graph(2)
    assert torch.equal(torch.get_rng_state(), state)
    assert module[0].num_batches_tracked == 0


@pytest.mark.parametrize("initializer", INITIALIZERS)
@pytest.mark.parametrize(("shape", "axis", "blocks"), [((99, 7), 0, 3), ((33, 5, 3), 1, 1), ((131,), 0, 1)])
def test_a_part_starts_as_it_would_in_the_whole(initializer, shape, axis, blocks, monkeypatch):
    monkeypatch.setattr("nntorch.layers.weight._CHUNK", 40)

    def create(part):
        torch.manual_seed(0)
        return Weight(shape, initializer).create(torch.device("cpu"), part), torch.get_rng_state()

    whole, state = create(Part())
    for rank in range(2):
        expected = torch.cat([block.tensor_split(2, axis)[rank] for block in whole.chunk(blocks, axis)], axis)
        own = create(Part(axis, shape[axis] // blocks, rank, 2, blocks))
        torch.testing.assert_close(own, (expected, state), rtol=0, atol=0)
