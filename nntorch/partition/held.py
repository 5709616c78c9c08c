"""The tensors of a model that ranks hold in parts, for whatever needs the whole: norms, optimizers and files."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nntorch.distributed.group import agree
from nntorch.layers.part import Part
from nntorch.network.node import LayerNode
from nntorch.partition.partition import Partition
from nntorch.partition.team import Team

#: These update each element from its own gradient and state, so a part is updated as it would be in the whole.
_ELEMENTWISE = (
    *(torch.optim.SGD, torch.optim.ASGD, torch.optim.Adadelta, torch.optim.Adagrad, torch.optim.RMSprop),
    *(torch.optim.Adam, torch.optim.Adamax, torch.optim.NAdam, torch.optim.RAdam, torch.optim.Rprop),
)


class Held(NamedTuple):
    team: Team
    #: By the id of each weight, statistic and scale that is held in parts.
    parts: dict[int, Part]


def _is_partitioned(module: nn.Module) -> bool:
    return isinstance(vars(module).get("partition"), Partition)


def held_by(model: nn.Module) -> Held | None:
    """None if the model has no partitioned network in it."""
    partitions = (vars(module)["partition"] for module in filter(_is_partitioned, model.modules()))
    teams = {partition.team.group: partition.team for partition in partitions}
    if len(teams) > 1:
        raise ValueError("The model has networks that are partitioned over different process groups. Use one group.")
    if not teams:
        return None
    parts = {}
    for node in (module for module in model.modules() if isinstance(module, LayerNode)):
        for name, part in node.parts.items():
            parts[id(node.stored(name))] = part
            if quantized := node.quantized(name):
                parts[id(quantized.scale)] = part
    return Held(next(iter(teams.values())), parts)


def share_the_rest(model: nn.Module) -> None:
    """Give the modules around the model's partitioned networks rank 0's values. Every rank computes those whole."""
    if (held := held_by(model)) is None:
        return
    networks = [module for module in model.modules() if _is_partitioned(module)]
    inside = {id(tensor) for network in networks for tensor in (*network.parameters(), *network.buffers())}
    if rest := {name: t for name, t in (*model.named_parameters(), *model.named_buffers()) if id(t) not in inside}:
        agree(held.team.group, "their models", {name: f"{t.dtype} {tuple(t.shape)}" for name, t in rest.items()})
        held.team.take_first_ranks(rest.values())


def trains_parts(model: nn.Module, weights: Iterable[Tensor]) -> bool:
    held = held_by(model)
    return held is not None and any(id(weight) in held.parts for weight in weights if weight.requires_grad)


def clip_grad_norm_(model: nn.Module, weights: Iterable[Tensor], max_norm: float) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, by the norm of the whole gradients."""
    weights = list(weights)
    grads = {id(weight): weight.grad for weight in weights if weight.grad is not None}
    if (held := held_by(model)) is None or not grads.keys() & held.parts.keys():
        return nn.utils.clip_grad_norm_(weights, max_norm)
    norm = held.team.whole_norms([grad.norm() for grad in grads.values()], [key in held.parts for key in grads]).norm()
    nn.utils.clip_grads_with_norm_(weights, max_norm, norm)
    return norm


def check_training(model: nn.Module, optimizer: Optimizer, *, has_rule: bool, scaled: bool) -> None:
    """Refuse a step that would not give one process's numbers."""
    if not trains_parts(model, (weight for each in optimizer.param_groups for weight in each["params"])):
        return
    if scaled:
        raise ValueError(
            "A GradScaler sees only this rank's part of the gradients, so ranks would skip different updates. Give "
            "the Network a loss_scale instead."
        )
    if not (has_rule or isinstance(optimizer, _ELEMENTWISE)):
        raise ValueError(
            f"{type(optimizer).__name__} may need the whole of a weight, and this rank holds only a part. Use "
            "partition_dim=0, or an optimizer that treats each element alone; nntorch.updates.rule_for declares one."
        )
