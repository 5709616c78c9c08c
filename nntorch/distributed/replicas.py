"""Keep the copies of a model equal: one start, one layout of buckets, the same settings, and rank 0's buffers."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from nntorch.distributed.buckets import Layout
from nntorch.distributed.exchange import Debt, Exchange, Round, Terms
from nntorch.distributed.group import agree, communicating, message_device
from nntorch.errors import RankError
from nntorch.machine import MIB
from nntorch.network import LayerNode
from nntorch.network.scaling import LossScaler
from nntorch.partition.held import held_by
from nntorch.program import Ref, Storage
from nntorch.updates import deferred
from nntorch.updates.rules import Rule
from planner.records import Role

#: Small tensors are broadcast together, so many bytes at a time.
_COALESCED = 4 * MIB
#: What gloo's threads hold for the pieces that they receive.
_TRANSPORT_BYTES = 6 * MIB
#: So many sets of trained weights are remembered, for schedules that freeze and thaw in turn.
_MAX_LAYOUTS = 8


class Replicas:
    """One rank's side of data parallelism. Making it is a collective."""

    def __init__(self, group: "dist.ProcessGroup", model: nn.Module, optimizer: Optimizer) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"process_group is {group!r}. Pass torch.distributed.group.WORLD after init_process_group, or a "
                "group from new_group that this rank is a member of."
            )
        _refuse_what_would_be_local(model)
        self.group, self.model, self.optimizer = group, model, optimizer
        self.exchange = Exchange(group)
        self._layouts: dict[Hashable, tuple[Layout, Terms]] = {}
        self._shared: set[tuple[str, int]] = set()
        self._buffers: list[tuple[str, nn.Module, str]] = []
        self._key: Hashable = None
        self._updating, self._evaluation = False, 0
        self._settings: Mapping[str, object] = {}
        self._share()

    def choose_layout(self, weights: Sequence[Tensor]) -> None:
        """Make `layout` that of those of the optimizer's weights that require gradients now."""
        trained = [weight for weight in weights if weight.requires_grad]
        key = tuple((id(weight), weight.shape, weight.stride(), weight.dtype, weight.device) for weight in trained)
        if key not in self._layouts:
            names = {id(tensor): name for name, tensor in self._tensors().items()}
            entries = {f"the trained weight {names[id(weight)]}": _outline(weight) for weight in trained}
            self._layouts = dict(list(self._layouts.items())[1 - _MAX_LAYOUTS :])
            self._layouts[key] = Layout(trained), Terms(0, dict).plus(entries)
        self._key = key

    @property
    def layout(self) -> Layout:
        return self._layouts[self._key][0]

    @contextmanager
    def call(self, updating: bool, settings: Mapping[str, object]) -> Iterator[None]:
        """Around one call of the step. Whatever it raises, no other rank is left waiting."""
        exchange = self.exchange
        if exchange.abandoned:
            raise RankError("An earlier update failed halfway, so the ranks differ. Restart all from a checkpoint.")
        self._updating, self._settings = updating, settings
        exchange.debt = Debt.VOTE if updating or not self.layout.settled else Debt.NOTHING
        try:
            yield
        except BaseException as error:
            exchange.fail(error)
            raise
        finally:
            exchange.round = None

    def settle(self) -> None:
        """Take rank 0's order of gradients, and its values for weights that have been added since the start."""
        layout, terms = self._layouts[self._key]
        self.exchange.ballot(self._terms("a first step"))
        self._share()
        # A rank that has traced nothing supposes that the backward meets the weights in reverse.
        proposed = layout.order or list(reversed(range(len(layout.weights))))
        order = torch.tensor(proposed, dtype=torch.int64, device=message_device(self.group))
        self._broadcast([order], "agreeing on buckets")
        if order.tolist() != layout.order:  # Plans are kept by layout, so a new one leaves behind those made so far.
            layout = Layout(layout.weights, order.tolist())
            self._layouts[self._key] = layout, terms
        layout.settled = True
        self.exchange.debt = Debt.VOTE if self._updating else Debt.NOTHING

    def begin(self, evaluation: int = 0) -> None:
        """Before the backward that ends an update. An optimizer with a closure may ask for several evaluations."""
        self.exchange.round, self.exchange.debt, self._evaluation = None, Debt.VOTE, evaluation

    def open(self, planned: Collection[int] = (), grads: Mapping[int, Tensor] | None = None) -> None:
        """Let a plan exchange the gradients at the positions `planned`, which are in its arena, and `grads`."""
        terms = self._terms(f"evaluation {self._evaluation}")
        self.exchange.round = Round(self.layout, terms, dict(grads or {}), planned)

    def open_totals(self, weights: Sequence[Tensor], totals: Sequence[Tensor]) -> None:
        """Let a plan exchange the totals that it sums into, unless one lacks what earlier calls left in `.grad`."""
        pairs = list(zip(weights, totals, strict=True))
        if all(weight.grad is None or weight.grad is total for weight, total in pairs):
            self.open(grads=self.grads() | {self.layout.positions[id(weight)]: total for weight, total in pairs})

    def finish(self) -> None:
        """After the backward: exchange each `.grad` if no plan has, and take rank 0's running statistics."""
        if self.exchange.round is None:
            self.open(grads=self.grads())
            self.exchange.run_unplanned()
        self._broadcast(list(self._saved_buffers().values()), "sharing buffers")

    def grads(self) -> dict[int, Tensor]:
        return {at: weight.grad for at, weight in enumerate(self.layout.weights) if weight.grad is not None}

    def mean(self, loss: Tensor) -> Tensor:
        """For an optimizer that decides by the loss, and must decide alike on every rank."""
        total = loss * self.exchange.share
        with communicating(self.group, "averaging the loss"):
            dist.all_reduce(total, group=self.group)
        return total

    def held(self, reached: Collection[int], rule: Rule | None, staging: bool) -> dict[str, tuple[Role, int]]:
        """What a rank holds outside its arena. With `staging`, buckets are filled after the plan has run."""
        idle = [weight for position, weight in enumerate(self.layout.weights) if position not in reached]
        scratch = _TRANSPORT_BYTES if any(each.flat.device.type == "cpu" for each in self.layout.buckets) else 0
        scratch += sum(buffer.nbytes for buffer in self._saved_buffers().values())
        scratch += max((bucket.flat.nbytes for bucket in self.layout.buckets), default=0) if staging else 0
        held: dict[str, tuple[Role, int]] = {"process_group:scratch": ("scratch", scratch)}
        if idle:  # Another rank's batch may reach them.
            held["process_group:gradients"] = "gradient", sum(weight.nbytes for weight in idle)
            held["process_group:state"] = "optimizer_state", deferred.state_bytes(self.optimizer, rule, idle)
        return held

    def _terms(self, stage: str) -> Terms:
        entries = {"the point in the update": stage, **self._settings}
        entries |= {f"the shape of {name}": buffer.shape for name, buffer in self._saved_buffers().items()}
        for index, group in enumerate(self.optimizer.param_groups):
            entries |= {f"{key} of parameter group {index}": v for key, v in group.items() if _is_setting(v)}
        return self._layouts[self._key][1].plus(entries)

    def _saved_buffers(self) -> dict[str, Tensor]:
        found = ((name, module._buffers.get(key)) for name, module, key in self._buffers)
        return {name: buffer for name, buffer in found if buffer is not None}

    def _tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = dict((*self.model.named_parameters(), *self.model.named_buffers()))
        known = set(map(id, tensors.values()))
        weights = (weight for group in self.optimizer.param_groups for weight in group["params"])
        return tensors | {f"optimizer:weight{at}": w for at, w in enumerate(weights) if id(w) not in known}

    def _share(self) -> None:
        """Give every rank rank 0's values for the tensors that it has not had them for."""
        tensors = self._tensors()
        # A forward may put another tensor in a buffer's place, and that is no new buffer.
        keys = {name: (name, id(tensor) if isinstance(tensor, nn.Parameter) else 0) for name, tensor in tensors.items()}
        new = {name: tensor for name, tensor in tensors.items() if keys[name] not in self._shared}
        description = {name: _outline(tensor) for name, tensor in new.items()}
        description["the optimizer"] = type(self.optimizer).__name__
        for name, tensor in tensors.items():
            if state := _progress(self.optimizer.state.get(tensor, {})):
                description[f"the optimizer's state for {name}"] = state
        agree(self.group, "their models", description)
        real = {name: tensor for name, tensor in new.items() if not tensor.is_meta}
        self._broadcast(list(real.values()), "sharing rank 0's weights")
        self._shared.update(keys[name] for name in real)
        # A loss scale suits one rank's batches, and gradients leave the backward unscaled.
        self._buffers = [
            (f"{path}.{key}".removeprefix("."), module, key)
            for path, module in self.model.named_modules()
            for key in module._buffers
            if key not in module._non_persistent_buffers_set and not isinstance(module, LossScaler)
        ]

    def _broadcast(self, tensors: Sequence[Tensor], doing: str) -> None:
        if tensors:
            with communicating(self.group, doing):
                dist._broadcast_coalesced(self.group, [tensor.detach() for tensor in tensors], _COALESCED, 0)


