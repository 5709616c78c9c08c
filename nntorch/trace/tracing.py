"""What every trace does: stand in for the batch, record under a guard, and name what was touched."""

import mmap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.stateless import _reparametrize_module

from nntorch.errors import TraceError
from nntorch.guards import Guard, watch
from nntorch.guards.values import traced_in
from nntorch.program import Program, Ref, Storage
from nntorch.trace.autograd import shadow, without_hooks
from nntorch.trace.batch import Batch, Shape
from nntorch.trace.fingerprint import fingerprint
from nntorch.trace.recorder import Recorder
from nntorch.trace.scopes import OUTSIDE, module_paths, tensor_names
from nntorch.trace.values import CHECKS
from planner.records import GRAD, Role

#: Whose gradient it is: a weight's, or that of the input at this position.
Owner = Tensor | int
_Parts = tuple[Program, Shape, list[Ref], list[Owner], list[tuple[Tensor, Ref]]]

_requires_grad = attrgetter("requires_grad")


@dataclass
class Trace:
    """The program's outputs are the tensors of `results`, followed by the gradients."""

    program: Program
    results: Shape
    inputs: list[Ref]
    owners: list[Owner]
    #: The user's tensors that the step touches, as they were when it was traced.
    touched: list[tuple[Tensor, Ref]]
    #: Tensors other than the batch that the caller supplies: the gradients from which the backward starts.
    seeds: list[Ref] = field(default_factory=list)
    guard: Guard = field(init=False)

    def __post_init__(self) -> None:
        calls = self.program.calls
        self.tensors = [tensor for tensor, _ in self.touched]
        fixed = [(ref.storage.tensor, ref) for tensor, ref in self.touched if not isinstance(tensor, nn.Parameter)]
        counted = [*self.touched, *((shadow(tensor), ref) for tensor, ref in fixed if tensor is not None)]
        #: Tensors whose versions go up when these refs are written to.
        self.counters, self.counted = [tensor for tensor, _ in counted], [ref for _, ref in counted]
        self._trainable = list(map(_requires_grad, self.tensors))
        #: Equal for traces of one batch that can share a plan.
        self.fingerprint = fingerprint(self.program, [*self.inputs, *self.seeds], self.touched, self.owners)
        #: Whether it holds only while some tensor's value stays as it was.
        self.branches = any(call.kernel in CHECKS for call in calls)
        #: The user's memory that a run changes, and the generators that it draws from.
        self.mutated = {ref.storage for call in calls for ref in call.mutated if ref.storage.external}
        draws = (call for call in calls if call.kernel.random(call))
        self.generators = {call.args.get("generator") or _device_of(call.results + call.inputs) for call in draws}

    def count_batches(self, model: nn.Module) -> None:
        """Outside a plan, a batch norm changes its statistics with no new version. Only its batch count gets one."""
        refs = {id(tensor): ref for tensor, ref in self.touched}
        for module in model.modules():
            if isinstance(module, _BatchNorm) and module.num_batches_tracked is not None:
                read = [refs[id(each)] for each in (module.running_mean, module.running_var) if id(each) in refs]
                self.counters += [module.num_batches_tracked] * len(read)
                self.counted += read

    @property
    def lacks_data(self) -> bool:
        """Whether a tensor is on the meta device, or is a fake one, whose storage is."""
        return any(tensor.untyped_storage().device.type == "meta" for tensor in self.tensors)

    def owner_refs(self) -> list[Ref]:
        refs = {id(tensor): ref for tensor, ref in self.touched}
        return [self.inputs[owner] if isinstance(owner, int) else refs[id(owner)] for owner in self.owners]

    def held(self, model: nn.Module) -> dict[str, tuple[Role, int]]:
        """Weights and buffers that the step never reads still take memory, and so do copies for running it again."""
        touched = set(map(id, self.tensors))
        idle = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()) if id(tensor) not in touched)
        copies = 2 * sum(storage.nbytes for storage in self.mutated) if self.seeds or self.branches else 0
        parts: dict[str, tuple[Role, int]] = {"model:unused": ("weight", idle), "model:copies": ("buffer", copies)}
        return {name: part for name, part in parts.items() if part[1]}

    def same_trainability(self) -> bool:
        return list(map(_requires_grad, self.tensors)) == self._trainable

    def still_describes(self) -> bool:
        """Whether the touched tensors, which may have other data by now, are laid out and aliased as they were."""
        owners: dict[int, Storage] = {}
        for tensor, ref in self.touched:
            storage = tensor.untyped_storage()
            same = Ref.of(tensor, ref.storage) == ref and (storage.nbytes(), tensor.device) == (
                ref.storage.nbytes,
                ref.device,
            )
            if not same or owners.setdefault(storage._cdata, ref.storage) is not ref.storage:
                return False
        return len(owners) == len(set(owners.values()))


def _device_of(refs: Sequence[Ref]) -> torch.device:
    return refs[0].device if refs else torch.device("cpu")


