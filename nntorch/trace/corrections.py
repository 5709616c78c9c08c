"""Where an op on fake tensors, or its schema, says something else than its kernel does."""

from typing import Any

import torch

aten = torch.ops.aten

_BATCH_NORM_BACKWARDS = (aten.native_batch_norm_backward.default, aten.cudnn_batch_norm_backward.default)


def corrected(op: Any, args: dict[str, Any], result: Any) -> Any:
    """The results as the real kernel makes them."""
    if op is aten.native_batch_norm.default and args["input"].device.type == "cpu":
        # With a 16-bit input, the statistics have the type of the weights or of the running statistics.
        vectors = (args[name] for name in ("weight", "bias", "running_mean") if args[name] is not None)
        dtype = next(vectors, args["input"]).dtype
        return result[0], *(statistic.to(dtype) for statistic in result[1:])
    return result


def without_unread(op: Any, args: dict[str, Any]) -> dict[str, Any]:
    """A later forward may update the running statistics, which a backward in train mode is given but never reads."""
    if op in _BATCH_NORM_BACKWARDS and args.get("train", True):
        return args | {"running_mean": None, "running_var": None}
    return args
