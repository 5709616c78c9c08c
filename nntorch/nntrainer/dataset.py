"""nntrainer's .dat files: float32 samples back to back, each every input and then every label."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from nntorch.files import PathLike
from nntorch.network import Network


class DatFile(Dataset[tuple[Tensor, ...]]):
    """The samples in a file, as tuples with the network's input and label shapes. Only those asked for are read."""

    def __init__(self, path: PathLike, network: Network) -> None:
        self.path = Path(path).absolute()
        self.shapes = network.input_shapes + network.label_shapes
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.sample_bytes = 4 * sum(self.sizes)
        # A model may be planned, or given other data, where its own file is absent.
        if self.path.exists():
            len(self)

    def __len__(self) -> int:
        size = self.path.stat().st_size
        count = size // self.sample_bytes
        if size % self.sample_bytes or not count:
            expected = " or ".join(f"{n * self.sample_bytes:,}" for n in (count, count + 1) if n)
            shapes = " + ".join(":".join(map(str, shape)) for shape in self.shapes)
            raise ValueError(
                f"{self.path} has {size:,} bytes, but a multiple of {self.sample_bytes} was expected, such as "
                f"{expected}: a sample of this model is {shapes} float32 values, inputs and then one-hot labels."
            )
        return count

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return tuple(part[0] for part in self.read([range(len(self))[index]]))

    def read(self, indices: Sequence[int]) -> tuple[Tensor, ...]:
        """A batch of these samples."""
        parts = [np.empty((len(indices), size), "<f4") for size in self.sizes]
        # Plain reads, since the pages of a mapped file would count as this process's memory.
        with self.path.open("rb") as file:
            for row, index in enumerate(indices):
                file.seek(index * self.sample_bytes)
                if sum(file.readinto(part[row].data) for part in parts) != self.sample_bytes:
                    raise ValueError(f"{self.path} ends inside sample {index}.")
        return tuple(
            torch.from_numpy(part).view(len(indices), *shape) for part, shape in zip(parts, self.shapes, strict=True)
        )

    def batches(self, batch_size: int, order: Sequence[int] | None = None) -> Iterator[tuple[Tensor, ...]]:
        """The samples in `order`, by default the file's. A last incomplete batch is dropped, as in nntrainer."""
        order = range(len(self)) if order is None else order
        for start in range(0, len(order) - batch_size + 1, batch_size):
            yield self.read(order[start : start + batch_size])