class Tracing:
    """One run of the model on fake tensors."""

    def __init__(
        self,
        batch: Batch,
        device: torch.device,
        stand_ins: dict[Tensor, Tensor],
        paths: Mapping[int, str],
        names: Mapping[int, str],
        frugal: bool,
    ) -> None:
        self.device, self.stand_ins, self._paths, self._names = device, stand_ins, paths, names
        self._originals = {stand_in: tensor for tensor, stand_in in stand_ins.items()}
        has_values = not stand_ins and not any(tensor.is_meta for tensor in batch.tensors)
        self.recorder = recorder = Recorder(device, has_values, frugal)
        self.inputs = [recorder.placeholder(t, "input").requires_grad_(t.requires_grad) for t in batch.tensors]
        self._input_refs = [recorder.ref(tensor) for tensor in self.inputs]

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self.recorder.recording(), self.recorder.scopes.following(self._paths):
            yield

    def gradients(
        self, outputs: Sequence[Tensor], seeds: Sequence[Tensor | None], weights: Iterable[Tensor], segment: int = 0
    ) -> dict[Owner, Ref]:
        """Record the backward, for those of the weights and inputs that the outputs depend on."""
        recorder = self.recorder
        if any(tensor.grad_fn is not None for tensor, _ in recorder.twins.values()):
            raise TraceError(
                "The step reads a stored tensor that was computed from weights before it began. Compute it inside the "
                "forward, pass it as an argument, or detach it."
            )
        owners: dict[Owner, Tensor] = {
            self._originals.get(weight, weight): self.stand_ins.get(weight, weight)
            for weight in weights
            if weight.requires_grad
        }
        owners |= {position: tensor for position, tensor in enumerate(self.inputs) if tensor.requires_grad}
        leaves = list(owners.values())
        with recorder.scopes.backward(segment), torch.autocast(self.device.type, enabled=False), without_hooks(leaves):
            found = torch.autograd.grad(outputs, leaves, seeds, retain_graph=True, allow_unused=True) if leaves else ()
        return {owner: recorder.ref(grad) for owner, grad in zip(owners, found, strict=True) if grad is not None}

    def parts(self, outputs: Sequence[Ref], results: Shape, gradients: Mapping[Owner, Ref]) -> _Parts:
        """The leading fields of a `Trace`."""
        if leaked := next((type(each).__name__ for each in results.objects() if traced_in(each)), None):
            raise TraceError(
                f"The forward returns a {leaked} with tensors inside that cannot be taken out and put back. Return "
                "tensors in tuples, lists, dicts or plain objects."
            )
        recorder, originals, names = self.recorder, self._originals, self._names
        touched = [(originals.get(tensor, tensor), recorder.ref(twin)) for tensor, twin in recorder.twins.values()]
        for _, ref in touched:
            ref.storage.tensor = originals.get(ref.storage.tensor, ref.storage.tensor)  # type: ignore[arg-type]
        named = {names[id(tensor)]: ref for tensor, ref in touched if id(tensor) in names}
        named |= {f"input{position}": ref for position, ref in enumerate(self._input_refs)}
        for number, (owner, ref) in enumerate(gradients.items()):
            name = f"input{owner}" if isinstance(owner, int) else names.get(id(owner), f"{OUTSIDE}:weight{number}")
            named[name + GRAD] = ref
        program = Program(recorder.calls, (*outputs, *gradients.values()), named | recorder.scopes.names, self.device)
        return program, results, self._input_refs, list(gradients), touched


T = TypeVar("T", bound=Trace)


def guarded_trace(
    model: nn.Module, batch: Batch, roots: Iterable[object], body: Callable[[Tracing], T], frugal: bool
) -> T:
    """The trace that `body` makes, with its guard. `roots` are what it starts from besides the model and the batch."""
    device, paths, names = _model_device(model, batch), module_paths(model), tensor_names(model)
    with _on_device(model, device) as stand_ins:
        try:
            trace, guard = watch(
                lambda: body(Tracing(batch, device, stand_ins, paths, names, frugal)),
                (model, *roots, *batch.shape.objects()),
            )
        finally:
            FakeTensorMode.cache_clear()  # It would keep an entry for every op at every shape.
    trace.guard = guard
    trace.count_batches(model)
    return trace


def _model_device(model: nn.Module, batch: Batch) -> torch.device:
    """Where the step runs. A model on the meta device is planned for the device of its batch, or for the CPU."""
    devices = (tensor.device for tensor in (*model.parameters(), *model.buffers(), *batch.tensors))
    return next((device for device in devices if device.type != "meta"), torch.device("cpu"))


@contextmanager
def _on_device(model: nn.Module, device: torch.device) -> Iterator[dict[Tensor, Tensor]]:
    """Stand in for tensors on the meta device, so that the model and torch take the real device's paths.

    The stand-ins all lie over one block that is never touched, so they take no memory.
    """
    absent = {path: tensor for path, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta}
    if not absent:
        yield {}
        return
    block = _untouched_block(max(tensor.untyped_storage().nbytes() for tensor in absent.values()), device)
    stand_ins = {}
    for tensor in absent.values():
        storage, blank = block[: tensor.untyped_storage().nbytes()], torch.empty(0, dtype=tensor.dtype, device=device)
        blank.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        stand_ins[tensor] = nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank
    with _reparametrize_module(model, {path: stand_ins[tensor] for path, tensor in absent.items()}, tie_weights=True):
        yield stand_ins


def _untouched_block(nbytes: int, device: torch.device) -> torch.UntypedStorage:
    if device.type != "cpu" or not hasattr(mmap, "PROT_READ"):
        return torch.UntypedStorage(nbytes, device=device)
    # The system promises no memory for pages that cannot be written, so this may be larger than all that it has.
    memory = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    with warnings.catch_warnings(action="ignore"):
        return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
