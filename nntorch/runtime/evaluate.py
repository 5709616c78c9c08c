"""Run a few calls on real data without a plan, and without a trace on the user's tensors or generators."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nntorch.ops.generic import Box
from nntorch.program import Call, Ref, Storage
from nntorch.rewrites.lower import lower_calls
from nntorch.runtime.views import bind, own_start, window


def evaluate(calls: Sequence[Call], results: Sequence[Ref], batch: Mapping[Storage, Tensor]) -> list[Tensor]:
    calls = lower_calls(calls)
    mutated = {ref.storage for call in calls for ref in call.mutated}
    last_use = {ref.storage: call for call in calls for ref in call.inputs + call.results}
    wanted = {ref.storage for ref in results}
    held: dict[Storage, tuple[Any, int]] = {}

    def resolve(ref: Ref) -> Any:
        storage = ref.storage
        if storage not in held:
            source = batch.get(storage, storage.tensor)
            if storage.opaque:
                held[storage] = Box(), 0
            elif source is None:
                held[storage] = torch.zeros(storage.nbytes, dtype=torch.uint8, device=storage.device), 0
            else:
                start = own_start(source) if storage.late else 0
                if storage in mutated:
                    source = source.new_empty(0).set_(source.untyped_storage().clone())
                held[storage] = source, start
        base, start = held[storage]
        return base if storage.opaque else window(base, ref, start)

    devices = {ref.device for call in calls for ref in call.results if ref.device.type == "cuda"}
    generators = {
        value: value.get_state() for c in calls for value in c.args.values() if isinstance(value, torch.Generator)
    }
    with torch.random.fork_rng(devices), torch.no_grad(), torch.autocast(results[0].device.type, enabled=False):
        for call in calls:
            for thunk in bind(call, resolve):
                thunk()
            for ref in call.inputs + call.results:
                if last_use[ref.storage] is call and ref.storage not in wanted:
                    held.pop(ref.storage, None)
    for generator, state in generators.items():
        generator.set_state(state)
    return list(map(resolve, results))
