"""What torch's operator schemas say."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch


@cache
def _arguments(op: Any) -> tuple[tuple[str, Any], ...]:
    return tuple((argument.name, argument.default_value) for argument in op._schema.arguments)


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call by name. Those that are keyword-only appear only if they were given."""
    count = len(positional_names(op))
    named = {name: args[i] if i < len(args) else default for i, (name, default) in enumerate(_arguments(op)[:count])}
    return named | dict(kwargs)


@cache
def positional_names(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments if not argument.kwarg_only)


@cache
def written_names(op: Any) -> tuple[str, ...]:
    return tuple(a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write)


@cache
def returns_nothing(op: Any) -> bool:
    return not op._schema.returns


@cache
def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags or "generator" in dict(_arguments(op))


def _sibling(packet: Any, op: Any, extra: int) -> Any:
    """The overload in `packet` that takes the arguments of `op` and `extra` written ones."""
    wanted = [(a.name, str(a.type)) for a in op._schema.arguments]
    for overload in packet.overloads():
        other = getattr(packet, overload)
        found = [(a.name, str(a.type)) for a in other._schema.arguments]
        if found[: len(wanted)] == wanted and len(found) == len(wanted) + extra == len(wanted) + len(
            written_names(other)
        ):
            return other
    return None


@cache
def functional_form(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`, or None."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not name.endswith("_") or written_names(op) != ("self",):
        return None
    packet = getattr(torch.ops.aten, name[:-1], None)
    return packet and _sibling(packet, op, 0)


@cache
def out_form(op: Any) -> Any:
    """`gelu.out` for `gelu.default`. None if there is none, or if it would only allocate and copy."""
    out = _sibling(op.overloadpacket, op, 1)
    return None if out is None or torch.Tag.generated in out.tags else out
