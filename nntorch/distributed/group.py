"""What every use of a process group needs: a check that the ranks agree, and failures that say what happened."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from nntorch.errors import RankError

_SHOWN_DIFFERENCES = 3
_UNUSED_TAG = 2**31 - 1


@contextmanager
def communicating(group: "dist.ProcessGroup", doing: str) -> Iterator[None]:
    """Put the start of a collective, and the wait for it, inside. `doing` is as in "averaging gradients"."""
    try:
        yield
    except RankError:
        raise
    except RuntimeError as error:  # gloo raises nothing more specific.
        abandon(group)  # A third rank may be waiting for this one.
        raise RankError(
            f"Rank {group.rank()} of {group.size()} lost the others while {doing}. One of them has died, failed, or "
            "not made the same call within the group's timeout; its own output has the cause. Restart all ranks from "
            f"a checkpoint. torch.distributed said: {error}"
        ) from error


def abandon(group: "dist.ProcessGroup") -> None:
    """Make the collectives of the other ranks fail now, although this process lives on. The group is of no more use."""
    if "gloo" not in dist.get_backend_config(group):
        with suppress(RuntimeError):
            group.abort()
        return
    # gloo has no abort, but it closes all its connections when a wait times out.
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


@contextmanager
def imagined_ranks(count: int) -> Iterator[None]:
    """For planning without processes: inside, `dist.group.WORLD` has `count` ranks, and all answer as this one does."""
    if count == 1:
        yield
        return
    from torch.testing._internal.distributed.fake_pg import FakeStore  # Importing it registers the backend.

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)
    try:
        yield
    finally:
        dist.destroy_process_group()


def message_device(group: "dist.ProcessGroup") -> torch.device:
    """Where the group takes small tensors: on the CPU if it can."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return torch.device("cpu" if "cpu" in kinds else kinds[0])


def gather_texts(group: "dist.ProcessGroup", text: str, doing: str) -> list[str]:
    """Every rank's text, by rank. Unlike `all_gather_object`, it unpickles nothing that came over the network."""
    device, data = message_device(group), list(text.encode())
    with communicating(group, doing):
        lengths = [torch.zeros(1, dtype=torch.int64, device=device) for _ in range(group.size())]
        dist.all_gather(lengths, torch.tensor([len(data)], device=device), group)
        padding = [0] * (max(map(int, lengths)) + 1 - len(data))
        own = torch.tensor(data + padding, dtype=torch.uint8, device=device)
        texts = [torch.empty_like(own) for _ in lengths]
        dist.all_gather(texts, own, group)
    return [bytes(each[: int(length)].tolist()).decode() for each, length in zip(texts, lengths, strict=True)]


def agree(group: "dist.ProcessGroup", subject: str, description: Mapping[str, object]) -> None:
    """Raise RankError on every rank, naming what differs, unless all give the same entries in the same order.

    Values are compared as `str` gives them. `subject` is as in "the model".
    """
    own = json.dumps({key: str(value) for key, value in description.items()})
    first, *others = map(json.loads, gather_texts(group, own, f"comparing {subject}"))
    for rank, other in enumerate(others, 1):
        if found := _differences(first, other, rank):
            more = f", and {len(found) - _SHOWN_DIFFERENCES} more" if len(found) > _SHOWN_DIFFERENCES else ""
            raise RankError(
                f"The ranks differ in {subject}: {'; '.join(found[:_SHOWN_DIFFERENCES])}{more}. "
                "Build it in the same way on every rank."
            )


def _differences(first: Mapping[str, str], other: Mapping[str, str], rank: int) -> list[str]:
    values = [
        f"{key} is {first.get(key, 'absent')} on rank 0 and {other.get(key, 'absent')} on rank {rank}"
        for key in {**first, **other}
        if first.get(key) != other.get(key)
    ]
    moved = (f"rank 0 has {a} where rank {rank} has {b}" for a, b in zip(first, other, strict=False) if a != b)
    return values or list(moved)
