"""Plans small enough to check by hand, made without torch."""

from dataclasses import replace

from planner import Graph, Op, make_plan

MIB = 2**20
HOSTILE = '</script><img src=x onerror="window.hacked=1">[bold]$\\N$&amp;\x1b[2J'


def chain_graph(nodes=("body.0.fc", "body.0.act", "body.1.fc", "body.1.act", "head")):
    """Node i turns its input into i + 1 MiB. The first and third share a weight; the second has a dangled output."""
    graph = Graph(loss="loss")
    values = [graph.request("x", (256, 1024), role="input", external=True)]
    weights = {}
    for index, node in enumerate(nodes):
        owner = nodes[0] if index == 2 else node
        weights[node] = graph.request(
            f"{owner}:weight", (512, 512), role="weight", external=True, requires_grad=True, node=owner
        )
        values.append(graph.request(f"{node}:output0", (256, 1024 * (index + 1)), node=node))
        extra = (graph.request(f"{node}:output1", (16,), node=node),) if index == 1 else ()
        where = {"node": node, "source": f"net.py:{10 + index}", "cost": 0.001}
        graph.add(Op(node, (values[-2], weights[node]), (values[-1], *extra), kernel="linear", **where))
    graph.request(f"{nodes[1]}:output1:grad", (16,))
    graph.add(Op("mean", (values[-1],), (graph.request("loss", ()),), node="loss"))

    def gradient(name):
        return graph.request(f"{name}:grad", graph.tensors[name].shape, node=graph.tensors[name].node)

    seed = gradient(values[-1])
    graph.add(Op("seed", (values[-1],), (seed,), in_place=((seed, values[-1]),), phase="calc_derivative"))
    for index, node in reversed(list(enumerate(nodes))):
        before, incoming, weight = values[index], gradient(values[index + 1]), weights[node]
        where = {"node": node, "cost": 0.001}
        graph.add(Op(f"{node}:dw", (incoming, before), (gradient(weight),), phase="calc_gradient", **where))
        graph.add(Op(f"{node}:dx", (incoming, weight), (gradient(before),), phase="calc_derivative", **where))
        if index != 2:
            graph.add(Op(f"{node}:update", (gradient(weight),), mutates=(weight,), phase="apply_gradient", **where))
    return graph


def chain_plan(*nodes, **options):
    graph = chain_graph(nodes) if nodes else chain_graph()
    return replace(make_plan(graph, **options), unplanned_bytes=40 * MIB)


def hostile_plan():
    return chain_plan(HOSTILE, "<b>", "__proto__", "constructor.toString", "head")


def deep_plan():
    """Twelve nodes under a budget that forces recomputation."""
    nodes = [f"body.{index}" for index in range(12)]
    return chain_plan(*nodes, budget=chain_plan(*nodes).peak_bytes * 4 // 5)
