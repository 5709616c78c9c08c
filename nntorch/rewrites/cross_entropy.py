"""Fuse log-softmax with the negative log-likelihood, so that only the logits are as large as the logits."""

import torch

from nntorch.ops import cross_entropy as parts
from nntorch.ops.pointwise import DIV, copy
from nntorch.ops.reductions import total
from nntorch.ops.table import FULL_PRECISION, Builder
from nntorch.program import Call, Program, Ref, Uses

#: Below this many bytes of logits, torch's own four calls are quicker.
_FUSE_FROM = 1 << 17
_PATTERN = ["aten.nll_loss_forward", "aten.nll_loss_backward", "aten._log_softmax_backward_data"]
_NONE, _MEAN = 0, 1


def fuse_cross_entropy(program: Program) -> Program:
    uses = Uses(program)
    replacements: dict[Call, list[Call]] = {}
    for call in program.calls:
        if call.kernel.name == "aten._log_softmax" and (readers := _matches(call, uses)):
            replacements |= _fused(call, *readers)
    return program.with_calls([new for call in program.calls for new in replacements.get(call, [call])])


def _matches(softmax: Call, uses: Uses) -> list[Call] | None:
    x, out = softmax["self"], softmax.out
    readers = uses.readers_of(out.storage)
    if x.nbytes < _FUSE_FROM or not (x.dtype == out.dtype and x.dtype in FULL_PRECISION and x.contiguous):
        return None
    if softmax["dim"] % x.ndim != x.ndim - 1 or not uses.private(out.storage) or x.storage in uses.mutators:
        return None
    if [reader.kernel.name for reader in readers] not in (_PATTERN, _PATTERN[:1]):
        return None
    rows = out.view(out.numel // out.shape[-1], out.shape[-1])
    if readers[0]["self"] != rows or readers[0]["target"].dtype.itemsize != 8:
        return None
    if len(readers) > 1:
        sparse, incoming = readers[1].out, readers[2]["grad_output"]
        direct = incoming.storage is sparse.storage and incoming.whole and incoming.contiguous and sparse.contiguous
        if not (direct and uses.private(sparse.storage) and uses.readers_of(sparse.storage) == readers[2:]):
            return None
    return readers


def _fused(softmax: Call, loss: Call, *backward: Call) -> dict[Call, list[Call]]:
    x, target = softmax["self"].view(*loss["self"].shape), loss["target"]
    labels = {"target": target, "ignore": loss["ignore_index"]}
    row = Ref.new(target.shape, x.dtype, x.device)
    result, divisor = loss.results

    forward = Builder(origin=loss.origin)
    forward.call(parts.check_labels, classes=x.shape[1], **labels)
    weights = forward.call(parts.row_weights, row.like(), weight=loss["weight"], **labels)
    forward.call(total, divisor, x=weights, dims=(0,), keepdim=False)
    normalizer = forward.call(parts.log_normalizer, row.like(torch.float64), x.like(), x=x)
    logit = forward.call(parts.target_logit, row.like(), x=x, target=target, first=0)
    losses = forward.call(parts.row_losses, row.like(), normalizer=normalizer, logit=logit, weights=weights, **labels)
    if loss["reduction"] != _NONE:
        losses = forward.call(total, result.like(), x=losses, dims=(0,), keepdim=False)
    if loss["reduction"] == _MEAN:
        forward.call(DIV, result, self=losses, other=divisor)
    else:
        forward.call(copy, result, source=losses)
    if not backward:
        return {softmax: [], loss: forward.calls}

    build = Builder(origin=backward[1].origin)
    mean = divisor if loss["reduction"] == _MEAN else None
    scales = build.call(
        parts.row_scales, row.like(), dy=backward[0]["grad_output"], weights=weights, divisor=mean, **labels
    )
    out = backward[1].out.view(*x.shape)
    build.call(parts.logits_grad, out, x=x, normalizer=normalizer, scales=scales, target=target, first=0)
    return {softmax: [], loss: forward.calls, backward[0]: [], backward[1]: build.calls}
