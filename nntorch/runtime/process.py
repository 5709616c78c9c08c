"""The memory of this process, and its signals."""

import _signal  # `signal` wraps these calls in enum lookups, which cost a tiny model a twentieth of its step.
import ctypes
import gc
import mmap
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType, TracebackType
from typing import Any

import psutil


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def anonymous_bytes() -> int:
    """The resident bytes that no file backs, where the system tells. psutil takes several times as long to."""
    if not psutil.LINUX:
        return resident_bytes()
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, on_file, *_ = file.read(128).split()
    return (int(resident) - int(on_file)) * mmap.PAGESIZE


@cache
def libc() -> Any:
    return ctypes.CDLL(None) if psutil.POSIX else None


def return_free_memory() -> None:
    """Tracing and planning leave garbage that glibc would otherwise keep for the rest of the run."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    if hasattr(libc(), "malloc_trim"):
        libc().malloc_trim(0)


@contextmanager
def tidying(everything: bool) -> Iterator[None]:
    """Return free memory after the block. Unless `everything`, garbage from before the block is left for later."""
    hiding = not everything and not gc.get_freeze_count()
    if hiding:
        gc.freeze()
    try:
        yield
        return_free_memory()
    finally:
        if hiding:
            gc.unfreeze()


class DeferredInterrupt:
    """Holds back a first Ctrl-C until the block ends, so that it cannot leave half of the weights updated."""

    def __enter__(self) -> None:
        self._pending = False
        self._previous = None
        if threading.current_thread() is threading.main_thread() and callable(_signal.getsignal(signal.SIGINT)):
            self._previous = _signal.signal(signal.SIGINT, self._defer)

    def _defer(self, number: int, frame: FrameType | None) -> None:
        if self._pending:
            raise KeyboardInterrupt
        self._pending = True

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._previous is not None:
            _signal.signal(signal.SIGINT, self._previous)
            if self._pending and not isinstance(error, KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
