import itertools
import subprocess
import sys
from dataclasses import replace

import networkx as nx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from planner import BudgetError, Graph, GraphError, Op, Placement, PlanError, Pool, make_plan
from planner.check import check
from planner.graph import dependencies
from planner.lifespans import most_alive
from planner.place import place
from planner.prune import prune

KIB = 1024


def chain(layers, frozen=(), dangling=False):
    """x -> h0 -> ... -> loss with its backward and updates, all of it declared whether it is needed or not."""
    graph = Graph(loss="loss")
    names = [graph.request("x", (256,), role="input", external=True)]
    for i in range(layers):
        graph.request(f"w{i}", (16,), role="weight", external=True, requires_grad=i not in frozen)
        names.append(graph.request(f"h{i}", (256,)))
        graph.add(Op(f"f{i}", reads=(names[i], f"w{i}"), writes=(names[-1],), cost=1))
    if dangling:
        graph.add(Op("side", reads=("h0",), writes=(graph.request("aux", (256,)),)))
        graph.request("aux:grad", (256,))
    graph.add(Op("loss", reads=(names[-1],), writes=(graph.request("loss", ()),), cost=1))
    graph.add(Op("seed", reads=("loss", names[-1]), writes=(graph.request(f"{names[-1]}:grad", (256,)),), cost=1))
    for i in reversed(range(layers)):
        incoming = f"h{i}:grad"
        graph.add(Op(f"dw{i}", reads=(incoming, names[i]), writes=(graph.request(f"w{i}:grad", (16,)),), cost=1))
        graph.add(Op(f"dx{i}", reads=(incoming, f"w{i}"), writes=(graph.request(f"{names[i]}:grad", (256,)),), cost=1))
        if dangling and i == 1:
            graph.add(Op("dside", reads=("aux:grad",), writes=("h0:grad",)))
    for i in range(layers):
        graph.add(Op(f"update{i}", reads=(f"w{i}:grad",), mutates=(f"w{i}",)))
    return graph


def order(plan):
    return [step.name for step in plan.steps]


@pytest.mark.parametrize("requests", list(itertools.permutations([{}, {"role": "weight"}, {"requires_grad": True}])))
def test_requests_for_one_name_merge_in_any_order(requests):
    graph = Graph()
    for fields in requests:
        graph.request("w", (2, 3), **fields)
    assert [(t.role, t.requires_grad, t.nbytes) for t in graph.tensors.values()] == [("weight", True, 24)]


@pytest.mark.parametrize(("shape", "dtype"), [((3, 2), "float32"), ((2, 3), "int32")])
def test_requests_that_disagree_are_refused(shape, dtype):
    graph = Graph()
    graph.request("w", (2, 3))
    with pytest.raises(GraphError, match=r"'w'.*float32 \(2, 3\)"):
        graph.request("w", shape, dtype)


def test_a_view_keeps_its_base_alive_and_shares_its_memory():
    graph = Graph(outputs=["y"])
    graph.view("row", "a", (4,), base_offset=16)
    graph.add(Op("make", writes=(graph.request("a", (2, 4)),)))
    graph.add(Op("other", writes=(graph.request("b", (8,)),), effect=True, after=("make",)))
    graph.add(Op("use", reads=("row", "b"), writes=(graph.request("y", (4,)),)))
    plan = make_plan(graph)
    assert [(p.start, p.stop) for p in plan.tensors["a"].placements] == [(0, 3)]
    pool = Pool(plan.arena_bytes)
    pool.view(plan, "a").copy_(torch.arange(8).view(2, 4))
    assert pool.view(plan, "row").tolist() == [4, 5, 6, 7]


def test_gradients_exist_only_between_a_trainable_weight_and_the_loss():
    plan = make_plan(chain(4, frozen={0, 2}, dangling=True))
    gradients = {name for name in plan.tensors if name.endswith(":grad")}
    assert gradients == {"h3:grad", "h2:grad", "h1:grad", "w3:grad", "w1:grad"}
    assert set(plan.elided) == {"aux:grad", "h0:grad", "x:grad", "w0:grad", "w2:grad"}
    assert not {"dside", "dx1", "dw0", "dw2", "update0", "update2"} & set(order(plan))


