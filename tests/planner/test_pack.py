import random
from itertools import combinations, islice, permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planner import Buffer, lower_bound, pack
from planner.packing import height
from planner.packing.greedy import first_fit, skyline
from planner.packing.problem import Problem
from planner.packing.search import improve

seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def problems(most, least_bytes=0, least_steps=0):
    row = st.tuples(st.integers(least_bytes, 9), st.integers(-2, 8), st.integers(least_steps, 5))
    return st.lists(row, min_size=least_bytes, max_size=most).map(
        lambda rows: [Buffer(str(i), size, start, start + steps) for i, (size, start, steps) in enumerate(rows)]
    )


def together(a, b):
    return max(a.start, b.start) < min(a.stop, b.stop)


def assert_disjoint(buffers, offsets):
    assert offsets.keys() == {b.name for b in buffers}
    assert min(offsets.values(), default=0) >= 0
    for a, b in combinations(buffers, 2):
        low, high = max(offsets[a.name], offsets[b.name]), min(offsets[a.name] + a.nbytes, offsets[b.name] + b.nbytes)
        assert not (together(a, b) and low < high), (a, b)


def best_height(buffers):
    """Dropping the buffers in order of their offsets rebuilds any packing, so some order gives the best one."""

    def dropped(order):
        tops = {}
        for b in order:
            tops[b] = b.nbytes + max((top for other, top in tops.items() if together(b, other)), default=0)
        return max(tops.values())

    return min(map(dropped, permutations(buffers)))


def jigsaw(seed, pieces):
    """A 1000 by 1000 square cut into rectangles, which therefore fit in a height of 1000 with no gap."""
    choices, parts = random.Random(seed), [(1000, 0, 1000)]
    while len(parts) < pieces:
        parts.sort(key=lambda part: part[0] * (part[2] - part[1]))
        size, start, stop = parts.pop()
        share = choices.uniform(0.2, 0.8)
        if choices.random() < 0.5:
            parts += [(cut := int(size * share), start, stop), (size - cut, start, stop)]
        else:
            parts += [(size, start, cut := start + int((stop - start) * share)), (size, cut, stop)]
    return [Buffer(str(i), *part) for i, part in enumerate(parts)]


def test_buffer_takes_over_space_freed_at_its_first_step():
    assert pack([Buffer("early", 64, 0, 2), Buffer("late", 64, 2, 5)]) == {"early": 0, "late": 0}


@seeded
@given(problems(25), st.sampled_from([1, 3, 4]))
def test_packings_are_aligned_and_disjoint(buffers, alignment):
    offsets = pack(buffers, alignment=alignment, time_limit=0.01)
    assert_disjoint(buffers, offsets)
    assert all(offset % alignment == 0 for offset in offsets.values())


@seeded
@given(problems(25), st.sampled_from([1, 4]))
def test_lower_bound_is_the_fullest_step(buffers, alignment):
    rounded = {b: len(range(0, b.nbytes, alignment)) * alignment for b in buffers}
    fullest = max(sum(size for b, size in rounded.items() if b.start <= step < b.stop) for step in range(-2, 14))
    assert lower_bound(buffers, alignment=alignment) == fullest


@seeded
@given(problems(6, least_bytes=1, least_steps=1))
def test_tiny_problems_reach_the_height_of_brute_force(buffers):
    assert height(buffers, pack(buffers, alignment=1)) == best_height(buffers)


@seeded
@given(problems(25, least_bytes=1, least_steps=1), st.sampled_from([first_fit, skyline]), st.integers(0, 99))
def test_each_heuristic_is_disjoint_in_any_order(buffers, place, seed):
    problem = Problem.of(buffers, 1)
    offsets = place(problem, np.random.default_rng(seed).permutation(len(buffers)))
    assert_disjoint(buffers, dict(zip(problem.names, offsets.tolist(), strict=True)))


@pytest.mark.parametrize("most_cells", [1, 2**16])
@pytest.mark.parametrize("seed", range(4))
def test_search_improves_on_a_plain_stack_and_stays_disjoint(seed, most_cells, monkeypatch):
    monkeypatch.setattr("planner.packing.search._MAX_CELLS", most_cells)
    buffers = jigsaw(seed, 40)
    problem = Problem.of(buffers, 1)
    *_, offsets = islice(improve(problem, problem.size.cumsum() - problem.size, problem.bound), 1500)
    assert_disjoint(buffers, dict(zip(problem.names, offsets.tolist(), strict=True)))
    assert problem.height(offsets) < 1250


def test_search_solves_jigsaws_that_the_heuristics_miss():
    one_pass = []
    for buffers in (jigsaw(seed, 40) for seed in range(6)):
        offsets = pack(buffers, alignment=1)
        assert_disjoint(buffers, offsets)
        assert height(buffers, offsets) <= 1010
        one_pass.append(height(buffers, pack(buffers, alignment=1, time_limit=0)))
    assert max(one_pass) > 1050


def test_without_a_time_limit_the_result_repeats():
    buffers = jigsaw(1, 40)
    assert pack(buffers, alignment=1) == pack(iter(buffers), alignment=1)


def test_time_limit_ends_a_search_that_cannot_reach_the_bound():
    rows = [(2, 0, 1), (2, 0, 2), (1, 1, 3), (1, 1, 4), (1, 2, 4), (1, 2, 3), (2, 3, 5), (2, 4, 5)]
    buffers = [Buffer(str(i), *row) for i, row in enumerate(rows)]
    assert lower_bound(buffers, alignment=1) == 4
    assert height(buffers, pack(buffers, alignment=1, time_limit=0.05)) == best_height(buffers) == 5


@pytest.mark.parametrize(
    ("buffers", "options", "message"),
    [
        ([Buffer("a", 1, 0, 1), Buffer("a", 1, 1, 2)], {}, "2 buffers are named 'a'"),
        ([Buffer("a", -1, 0, 1)], {}, "name='a'.*size of at least 0"),
        ([Buffer("a", 1, 2, 1)], {}, "name='a'.*not before its start"),
        ([Buffer("a", 2**61, 0, 1)], {}, "limit"),
        ([Buffer("a", 1, 0, 2**63)], {}, "64 bits"),
        ([], {"alignment": 0}, "alignment is 0"),
        ([], {"time_limit": float("nan")}, "time limit is nan"),
    ],
)
def test_bad_problems_are_refused(buffers, options, message):
    with pytest.raises(ValueError, match=message):
        pack(buffers, **options)
