"""Resolve every view and kernel of a plan once, so that a step is a flat run of calls."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nntorch.budget import Planned
from nntorch.machine import machine_for
from nntorch.ops.generic import Box
from nntorch.ops.table import Thunk
from nntorch.program import Call, Ref, Storage
from nntorch.runtime import pinned
from nntorch.runtime.allowance import heap_slack
from nntorch.runtime.describe import WORKSPACE
from nntorch.runtime.headroom import Growth
from nntorch.runtime.swap import Region, SwapFolder, stepping
from nntorch.runtime.views import bind, flagged, late_thunk, own_start, window
from nntorch.tiling.loop import Unit
from planner import Op
from planner.pool import Pool

#: How many steps ahead of their use swapped bytes are asked for.
_LOOKAHEAD = 8
#: Kernels that allocate less than this leave little behind in the heap.
_WATCH_FROM = 1 << 20
#: All bits set is NaN in every float type, and -1 in every signed one.
_POISON = 0xFF


class Binder:
    """`calls[i]` is the work of `plan.steps[i]`."""

    def __init__(self, planned: Planned, pool: Pool, *, swap: SwapFolder | None = None, poison: bool = False) -> None:
        self._planned, self._plan, self._pool, self._poison = planned, planned.plan, pool, poison
        #: The tensor behind each late storage, while a step runs.
        self.late: dict[Storage, Tensor] = {}
        #: Small inputs are copied to these before a step.
        self.staged: dict[Storage, Tensor] = {}
        self._private: dict[Storage, Any] = {}
        self._views: dict[object, Tensor] = {}
        self._starts = {name: [p.start for p in t.placements] for name, t in self._plan.tensors.items() if t.placements}
        on_file = swap is not None and not pinned.swaps_to_host(pool.device)
        self._regions = self._swap_regions(swap) if swap and on_file else {}
        #: The context for a run of the calls.
        self.swapping: AbstractContextManager[None] = stepping() if on_file else nullcontext()
        # Small blocks split the large ones that kernels have freed, so glibc would take new pages step after step.
        scratch = self._plan.parts["kernel_scratch"]
        watched = pool.device.type == "cpu" and scratch >= _WATCH_FROM
        self._limit_heap = partial(Growth(pool.device).limit, heap_slack(scratch)) if watched else None
        self.calls = [list(self._bind_step(index, step)) for index, step in enumerate(self._plan.steps)]
        for ref in planned.program.outputs:  # An input that is only handed back needs its staging place too.
            self._is_late(ref.storage)
        self._add_prefetches()
        if swap and not on_file:
            self.swapping = side = pinned.SideStream(pool.device)
            side.bind(self._plan, self.calls, self._bytes_of)
        self._reserve_scratch()
        if poison and self.calls:
            self._add_poison()
        self._views, self._starts = (
            {},
            {name: self._starts[name] for name in self._output_names() & self._starts.keys()},
        )

    def tensor(self, ref: Ref) -> Tensor:
        """An output of the program, or an input, where it is after the last step."""
        return self._resolve(ref, self._offsets([ref.storage], len(self.calls)), cached=False)

    def _output_names(self) -> set[str]:
        return {self._planned.names[ref.storage] for ref in self._planned.program.outputs}

    def _offset(self, name: str, step: int) -> int:
        return self._plan.tensors[name].placements[bisect_right(self._starts[name], step) - 1].offset

    def _offsets(self, storages: list[Storage], step: int) -> dict[Storage, int]:
        names = self._planned.names
        return {storage: self._offset(names[storage], step) for storage in storages if names[storage] in self._starts}

    def _bytes(self, offset: int, nbytes: int) -> Tensor:
        return self._pool.buffer[offset : offset + nbytes]

    def _bytes_of(self, name: str, step: int) -> Tensor:
        return self._bytes(self._offset(name, step), self._plan.tensors[name].nbytes)

    def _bind_step(self, index: int, step: Op) -> Iterator[Thunk]:
        if step.added in pinned.SWAPS:
            (name,) = step.reads + step.writes
            if region := self._regions.get(name):
                yield partial(region.store if step.added == "swap_out" else region.load, self._bytes_of(name, index))
            return
        unit = self._planned.units[step.name]
        offsets = self._offsets([*unit.reads, *unit.writes], index)
        regions = {s: self._regions[self._planned.names[s]] for s in unit.reads if s in self._planned.swapped}
        if unit.is_loop:
            yield from self._bind_loop(unit, offsets, self._offset(step.name + WORKSPACE, index), regions)
        else:
            yield from self._bind_call(unit.calls[0], offsets)
        yield from (region.release for region in regions.values())

    def _bind_loop(
        self, unit: Unit, offsets: dict[Storage, int], workspace: int, regions: Mapping[Storage, Region]
    ) -> Iterator[Thunk]:
        offsets |= {storage: workspace + offset for storage, offset in unit.body.offsets.items()}
        for tile in range(unit.price.tiles):
            if self._poison:
                yield partial(self._bytes(workspace, unit.body.nbytes).fill_, _POISON)
            for call in unit.tile(tile):
                yield from self._bind_call(call, offsets)
            yield from (region.release for s, region in regions.items() if unit.resident(s) < s.nbytes)

    def _bind_call(self, call: Call, offsets: Mapping[Storage, int]) -> Iterator[Thunk]:
        yield from self._bind_kernel(call, offsets)
        if self._limit_heap and call.kernel.scratch(call) >= _WATCH_FROM:
            yield self._limit_heap

    def _bind_kernel(self, call: Call, offsets: Mapping[Storage, int]) -> Iterator[Thunk]:
        if call.results and 1 in call.out.shape:
            # torch lets a result overwrite an argument only if their strides agree, even where a size is 1.
            out = call.out
            call = call.with_refs(lambda ref: ref._replace(strides=out.strides) if ref.layout == out.layout else ref)
        if not any(self._is_late(ref.storage) for ref in call.inputs + call.results):
            yield from bind(call, partial(self._resolve, offsets=offsets))
            return
        fixed = {
            ref: self._resolve(ref, offsets) for ref in call.inputs + call.results if not self._is_late(ref.storage)
        }
        if call.kernel.compiles and call.out.device.type == "cpu":
            [*bind(call, lambda ref: fixed[ref] if ref in fixed else _untouched(ref))]
        yield late_thunk(call, fixed, self.late)

    def _is_late(self, storage: Storage) -> bool:
        if storage.role == "input" and storage not in self._private:
            small = storage.nbytes <= machine_for(storage.device).staged_bytes
            if small and not any(storage in unit.mutates for unit in self._planned.units.values()):
                with torch.inference_mode(False):  # It is written to from outside.
                    self.staged[storage] = torch.empty(storage.nbytes, dtype=torch.uint8, device=storage.device)
            self._private[storage] = self.staged.get(storage)
        return storage.late and storage not in self.staged

    def _resolve(self, ref: Ref, offsets: Mapping[Storage, int], cached: bool = True) -> Any:
        storage = ref.storage
        if storage.opaque:
            return self._private.setdefault(storage, Box())
        if self._is_late(storage):
            return window(self.late[storage], ref, own_start(self.late[storage]))
        key = (offsets.get(storage, storage), *ref[1:])
        if key in self._views:
            return self._views[key]
        if storage in offsets:
            start = offsets[storage] + ref.offset * ref.dtype.itemsize
            view = flagged(self._pool.at(start, ref.shape, ref.strides, ref.dtype), ref)
        elif storage.tensor is not None:
            view = window(storage.tensor.detach(), ref)
        else:
            if storage not in self._private:
                self._private[storage] = torch.empty(storage.nbytes, dtype=torch.uint8, device=storage.device)
            view = window(self._private[storage], ref)
        # Distinct empty tensors may have one offset, and torch refuses to write an object that it is also reading.
        return self._views.setdefault(key, view) if cached and ref.numel else view

    def _swap_regions(self, swap: SwapFolder) -> dict[str, Region]:
        stored = list(dict.fromkeys(step.reads[0] for step in self._plan.steps if step.added == "swap_out"))
        sizes = [self._plan.tensors[name].nbytes for name in stored]
        regions = dict(zip(stored, swap.reserve(sizes), strict=True))
        for storage in self._planned.swapped:
            region = Region.holding(storage.tensor) if storage.tensor is not None else None
            assert region is not None
            regions[self._planned.names[storage]] = region
        return regions

    def _reserve_scratch(self) -> None:
        """CUDA's allocator keeps every block. Given one large enough first, it cuts all kernel scratch from that."""
        if self._pool.device.type == "cuda":
            torch.empty(2 * self._plan.parts["kernel_scratch"], dtype=torch.uint8, device=self._pool.device)

    def _add_prefetches(self) -> None:
        asked: dict[str, int] = {}
        for index, step in enumerate(self._plan.steps if self._regions else ()):
            for name in step.writes if step.added == "swap_in" else () if step.added == "swap_out" else step.reads:
                on_file = step.added == "swap_in" or self._plan.tensors[name].swapped
                if on_file and index - asked.get(name, -len(self.calls)) > 4 * _LOOKAHEAD:
                    self.calls[max(index - _LOOKAHEAD, 0)].insert(0, self._regions[name].prefetch)
                    asked[name] = index

    def _add_poison(self) -> None:
        inherited = {(step + 1, old) for step, _, old in self._plan.in_place}
        dying = defaultdict(list)
        for name, tensor in self._plan.tensors.items():
            for placement in tensor.placements if tensor.base is None else ():
                if placement.stop < len(self.calls) and (placement.stop, name) not in inherited:
                    dying[placement.stop].append(self._bytes(placement.offset, tensor.nbytes))
        dying[0].append(self._pool.buffer)
        for step, blocks in dying.items():
            self.calls[step][:0] = [partial(block.fill_, _POISON) for block in blocks]


def _untouched(ref: Ref) -> Tensor:
    """A stand-in to bind a kernel to. It takes no memory, since nothing reads or writes it."""
    return torch.empty_strided(ref.shape, ref.strides, dtype=ref.dtype, device=ref.device)
