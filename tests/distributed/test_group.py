import os

import pytest
import torch
import torch.distributed as dist
from distributed import ranks

from nntorch import RankError
from nntorch.distributed.group import agree, communicating


def _compare(descriptions):
    try:
        agree(dist.group.WORLD, "the model", descriptions[dist.get_rank()])
    except RankError as error:
        return str(error)


def test_ranks_that_agree_go_on():
    assert ranks.run(3, _compare, [{"fc": (2, 3), "größe": None}] * 3) == [None] * 3


@pytest.mark.parametrize(
    ("odd", "expected"),
    [
        ({"a": 1, "b": 30}, "b is 2 on rank 0 and 30 on rank 2"),
        ({"a": 1}, "b is 2 on rank 0 and absent on rank 2"),
        ({"b": 2, "a": 1}, "rank 0 has a where rank 2 has b"),
    ],
)
def test_every_rank_is_told_what_differs(odd, expected):
    messages = ranks.run(3, _compare, [{"a": 1, "b": 2}, {"a": 1, "b": 2}, odd])
    assert len(set(messages)) == 1 and expected in messages[0]


def _sum_without_the_last():
    dist.barrier()
    if dist.get_rank() == dist.get_world_size() - 1:
        os._exit(1)
    with communicating(dist.group.WORLD, "adding up"):
        dist.all_reduce(torch.ones(1 << 16))


@pytest.mark.parametrize("size", [2, 3])
def test_a_rank_that_dies_is_an_error_on_the_others(size):
    *others, last = ranks.outcomes(size, _sum_without_the_last)
    assert isinstance(last, ranks.Died)
    assert all(isinstance(error, RankError) and "while adding up" in str(error) for error in others)
