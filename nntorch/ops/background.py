"""Kernels that return before their work is done."""

from nntorch.ops.table import Kernel


class Background(Kernel):
    """It starts work on the tensors that it mutates. Each stays in its place until the next call that mutates it."""
