"""Run part of a trace on real data, and leave no mark on the user's tensors or generators."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nntorch.budget import plan_program
from nntorch.machine import machine_for
from nntorch.ops.generic import Box
from nntorch.program import Call, Program, Ref, Storage
from nntorch.rewrites import rewrite
from nntorch.rewrites.lower import lower_calls
from nntorch.runtime.runner import Runner
from nntorch.runtime.views import bind, own_start, window
from planner.pool import Pool

#: Under a budget, calls that make a tensor of more than this many tiles are planned, as the step itself will be.
_LARGE = 2


def evaluate(
    calls: Sequence[Call], results: Sequence[Ref], batch: Mapping[Storage, Tensor], frugal: bool
) -> list[Tensor]:
    device = results[0].device
    program, supplied = _private(Program(calls, tuple(results), {}, device), batch)
    large = any(ref.nbytes > _LARGE * machine_for(device).tile_bytes for call in calls for ref in call.results)
    devices = {ref.device for call in calls for ref in call.results if ref.device.type == "cuda"}
    generators = {
        value: value.get_state() for c in calls for value in c.args.values() if isinstance(value, torch.Generator)
    }
    try:
        with torch.random.fork_rng(devices), torch.no_grad(), torch.autocast(device.type, enabled=False):
            return _planned(program, supplied) if frugal and large else _one_by_one(program, supplied)
    finally:
        for generator, state in generators.items():
            generator.set_state(state)


def _private(program: Program, batch: Mapping[Storage, Tensor]) -> tuple[Program, dict[Storage, Tensor]]:
    """The program on copies of whatever it changes, and the tensor for each of its late storages."""
    refs = (*program.outputs, *(ref for call in program.calls for ref in call.inputs))
    supplied = {
        # A gradient has no value yet, and only shapes can be wanted of what is made from it.
        storage: batch[storage] if storage in batch else _zeros(storage)
        for storage in {ref.storage for ref in refs if ref.storage.late}
    }
    copies = {}
    for storage in {ref.storage for call in program.calls for ref in call.mutated if ref.storage.external}:
        if storage.late:
            source = supplied[storage]
            supplied[storage] = torch.empty_strided(source.shape, source.stride(), **_kind(source)).copy_(
                source.detach()
            )
        elif storage.tensor is not None:
            copy = torch.empty(0, **_kind(storage.tensor)).set_(storage.tensor.untyped_storage().clone())
            copies[storage] = replace(storage, tensor=copy)
    return program.with_refs(lambda ref: ref._replace(storage=copies[ref.storage]), copies), supplied


def _zeros(storage: Storage) -> Tensor:
    return torch.zeros(storage.nbytes, dtype=torch.uint8, device=storage.device)


def _kind(tensor: Tensor) -> dict[str, Any]:
    return {"dtype": tensor.dtype, "device": tensor.device}


def _planned(program: Program, supplied: Mapping[Storage, Tensor]) -> list[Tensor]:
    # With their shapes and strides, since a small input is copied to a place of its own.
    inputs = {Ref.of(tensor, storage)._replace(offset=0): tensor for storage, tensor in supplied.items()}
    flat = program.with_calls([replace(call, origin=call.origin._replace(segment=0)) for call in program.calls])
    planned = plan_program(rewrite(flat), "min", eager=flat, held={})
    runner = Runner(planned, Pool(planned.plan.arena_bytes, program.device), swap=None, poison=False)
    runner.supply(inputs, inputs.values())
    runner.run()
    return runner.read(planned.program.outputs)


def _one_by_one(program: Program, supplied: Mapping[Storage, Tensor]) -> list[Tensor]:
    calls, wanted = lower_calls(program.calls), {ref.storage for ref in program.outputs}
    last_use = {ref.storage: call for call in calls for ref in call.inputs + call.results}
    held: dict[Storage, Any] = {}

    def resolve(ref: Ref) -> Any:
        storage = ref.storage
        if storage.late:
            return window(supplied[storage], ref, own_start(supplied[storage]))
        if storage.tensor is not None:
            return window(storage.tensor, ref)
        if storage not in held:
            nbytes = storage.nbytes
            held[storage] = Box() if storage.opaque else torch.empty(nbytes, dtype=torch.uint8, device=storage.device)
        return held[storage] if storage.opaque else window(held[storage], ref)

    for call in calls:
        for thunk in bind(call, resolve):
            thunk()
        for ref in call.inputs + call.results:
            if last_use[ref.storage] is call and ref.storage not in wanted:
                held.pop(ref.storage, None)
    return list(map(resolve, program.outputs))
