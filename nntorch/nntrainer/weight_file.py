"""nntrainer's .bin files: float32 weights, then optionally "adam" with its moments, then the epoch and iteration."""

import math
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from nntorch.errors import GraphError
from nntorch.files import PathLike, replacing
from nntorch.layers import Weight
from nntorch.layers.part import WHOLE
from nntorch.layers.properties import log
from nntorch.network import LayerNode, Network
from nntorch.nntrainer.optimizers import MOMENTS

MARKER = b"adam"
COUNTERS = struct.Struct("<II")
#: No run has this many epochs, and the bits of nearly every float32 weight read as more.
_PLAUSIBLE_EPOCHS = 2**24


class Counters(NamedTuple):
    epoch: int = 0
    iteration: int = 0


class _Entry(NamedTuple):
    node: LayerNode
    name: str
    layout: Weight
    has_moments: bool

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.layout.shape)

    def read(self, file: BinaryIO) -> Tensor:
        whole = self.layout.from_file(torch.from_numpy(np.fromfile(file, "<f4", self.nbytes // 4)))
        return (self.node.part_of(self.name) or WHOLE).of(whole)

    def write(self, file: BinaryIO, values: Tensor) -> None:
        file.write(
            self.layout.to_file(values.detach()).float().contiguous().cpu().numpy().astype("<f4", copy=False).data
        )


def _entries(network: Network) -> list[_Entry]:
    """The weights in the file's order. A shared one is at its last user if it is trained, and else at its first."""
    entries: dict[tuple[LayerNode, str], _Entry] = {}
    for node in network.execution_order:
        if node.weight_names() and not node.declared:
            raise GraphError(f"Node {node.spec} wraps a module, which a .bin file cannot hold; use save_checkpoint.")
        for name, layout in node.declared.items():
            key, trained = node.owner(name), node.stored(name).requires_grad
            shared = key in entries
            if trained and shared:
                del entries[key]
            entries.setdefault(key, _Entry(node, name, layout, trained and not shared))
    return list(entries.values())


def save_bin(
    network: Network, path: PathLike, optimizer: Optimizer | None = None, counters: tuple[int, int] | None = None
) -> None:
    """Write the weights atomically; with an Adam `optimizer` its moments too, and then (epoch, iteration) if given."""
    entries = _entries(network)
    if any(entry.node.part_of(entry.name) for entry in entries):
        raise GraphError(
            "This rank holds only a part of the weights. Call save_checkpoint on every rank, load that into the "
            "network without a process_group, and save that one."
        )
    with replacing(path) as partial, partial.open("wb") as file:
        for entry in entries:
            quantized = entry.node.quantized(entry.name)
            entry.write(file, quantized.integers * quantized.scale if quantized else entry.node.stored(entry.name))
        if optimizer is not None and "betas" in optimizer.defaults:
            file.write(MARKER)
            for entry in entries:
                weight = entry.node.stored(entry.name)
                for key in MOMENTS if entry.has_moments else ():
                    state = optimizer.state.get(weight, {})
                    entry.write(file, state[key] if key in state else torch.zeros_like(weight))
        if counters is not None:
            file.write(COUNTERS.pack(*counters))


def _read_tail(path: Path, file: BinaryIO, weight_bytes: int, moment_bytes: int) -> tuple[bool, Counters]:
    """Whether the file has moments, and its counters. Refuses a file that is not for weights of this size."""
    size = path.stat().st_size
    file.seek(weight_bytes)
    first = file.read(4)
    marked = first == MARKER
    rest = size - weight_bytes - len(MARKER) * marked
    # The marker proves where the weights end. Without it, a tail of 8 bytes might be two more weights.
    plausible = marked or int.from_bytes(first, "little") < _PLAUSIBLE_EPOCHS
    if not plausible or not 0 <= rest <= COUNTERS.size + moment_bytes * marked:
        raise ValueError(
            f"{path} has {size:,} bytes, but this network's weights take {weight_bytes} bytes, which may be followed "
            f"by 'adam', {moment_bytes:,} bytes of its moments, and 8 of counters. Nothing was loaded."
        )
    has_moments = marked and rest >= moment_bytes and rest != COUNTERS.size
    rest -= moment_bytes * has_moments
    if rest not in (0, COUNTERS.size):
        log.warning("%s is cut short after its weights; what remains of its training state is ignored.", path)
    file.seek(size - rest)
    return has_moments, Counters(*COUNTERS.unpack(file.read())) if rest == COUNTERS.size else Counters()


def load_bin(network: Network, path: PathLike, optimizer: Optimizer | None = None) -> Counters:
    """Load the weights, and into an Adam `optimizer` any moments. Returns the file's epoch and iteration, or zeros."""
    path, entries = Path(path), _entries(network)
    if any(entry.node.stored(entry.name).is_meta for entry in entries):
        raise ValueError(f"The network is on the meta device, so it cannot hold the weights in {path}.")
    weight_bytes = sum(entry.nbytes for entry in entries)
    with_moments = [entry for entry in entries if entry.has_moments]
    with path.open("rb") as file:
        has_moments, counters = _read_tail(path, file, weight_bytes, 2 * sum(entry.nbytes for entry in with_moments))
        file.seek(0)
        for entry in entries:
            entry.node.set_weights({entry.name: entry.read(file)})
        if has_moments and optimizer is not None and "betas" in optimizer.defaults:
            file.seek(weight_bytes + len(MARKER))
            for entry in with_moments:
                weight = entry.node.stored(entry.name)
                moments = {key: torch.empty_like(weight).copy_(entry.read(file)) for key in MOMENTS}
                optimizer.state[weight] = {"step": torch.tensor(float(counters.iteration)), **moments}
    return counters
