"""Run a kernel's tasks on torch's threads."""

import ctypes
import itertools
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from nntorch.native.compiler import Target, address_of, target
from nntorch.native.emit import ADDRESS, INDEX, LANE, Code, Pointer, Value
from nntorch.runtime.process import tidying

#: What each thread may use while it runs a task.
SCRATCH_BYTES = 640 << 10
_REALS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}
_ELEMENTS = _REALS | {torch.bool: ir.IntType(8), torch.int32: LANE, torch.int64: INDEX}
_GRAIN = 1 << 14
_TEAM = "thread_num", "num_threads"
_SERIAL = itertools.count()


def lanes(dtype: torch.dtype) -> int:
    """The numbers in a vector, or 0 if there are no kernels for this type here."""
    found = target()
    return found.vector_bytes // dtype.itemsize if found and dtype in _REALS else 0


def shares(elements: int) -> int:
    """The number of threads that a pass over so many elements is worth."""
    return max(1, min(torch.get_num_threads(), elements // _GRAIN))


def borrowing(spare: Tensor, thunks: Iterable[Callable[[], object]]) -> Iterator[Callable[[], object]]:
    """The thunks, with memory behind `spare` only while they run."""
    bound, storage = list(thunks), spare.untyped_storage()
    yield partial(storage.resize_, storage.nbytes())
    yield from bound
    storage.resize_(0)
    yield partial(storage.resize_, 0)


class _Scratch(threading.local):
    def __init__(self) -> None:
        self._block, self._threads, self._address = torch.empty(0), 0, 0

    def address(self, threads: int) -> int:
        if threads > self._threads:
            self._block = torch.empty(threads * SCRATCH_BYTES, dtype=torch.uint8, device="cpu")
            self._threads, self._address = threads, self._block.data_ptr()
        return self._address


_SCRATCH = _Scratch()


def launch(
    kernel: Callable[..., None], tasks: int, tensors: Sequence[Tensor], numbers: Sequence[int], *options: object
) -> Callable[[], None]:
    """A call that has `kernel(code, *options, task, scratch, *pointers, *numbers)` run for each task, in any order.

    The first tensor's type is that of the vectors, unless it is no float. `options` are compiled in.
    """
    entry = _compiled(kernel, options, tuple(tensor.dtype for tensor in tensors), len(numbers), target())
    packed = array("q", (tasks, *numbers))

    def run() -> None:
        # All threads or one: GNU OpenMP ends those that a team leaves out, and torch's next op starts them again.
        threads = torch.get_num_threads() if tasks > 1 else 1
        # Addresses are read anew, because `share_memory_` moves a storage's bytes and leaves its tensors as they are.
        entry(packed.buffer_info()[0], _SCRATCH.address(threads), threads, *map(Tensor.data_ptr, tensors))

    return run


@cache
def _compiled(
    kernel: Callable[..., None], options: tuple[object, ...], dtypes: tuple[torch.dtype, ...], count: int, on: Target
) -> Any:
    with tidying(everything=False):
        address = address_of(_function(kernel, options, dtypes, count, on), on)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * (3 + len(dtypes)))(address)


def _function(
    kernel: Callable[..., None], options: tuple[object, ...], dtypes: tuple[torch.dtype, ...], count: int, on: Target
) -> Any:
    module = ir.Module()
    real = dtypes[0] if dtypes[0] in _REALS else torch.float32
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [ADDRESS]), "worker")
    worker.linkage = "private"
    _work(Code(worker, _REALS[real], on.vector_bytes // real.itemsize), kernel, options, dtypes, count)
    return _start(module, worker, len(dtypes))


# A frame is shared by the threads of one call: the arguments of `start`.
_NUMBERS, _SCRATCHES, _THREADS, _TENSORS = range(4)


def _openmp(code: Code, name: str, result: Any, *arguments: Any) -> Any:
    """Through torch's library, to get the OpenMP whose threads are already awake."""
    address = ctypes.cast(ctypes.CDLL(torch._C.__file__)[name], ctypes.c_void_p).value
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return code.builder.call(code.builder.inttoptr(INDEX(address), signature.as_pointer()), arguments)


def _start(module: Any, worker: Any, tensors: int) -> Any:
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INDEX] * (3 + tensors)), f"start{next(_SERIAL)}")
    code = Code(function, INDEX, 1)
    builder, threads = code.builder, Value(code, function.args[_THREADS])
    block = builder.alloca(INDEX, _TENSORS + tensors)
    block.type = ADDRESS
    for slot, value in enumerate(function.args):
        (Pointer(code, block, INDEX) + slot).store(Value(code, value))
    with code.when(threads <= 1):
        builder.call(worker, [block])
    with code.when(threads > 1):
        _openmp(code, "GOMP_parallel", ir.VoidType(), worker, block, threads.cast("trunc", LANE).raw, LANE(0))
    builder.ret_void()
    return function


def _work(
    code: Code, kernel: Callable[..., None], options: Sequence[object], dtypes: Sequence[torch.dtype], count: int
) -> None:
    frame = Pointer(code, code.builder.function.args[0], INDEX)

    thread, team = (Value(code, _openmp(code, f"omp_get_{name}", LANE)).cast("zext", INDEX) for name in _TEAM)

    def pointer(slot: int, element: Any, offset: Value | int = 0) -> Pointer:
        return Pointer(code, ((frame + slot).item() + offset).cast("inttoptr", ADDRESS).raw, element)

    tasks, *numbers = ((pointer(_NUMBERS, INDEX) + position).item() for position in range(1 + count))
    scratch = pointer(_SCRATCHES, code.real, thread * SCRATCH_BYTES)
    pointers = [pointer(_TENSORS + position, _ELEMENTS[dtype]) for position, dtype in enumerate(dtypes)]
    # In order, as torch divides its work, so that each thread finds what it wrote last in its own cache.
    busy = team.min(tasks).max(1)
    first = tasks * thread // busy
    with code.loop((tasks * (thread + 1) // busy).min(tasks) - first) as task:
        kernel(code, *options, first + task, scratch, *pointers, *numbers)
    code.builder.ret_void()
