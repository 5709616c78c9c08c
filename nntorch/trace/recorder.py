"""Record the ATen ops of a step, run on fake tensors.

The model keeps its real weights. Each real tensor that reaches an op is replaced there by a fake twin, so closures,
tied weights and plain tensor attributes need no special care, and nothing real is read or written.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from nntorch.guards import unwatched, user_line
from nntorch.guards.frames import blame_traceback, refusal
from nntorch.machine import machine_for
from nntorch.ops import kernel_for
from nntorch.ops.generic import flatten_results
from nntorch.ops.in_place import restated
from nntorch.ops.pointwise import copy
from nntorch.ops.table import aten
from nntorch.program import Call, Ref, Storage
from nntorch.trace import values
from nntorch.trace.autograd import current_node, without_packing
from nntorch.trace.corrections import run_corrected, without_unread
from nntorch.trace.escapes import Escapes
from nntorch.trace.messages import Messages
from nntorch.trace.readings import Reading
from nntorch.trace.schema import is_random, named_arguments, returns_nothing, written_names
from nntorch.trace.scopes import Scopes
from planner.records import Role

#: The most ops in one trace. A plan holds some KiB for each, so a longer one would save no memory.
MAX_CALLS = 250_000
_DEVICE = torch.ops.prim.device.default
_NO_DATA = ("data is not allocated yet", "Cannot access data pointer")
_NEEDS_VALUES = (
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.DataDependentOutputException,
    fake_tensor.UnsupportedOperatorException,
)
_recording_threads: set[int] = set()


def is_recording() -> bool:
    return threading.get_ident() in _recording_threads


def _identity(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        return [change(item) if isinstance(item, Tensor) else item for item in value]
    return value


class Recorder(TorchDispatchMode):
    def __init__(self, device: torch.device, has_values: bool, frugal: bool = False) -> None:
        super().__init__()
        self.device, self.has_values = device, has_values
        #: Whether there is a budget, which computing a value during the trace has to respect.
        self.frugal = frugal
        self.calls: list[Call] = []
        #: The autograd node of each call in a segment after the first.
        self.nodes: dict[Call, Any] = {}
        self.scopes = Scopes(self.ref)
        self.proxy = weakref.proxy(self)
        self.messages = Messages(self)
        self.has_readings = False
        #: The user's tensors that the step touches, by id, each with its twin.
        self.twins: dict[int, tuple[Tensor, Tensor]] = {}
        #: The real batch, for evaluating a value that the forward branches on.
        self.batch: dict[Storage, Tensor] = {}
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        #: By the identity of a fake storage, which is held so that the identity stays its own.
        self._storages: dict[int, tuple[Storage, Tensor]] = {}
        self._twin_bases: dict[int, Tensor] = {}
        self._refused: Exception | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        # Autocast caches the casts of weights, and neither real nor fake ones may cross this boundary.
        torch.clear_autocast_cache()
        _recording_threads.add(threading.get_ident())
        try:
            with (
                self._fake_mode,
                self,
                Escapes(self),
                torch.autograd.set_multithreading_enabled(False),
                without_packing(),
            ):
                yield
        except BaseException as error:
            self.messages.stop(error)
            self._explain(error)
            raise
        else:
            self.messages.stop(None)
        finally:
            _recording_threads.discard(threading.get_ident())
            torch.clear_autocast_cache()
        if self._refused is not None:  # The model caught it, and took a path that plain PyTorch would not.
            raise self._refused

    def refuse(self, what: str, remedy: str) -> NoReturn:
        self._refused = refusal(user_line(), f"the step {what}.", remedy)
        raise self._refused

    def _explain(self, error: BaseException) -> None:
        """Some errors come from tracing and not from the model, in words that would mean nothing to the user."""
        text, where = str(error) if isinstance(error, RuntimeError) else "", blame_traceback(error.__traceback__)
        if any(words in text for words in _NO_DATA):
            cause = "the step calls a function that reads a tensor's memory directly, as packed sequences do."
            raise refusal(where, cause, "Use padded tensors with a mask, or do that part outside the model.") from error
        if "leaf Variable that requires grad" in text and any(t.grad_fn is not None for t in self.batch.values()):
            cause = "the step writes in place to an input that requires a gradient."
            raise refusal(where, cause, "Use the op without the `_`, or `inplace=False`, on that input.") from error

    def reading(self, tensor: Tensor, convert: Callable[[Tensor], Any], kind: type = Tensor) -> Reading:
        self.has_readings = True
        self.messages.listen()
        return Reading.of(self, tensor, convert, kind)

    def fake(self, ref: Ref) -> Tensor:
        """A fake tensor for the whole of a new storage."""
        return self._window(self._base(ref.storage), ref)

    def emit(self, call: Call) -> None:
        self._check_length(len(self.calls))
        self.calls.append(call)
        if call.origin.segment:
            self.nodes[call] = current_node()

    def rewind(self, count: int) -> None:
        """Forget all but the first calls, and the names of what the others made."""
        forgotten = {ref.storage for call in self.calls[count:] for ref in call.results}
        del self.calls[count:]
        self.scopes.names = {name: ref for name, ref in self.scopes.names.items() if ref.storage not in forgotten}

    @unwatched
    def seed(self, output: Tensor) -> Tensor:
        """A fake tensor that stands for the gradient of an output."""
        ref = self.ref(output).like()
        small = ref.nbytes <= machine_for(ref.device).staged_bytes
        ref.storage.role, ref.storage.late = "input" if small else "gradient", True
        return self.fake(ref)

    def placeholder(self, like: Tensor, role: Role) -> Tensor:
        """A fake tensor that stands for one which the caller supplies at every step."""
        self._check_plain(like)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
        device = self.device if like.is_meta else like.device
        storage = Storage(extent * like.element_size() if like.numel() else 0, device, role, late=True)
        self.batch[storage] = like
        return self.fake(Ref.of(like, storage)._replace(offset=0))

    def twin(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor) and tensor.fake_mode is self._fake_mode:
            return tensor
        if id(tensor) not in self.twins:
            self._check_plain(tensor)
            if _identity(tensor) not in self._twin_bases:
                role: Role = "weight" if isinstance(tensor, torch.nn.Parameter) else "buffer"
                device = self.device if tensor.is_meta else tensor.device
                storage = Storage(tensor.untyped_storage().nbytes(), device, role, tensor)
                self._twin_bases[_identity(tensor)] = self._base(storage)
            base = self._twin_bases[_identity(tensor)]
            twin = self._window(base, Ref.of(tensor, self._storages[_identity(base)][0]))
            self.twins[id(tensor)] = tensor, twin
        return self.twins[id(tensor)][1]

    def ref(self, tensor: Tensor) -> Ref:
        tensor = self.twin(tensor)
        self._check_plain(tensor)
        return Ref.of(tensor, self._storages[_identity(tensor)][0])

    def _check_plain(self, tensor: Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            self.refuse(
                "uses a sparse, nested or quantized tensor", "Use dense tensors, and `sparse=False` embeddings."
            )
        if torch.nn.parameter.is_lazy(tensor):
            self.refuse("uses a lazy module that has no weights yet", "Call the model once before planning it.")
        if not isinstance(tensor, FakeTensor) and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            self.refuse(f"uses a {type(tensor).__name__}, which has kernels of its own", "Use plain tensors.")

    def _check_length(self, count: int) -> None:
        if count >= MAX_CALLS:
            remedy = "Shorten the loop, as by training on pieces of a sequence, or use one op for it, such as nn.LSTM."
            self.refuse(f"has more than {MAX_CALLS:,} ops, which is the limit", remedy)

    def _base(self, storage: Storage) -> Tensor:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            base = torch.empty(storage.nbytes, dtype=torch.uint8, device="meta")
        self._storages[_identity(base)] = storage, base
        return base

    def _window(self, base: Tensor, ref: Ref) -> Tensor:
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
            meta = torch.empty(0, dtype=ref.dtype, device="meta")
            meta.set_(base.untyped_storage(), ref.offset, ref.shape, ref.strides)
            torch._C._set_conj(meta, ref.conj)
            torch._C._set_neg(meta, ref.neg)
            return FakeTensor(self._fake_mode, meta, ref.device)

    @unwatched
    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op is _DEVICE:
            return args[0].fake_device
        if op.namespace == "profiler":
            return op(*args, **kwargs or {})
        if op is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            return self._literal(args[0])
        if torch.Tag.inplace_view in op.tags and self.ref(args[0]).storage.external and op is not aten.detach_.default:
            self.refuse(f"reshapes an input, a weight or a buffer in place ({op})", "Use the op without the `_`.")
        if op.namespace == "c10d":
            self.refuse(f"communicates with other processes ({op})", "Communicate outside the model.")
        if op is aten.unbind.int:  # It begins a loop over the slices, and making them would already take minutes.
            self._check_length(args[0].shape[named_arguments(op, args, kwargs or {})["dim"]])
        fakes = [_map_tensors(arg, self.twin) for arg in args]
        keywords = {name: _map_tensors(arg, self.twin) for name, arg in (kwargs or {}).items()}
        if op is aten._local_scalar_dense.default:
            return values.read(self, self.ref(fakes[0]))
        if op is aten.equal.default:
            with self:
                return fakes[0].shape == fakes[1].shape and bool((fakes[0] == fakes[1]).all())
        named = named_arguments(op, fakes, keywords)
        try:
            result = run_corrected(op, named, fakes, keywords)
        except _NEEDS_VALUES:
            return self._run_for_shapes(op, named)
        self._record(op, without_unread(op, named), result)
        # An in-place op returns its argument, which for a weight or a buffer is the real tensor.
        return args[0] if fakes and result is fakes[0] and written_names(op) else result

    def _run_for_shapes(self, op: Any, args: dict[str, Any]) -> Any:
        # Nothing is known about other libraries' ops, so they are not run just to see what they give.
        if op.namespace != "aten" or written_names(op) or is_random(op):
            remedy = "Give it one with torch.library.register_fake, or use another op."
            self.refuse(f"calls {op}, which has no rule for the shapes of its results", remedy)
        return values.run_for_shapes(self, op, {name: _map_tensors(value, self.ref) for name, value in args.items()})

    def _literal(self, tensor: Tensor) -> Tensor:
        """`torch.tensor(...)` makes a new tensor at every call, which the forward is free to change."""
        storage = Storage(tensor.untyped_storage().nbytes(), tensor.device)
        fake = self.fake(Ref.of(tensor, storage))
        self.emit(Call(copy, {"source": Ref.constant(tensor)}, (self.ref(fake),), self.scopes.origin()))
        return fake

    def _record(self, op: Any, fakes: dict[str, Any], result: Any) -> None:
        results = [item if isinstance(item, Tensor) else None for item in flatten_results(result)]
        fresh = [t is not None and self._is_new(t) for t in results]
        self._follow_resize(results)
        if torch.Tag.inplace_view in op.tags or not (any(fresh) or written_names(op) or returns_nothing(op)):
            return
        args = {name: _map_tensors(value, self.ref) for name, value in fakes.items()}
        target = args["self"] if written_names(op) == ("self",) else None
        if isinstance(target, Ref) and target.whole and not target.storage.external and (call := restated(op, args)):
            self._storages[_identity(fakes["self"])] = Storage(target.storage.nbytes, target.device), fakes["self"]
            self.emit(Call(*call, (self.ref(fakes["self"]),), self.scopes.origin()))
            return
        kernel, outs = kernel_for(op), []
        for position, (tensor, new) in enumerate(zip(results, fresh, strict=True)):
            if tensor is not None and new and _identity(tensor) not in self._storages:
                storage = Storage(tensor.untyped_storage().nbytes(), tensor.device, opaque=position in kernel.opaque)
                self._storages[_identity(tensor)] = storage, tensor
            ref = self.ref(tensor) if tensor is not None and new else None
            outs.append(None if ref in outs else ref)
        self.emit(Call(kernel, args, tuple(outs), self.scopes.origin()))

    def _is_new(self, tensor: Tensor) -> bool:
        self._check_plain(tensor)
        return _identity(tensor) not in self._storages

    def _follow_resize(self, results: list[Tensor | None]) -> None:
        """`resize_` and `out=` may grow a storage."""
        for tensor in results:
            if tensor is not None and _identity(tensor) in self._storages:
                storage = self._storages[_identity(tensor)][0]
                storage.nbytes = max(storage.nbytes, tensor.untyped_storage().nbytes())