def _outline(tensor: Tensor) -> str:
    ref = Ref.of(tensor, Storage(0, tensor.device)).like()
    strides = "" if ref.contiguous else f" with strides {ref.strides}"
    return f"{tensor.device.type} {str(ref.dtype).removeprefix('torch.')} {ref.shape}{strides}"


def _progress(state: Mapping[str, object]) -> str:
    """Enough to tell that only some ranks have loaded a checkpoint."""
    kept = {key: value for key, value in state.items() if value is not None}
    return ", ".join(f"step {float(kept[key]):g}" if key == "step" else key for key in sorted(kept))  # type: ignore[arg-type]


def _is_setting(value: object) -> bool:
    """Reading a tensor could mean waiting for its device."""
    return all(map(_is_setting, value)) if isinstance(value, tuple) else isinstance(value, int | float)


def _refuse_what_would_be_local(model: nn.Module) -> None:
    if held_by(model):
        raise ValueError(
            "The model has a partitioned Network, which shares the work among its ranks already. Give TrainStep no "
            "process_group; nodes with partition_dim=0 divide the batch."
        )
    for path, module in model.named_modules():
        if isinstance(module, nn.SyncBatchNorm):
            raise ValueError(
                f"{path or 'The model'} is a SyncBatchNorm, whose collectives a plan cannot keep in step. Use "
                "BatchNorm, whose statistics are those of each rank's batch, or GroupNorm."
            )
        if isinstance(module, LayerNode) and module.spec.clip_grad_by_norm:
            raise ValueError(
                f"Node {module.spec.id!r} has clip_grad_by_norm, which would clip each rank's gradient before the "
                "mean is taken. Remove it and pass max_grad_norm, which clips the mean."
            )
