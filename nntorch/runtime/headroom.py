"""What a device has left, and what its allocator holds on to."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil
import torch

from nntorch.runtime.process import anonymous_bytes, trim_heap

#: For versions 2 and 1 of control groups: the folder, the limit, the usage, and the part of it that can be dropped.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def free_bytes(device: torch.device) -> int:
    """What new tensors can take. 0 where there is no telling."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([psutil.virtual_memory().available, *_left_in_containers()]) if device.type == "cpu" else 0


class Growth:
    """How much more the process holds than when its allocator last gave back the blocks that it kept for later."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._floor = device, 0
        self.trim()

    def nbytes(self) -> int:
        held = self._held()
        self._floor = min(self._floor, held)
        return held - self._floor

    def trim(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        else:
            trim_heap()
        self._floor = self._held()

    def limit(self, nbytes: int) -> None:
        if self.nbytes() > nbytes:
            self.trim()

    def _held(self) -> int:
        return torch.cuda.memory_reserved(self._device) if self._device.type == "cuda" else anonymous_bytes()


@cache
def _limits() -> list[tuple[int, Path, str]]:
    """psutil reports the whole machine, of which a container or a batch job may have a small part."""
    found = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _CGROUPS:
            mount, limit, usage, droppable = _CGROUPS[controller]
            own = Path(path.lstrip("/"))
            for folder in (_ROOT / mount / each for each in (own, *own.parents)):
                text = _read(folder / limit).strip()
                if text.isdigit() and int(text) < psutil.virtual_memory().total:
                    found.append((int(text), folder / usage, droppable))
    return found


def _left_in_containers() -> Iterator[int]:
    for limit, usage, droppable in _limits():
        statistics = dict(map(str.split, _read(usage.with_name("memory.stat")).splitlines()))
        yield limit - int(_read(usage) or limit) + int(statistics.get(droppable, 0))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
