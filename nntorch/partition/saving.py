"""Has rank 0 write whole tensors from every rank's parts, without needing memory for them."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from nntorch.distributed.group import agree, gather_texts
from nntorch.errors import RankError
from nntorch.layers.part import WHOLE, Part
from nntorch.partition.team import Team


def write_whole(
    team: Team,
    tensors: Mapping[str, Tensor],
    parts: Mapping[int, Part],
    path: Path,
    write: Callable[[Mapping[str, Tensor]], None],
) -> None:
    """`parts` is by the id of a tensor. When this returns on any rank, the file is complete."""
    shapes = {key: parts.get(id(tensor), WHOLE).whole_shape(tensor.shape) for key, tensor in tensors.items()}
    agree(team.group, "what they save", {key: (tensors[key].dtype, shape) for key, shape in shapes.items()})
    divided = {key: parts[id(tensor)] for key, tensor in tensors.items() if id(tensor) in parts}
    whole: dict[str, Tensor] = {}
    with ExitStack() as stack:
        with _failing_together(team, path):
            if team.rank == 0 and divided:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(".parts", path.name, path.parent)))
                whole = {key: _on_file(folder / str(k), shapes[key], tensors[key]) for k, key in enumerate(divided)}
        for key, part in divided.items():
            _gather(team, tensors[key].detach(), part, whole.get(key))
        with _failing_together(team, path):
            if team.rank == 0:
                write({**tensors, **whole})


def _on_file(path: Path, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """The system can take these pages back at any time. They are written first, so that a full disk is an error."""
    with path.open("wb") as file:
        nbytes, block = math.prod(shape) * like.element_size(), bytes(1 << 20)
        file.writelines(block[: nbytes - start] for start in range(0, nbytes, len(block)))
    return torch.from_file(str(path), shared=True, size=math.prod(shape), dtype=like.dtype, device="cpu").view(shape)


def _gather(team: Team, own: Tensor, part: Part, whole: Tensor | None) -> None:
    """One rank's part at a time. Only rank 0 gives `whole`."""
    for sender in range(team.count):
        theirs = replace(part, rank=sender)
        size = own.numel() // part.size * theirs.size
        sent = [size * (team.rank == sender and other == 0) for other in range(team.count)]
        received = [size * (team.rank == 0 and other == sender) for other in range(team.count)]
        flat = team.exchange(own.flatten()[: sum(sent)], sent, received)
        if whole is not None:
            window = theirs.window(whole)
            window.copy_(flat.view(window.shape))


@contextmanager
def _failing_together(team: Team, path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        gather_texts(team.group, repr(error), "saving a checkpoint")
        raise
    if failure := gather_texts(team.group, "", "saving a checkpoint")[0]:
        raise RankError(f"Rank 0 could not write {path}: {failure}")
