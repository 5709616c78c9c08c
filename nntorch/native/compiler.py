"""From LLVM's text to machine code for this processor, without keeping the compiler in memory."""

import ctypes
import mmap
import sys
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

import psutil
import torch
from llvmlite import binding, ir

#: What compiling a kernel makes resident for a moment, most of it LLVM's own code, and what stays.
COMPILING_BYTES, COMPILED_BYTES = 56 << 20, 8 << 20
_COMPILING = threading.Lock()


@dataclass(frozen=True)
class Target:
    features: str
    vector_bytes: int
    amd: bool


@cache
def target() -> Target | None:
    """None unless this is Linux on x86 with AVX2 or more, the kind on which the kernels have been tested."""
    # torch's word for it, since that follows the operating system and ATEN_CPU_CAPABILITY.
    vector_bytes = {"AVX2": 32, "AVX512": 64}.get(torch.backends.cpu.get_cpu_capability())
    if sys.platform != "linux" or vector_bytes is None or not torch.backends.openmp.is_available():
        return None
    wide = ",+avx512f,+avx512vl,+avx512bw,+avx512dq" if vector_bytes == 64 else ""
    return Target("+avx2,+fma" + wide, vector_bytes, amd=binding.get_host_cpu_features()["sse4a"])


@cache
def _tools(on: Target) -> tuple[Any, Any]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine("x86-64", on.features, jit=True)
    return machine, binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


def address_of(function: ir.Function, on: Target) -> int:
    """Compile the function's module. The name must be new, since all modules are linked together."""
    with _COMPILING:
        machine, linker = _tools(on)
        with binding.parse_assembly(str(function.module)) as parsed:
            passes = binding.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.run(parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
            linker.add_object_file(binding.ObjectFileRef.from_data(machine.emit_object(parsed)))
        linker.finalize_object()
        address: int = linker.get_function_address(function.name)
        del passes
        _evict_compiler()
    return address


@cache
def _compiler_pages() -> list[tuple[int, int]]:
    maps = psutil.Process().memory_maps(grouped=False)
    unwritten = (each for each in maps if "libllvmlite" in each.path and "w" not in each.perms and not each.anonymous)
    return [(int(start, 16), int(stop, 16)) for start, stop in (each.addr.split("-") for each in unwritten)]


def _evict_compiler() -> None:
    """Its code is as large as a small model's whole step. The pages come back from the file when they are needed."""
    for start, stop in _compiler_pages():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


if target():
    _evict_compiler()
