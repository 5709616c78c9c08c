"""Tell whether two traces are the same program, without keeping either."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nntorch.program import Program, Ref, Storage, map_refs


def fingerprint(
    program: Program, supplied: Sequence[Ref], touched: Sequence[tuple[Tensor, Ref]], owners: Sequence[Tensor | int]
) -> bytes:
    """The user's tensors count by identity, so compare only with a trace that still holds its own."""
    digest = hashlib.blake2b()
    numbers: dict[Storage, int] = {}

    def plain(ref: Ref) -> tuple[Any, ...]:
        storage = ref.storage
        if storage not in numbers:
            numbers[storage] = len(numbers)
            add(storage.nbytes, storage.device, storage.role)
            if storage.role == "constant" and storage.tensor is not None and not storage.tensor.is_meta:
                content = torch.empty(0, dtype=torch.uint8, device=storage.device)
                digest.update(content.set_(storage.tensor.untyped_storage()).cpu().numpy().tobytes())
        return numbers[storage], *ref[1:]

    def add(*values: object) -> None:
        digest.update(repr(values).encode())

    add([(id(tensor), tensor.requires_grad, plain(ref)) for tensor, ref in touched], list(map(plain, supplied)))
    for call in program.calls:
        args = [(name, map_refs(value, plain)) for name, value in call.args.items()]
        add(id(call.kernel), args, [ref and plain(ref) for ref in call.outs], call.origin.segment)
    add(list(map(plain, program.outputs)), [owner if isinstance(owner, int) else id(owner) for owner in owners])
    return digest.digest()
