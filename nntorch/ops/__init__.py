"""What each op is and how it runs. Importing a module here enters its ops in the table."""

from functools import cache
from typing import Any

from nntorch.ops import (
    assembly,
    attention,
    convolution,
    cross_entropy,
    draws,
    embedding,
    matmul,
    normalization,
    pooling,
    recurrent,
)
from nntorch.ops.generic import generic
from nntorch.ops.pointwise import is_pointwise, pointwise
from nntorch.ops.table import KERNELS, Kernel

__all__ = [
    "assembly",
    "attention",
    "convolution",
    "cross_entropy",
    "draws",
    "embedding",
    "kernel_for",
    "matmul",
    "normalization",
    "pooling",
    "recurrent",
]


@cache
def kernel_for(op: Any) -> Kernel:
    return KERNELS.get(op) or (pointwise(op) if is_pointwise(op) else generic(op))