def test_a_weight_is_updated_right_after_its_last_use():
    steps = order(make_plan(chain(3)))
    assert steps.index("dx2") < steps.index("update2") < steps.index("dw0")


def test_an_op_overwrites_its_input_only_where_that_dies():
    graph = Graph(outputs=["d"])
    for name in "abcd":
        graph.request(name, (16,))
    graph.add(Op("a", writes=("a",)))
    graph.add(Op("b", reads=("a",), writes=("b",), in_place=(("b", "a"),)))
    graph.add(Op("c", reads=("b",), writes=("c",), in_place=(("c", "b"),)))
    graph.add(Op("d", reads=("a", "c"), writes=("d",), in_place=(("d", "a"), ("d", "c"))))
    plan = make_plan(graph)
    assert plan.in_place == ((2, "c", "b"), (3, "d", "a"))
    assert plan.arena_bytes == plan.lower_bound_bytes == 128


def test_mistakes_are_named():
    graph = Graph(outputs=["a"])
    graph.add(Op("first", reads=(graph.request("b", (1,)),), writes=(graph.request("a", (1,)),)))
    with pytest.raises(GraphError, match="'b' is needed, but no op writes it"):
        make_plan(graph)
    graph.add(Op("second", reads=("a",), writes=("b",)))
    with pytest.raises(GraphError, match="first -> second -> first"):
        make_plan(graph)
    graph.add(Op("third", reads=("typo",)))
    with pytest.raises(GraphError, match="'third' names 'typo'"):
        make_plan(graph)


def test_budgets_hold_and_a_tighter_one_never_gives_a_higher_peak():
    graph = chain(24)
    with pytest.raises(BudgetError) as refusal:
        make_plan(graph, budget=1)
    minimum, free = refusal.value.minimum_bytes, make_plan(graph)
    budgets = range(minimum, free.peak_bytes + KIB, KIB)
    plans = [make_plan(graph, budget=budget) for budget in budgets]
    peaks = [plan.peak_bytes for plan in plans]
    assert peaks == sorted(peaks)
    assert all(peak <= budget for peak, budget in zip(peaks, budgets, strict=True))
    assert plans[0].arena_bytes <= 8 * KIB < 24 * KIB <= free.arena_bytes
    assert plans[-1].seconds == free.seconds


def test_cheap_swapping_is_chosen_over_recomputation():
    plan = make_plan(chain(12), budget=8 * KIB, swap_bandwidth=1e6)
    assert {step.added for step in plan.steps} == {None, "swap_out", "swap_in"}


def sending(in_flight):
    """A buffer is idle between a start and a wait, while two others need room."""
    graph = Graph(outputs=["sum"])
    for name in ("sent", "a", "b"):
        graph.request(name, (256,))
    graph.request("turn", (), role="buffer", external=True)
    graph.add(Op("fill", writes=("sent",), cost=1))
    graph.add(Op("start", mutates=("sent", "turn"), in_flight=in_flight))
    graph.add(Op("first", reads=("turn",), writes=("a",)))
    graph.add(Op("second", reads=("a",), writes=("b",)))
    graph.add(Op("third", reads=("b",), mutates=("turn",)))
    graph.add(Op("wait", mutates=("sent", "turn")))
    graph.add(Op("use", reads=("sent",), writes=(graph.request("sum", ()),)))
    return graph


def test_a_tensor_in_flight_is_not_swapped_out_and_the_checker_knows_it():
    swapping = make_plan(sending(()), budget=2 * KIB + 64, swap_bandwidth=1e6)
    assert len(swapping.tensors["sent"].placements) == 2
    with pytest.raises(BudgetError) as refusal:
        make_plan(sending(("sent",)), budget=2 * KIB + 64, swap_bandwidth=1e6)
    assert refusal.value.minimum_bytes >= 3 * KIB

    steps = tuple(replace(step, in_flight=("sent",)) if step.name == "start" else step for step in swapping.steps)
    with pytest.raises(PlanError, match="while it is in flight"):
        check(replace(swapping, steps=steps), prune(sending(("sent",))))


