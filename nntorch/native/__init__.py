"""CPU kernels that are written in Python and compiled by LLVM for the processor at hand.

They take any strides, write into the arena, and run on torch's own threads. Where `target()` is None, or a kernel does
not apply, ops use torch's kernels.
"""
