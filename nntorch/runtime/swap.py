"""Tensors that live in a file.

A swapped weight or moment is a shared mapping of the file, so it stays an ordinary tensor to `state_dict`, to
evaluation and to saving. Reading it brings its pages in, and `release` hands them back without losing anything.
"""

import ctypes
import mmap
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil
import torch
from torch import Tensor

from nntorch.runtime.process import libc

#: Smaller tensors stay in memory, since each costs system calls at every use.
SWAP_FROM = 1 << 18
_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
_CHUNK = 4 << 20
_SWEEP_SECONDS = 0.005
_MADV_PAGEOUT = 21


class SwapFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        if not self.path.is_dir():
            raise NotADirectoryError(f"swap_dir is {str(path)!r}, which is not a folder. Create it first.")
        mounts = [mount for mount in psutil.disk_partitions(all=True) if self.path.is_relative_to(mount.mountpoint)]
        kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
        if kind in _IN_MEMORY:
            raise ValueError(f"swap_dir {str(path)!r} is on {kind}, which is itself memory. Choose a folder on a disk.")

    def reserve(self, sizes: Sequence[int]) -> list["Region"]:
        """Zeroed regions of a new file. It has no name, so nobody else can open it and it is gone after a crash."""
        padded = [-(-size // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY for size in sizes]
        if not padded:
            return []
        with tempfile.TemporaryFile(dir=self.path) as file:
            try:
                os.posix_fallocate(file.fileno(), 0, sum(padded))
            except OSError as error:
                needed = f"Could not reserve {sum(padded):,} bytes of swap in {self.path} ({error.strerror})"
                raise OSError(error.errno, f"{needed}. Free some space, or choose another swap_dir.") from None
            mapping = _Mapping(file.fileno(), sum(padded))
        _SWEEPER.watch(mapping)
        regions, start = [], 0
        for size, room in zip(sizes, padded, strict=True):
            regions.append(Region(mapping, start, size))
            start += room
        return regions


def has_aliases(tensor: Tensor) -> bool:
    """The tensor is one user of its storage, and the Python object for that storage is another."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


class _Mapping(mmap.mmap):
    """Tensors keep it alive, and it can be referred to weakly."""

    @property
    def address(self) -> int:
        return torch.frombuffer(self, dtype=torch.uint8).data_ptr()


class Region:
    def __init__(self, mapping: _Mapping, start: int, nbytes: int) -> None:
        self._mapping, self._start, self.nbytes = mapping, start, nbytes

    @classmethod
    def holding(cls, tensor: Tensor) -> "Region | None":
        """The region that a tensor's storage lies in, if it was swapped before."""
        storage = tensor.untyped_storage()
        for mapping in _SWEEPER.mappings():
            if 0 <= (start := storage.data_ptr() - mapping.address) < len(mapping):
                return cls(mapping, start, storage.nbytes())
        return None

    def bytes(self) -> Tensor:
        """With a storage of its own, so that saving it writes only this region."""
        return torch.frombuffer(self._mapping, dtype=torch.uint8, count=self.nbytes, offset=self._start)

    def like(self, tensor: Tensor) -> Tensor:
        blank = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return blank.set_(self.bytes().untyped_storage(), 0, tensor.shape, tensor.stride())

    def take(self, source: Tensor) -> Tensor:
        """A copy of a dense tensor, made without holding much of it twice."""
        target = self.like(source)
        pieces = (t.as_strided((t.numel(),), (1,)).split(_CHUNK // t.element_size()) for t in (target, source.detach()))
        for to, piece in zip(*pieces, strict=True):
            to.copy_(piece)
            self.release()
            # The source may be a checkpoint that is mapped from a file, whose pages would otherwise pile up.
            page = piece.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
            libc().madvise(ctypes.c_void_p(page), ctypes.c_size_t(piece.nbytes), _MADV_PAGEOUT)
        return target

    def house(self, weight: Tensor, others: Iterable[Tensor]) -> None:
        """Move a weight here, with every tensor that shares its storage, or at the least those among `others`."""
        if Region.holding(weight):
            return
        moved, storage = self.take(weight), weight.untyped_storage()
        # The bytes of a storage that cannot be resized may be numpy's to use as well, so they must stay where they are.
        if storage.resizable() and hasattr(storage, "_swap_data_ptr_"):
            storage._swap_data_ptr_(moved.untyped_storage())
            return
        for tensor in [weight, *(other for other in others if other.untyped_storage() is storage)]:
            blank = torch.empty(0, dtype=tensor.dtype, device="cpu")
            tensor.data = blank.set_(moved.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())

    def store(self, source: Tensor) -> None:
        for to, piece in zip(self.bytes().split(_CHUNK), source.split(_CHUNK), strict=True):
            to.copy_(piece)
            self.release()

    def load(self, target: Tensor) -> None:
        for piece, to in zip(self.bytes().split(_CHUNK), target.split(_CHUNK), strict=True):
            to.copy_(piece)
            self.release()

    def prefetch(self) -> None:
        """Start reading it from the disk into the page cache."""
        self._mapping.madvise(mmap.MADV_WILLNEED, self._start, self.nbytes)

    def release(self) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED, self._start, self.nbytes)


class _Sweeper:
    """Between steps, releases the pages that the user's own code brings in by evaluating, saving or loading."""

    def __init__(self) -> None:
        self._mappings: weakref.WeakValueDictionary[int, _Mapping] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._running = False
        #: Steps in progress, which release pages on their own schedule.
        self.steps = 0

    def mappings(self) -> list[_Mapping]:
        with self._lock:
            return list(self._mappings.values())

    def watch(self, mapping: _Mapping) -> None:
        with self._lock:
            self._mappings[id(mapping)] = mapping
            if not self._running:
                self._running = True
                threading.Thread(target=self._sweep, name="nntorch-swap", daemon=True).start()

    def _sweep(self) -> None:
        import resource  # Not on Windows, where nothing else here is reached either.

        seen = 0
        while True:
            time.sleep(_SWEEP_SECONDS)
            usage = resource.getrusage(resource.RUSAGE_SELF)
            with self._lock:
                if not self._mappings:
                    self._running = False
                    return
                if not self.steps and seen != (seen := usage.ru_minflt + usage.ru_majflt):
                    self._release()

    def _release(self) -> None:
        for mapping in self._mappings.values():
            mapping.madvise(mmap.MADV_DONTNEED)

    def __enter__(self) -> None:
        with self._lock:
            self._release()
            self.steps += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self.steps -= 1


_SWEEPER = _Sweeper()


def stepping() -> _Sweeper:
    """A context in which a plan decides which pages are resident."""
    return _SWEEPER