def test_the_checker_catches_a_short_lifespan_an_overlap_and_an_early_update():
    work = prune(chain(3))
    plan = place(work.ops, work)
    check(plan, work)

    def moved(name, placement):
        return replace(plan, tensors={**plan.tensors, name: replace(plan.tensors[name], placements=(placement,))})

    h0, h1 = (plan.tensors[name].placements[0] for name in ("h0", "h1"))
    with pytest.raises(PlanError, match="'h0' outside its lifespan"):
        check(moved("h0", Placement(h0.offset, h0.start, h0.stop - 1)), work)
    with pytest.raises(PlanError, match="overlaps"):
        check(moved("h1", Placement(h0.offset, h1.start, h1.stop)), work)
    steps = [op for op in work.ops if op.name != "update2"]
    steps.insert([op.name for op in steps].index("dx2"), work.ops[-1])
    with pytest.raises(PlanError, match=r"'dx2'.*'w2' as left by 'update2'"):
        check(place(steps, work), work)


@st.composite
def graphs(draw, most):
    graph = Graph()
    names = [graph.request("w", (16,), role="weight", external=True)]
    for i in range(draw(st.integers(2, most))):
        reads = tuple(draw(st.lists(st.sampled_from(names), max_size=3, unique=True)))
        kind = draw(st.sampled_from(["pure"] * 5 + ["random", "mutate"]))
        if kind == "mutate":
            graph.add(Op(f"op{i}", reads=reads, mutates=(draw(st.sampled_from(names)),), cost=1))
            continue
        names.append(graph.request(f"t{i}", (16 * draw(st.integers(0, 4)),)))
        in_place = tuple((names[-1], name) for name in reads if draw(st.booleans()))
        graph.add(Op(f"op{i}", reads, (names[-1],), in_place=in_place, random=kind == "random", cost=1))
    graph.outputs = names[-1:]
    return graph


def evaluate(steps, address):
    """Run on symbolic values kept by address, so that a clobbered tensor changes the result."""
    memory, swapped, draws = {}, {}, 0
    for index, op in enumerate(steps):
        values = tuple(tuple(memory.get(cell) for cell in address(n, index)) for n in (*op.reads, *op.mutates))
        draws += op.random
        if op.added == "swap_out":
            swapped[op.reads[0]] = values[0][0]
        for name in (*op.writes, *op.mutates):
            value = swapped[name] if op.added == "swap_in" else hash((op.name, values, op.random and draws))
            memory.update(dict.fromkeys(address(name, index), value))
    return memory


@settings(derandomize=True, max_examples=150, deadline=None)
@given(graphs(30), st.sampled_from([None, 100.0]))
def test_the_smallest_plan_computes_what_the_declared_order_does(graph, swap_bandwidth):
    with pytest.raises(BudgetError) as refusal:
        make_plan(graph, budget=0, swap_bandwidth=swap_bandwidth)
    plan = make_plan(graph, budget=refusal.value.minimum_bytes, swap_bandwidth=swap_bandwidth)

    def named(name, _):
        return [(name, cell) for cell in range(graph.tensors[name].nbytes // 64)]

    def placed(name, step):
        if name == "w":
            return named(name, step)
        (span,) = [span for span in plan.tensors[name].placements if span.start <= step < span.stop]
        return range(span.offset // 64, (span.offset + plan.tensors[name].nbytes) // 64)

    expected, actual = evaluate(graph.ops.values(), named), evaluate(plan.steps, placed)
    for name in ("w", *graph.outputs):
        assert [actual.get(c) for c in placed(name, len(plan.steps) - 1)] == [expected.get(c) for c in named(name, 0)]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(graphs(7))
def test_the_order_lies_between_the_best_of_all_orders_and_the_declared_one(graph):
    work = prune(graph)
    orders = nx.all_topological_sorts(dependencies(work.ops))
    by_name = {op.name: op for op in work.ops}
    best = min(most_alive([by_name[name] for name in names], work) for names in orders)
    assert best <= make_plan(graph).lower_bound_bytes <= most_alive(work.ops, work)


def test_planning_imports_neither_torch_nor_nntorch():
    code = "import sys, planner; planner.make_plan(planner.Graph()); print({'torch', 'nntorch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
