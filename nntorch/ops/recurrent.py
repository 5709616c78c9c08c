"""The LSTM layer that torch uses on the CPU.

oneDNN keeps what the backward needs in a workspace of a size that tracing cannot know. Here that state is two
ordinary tensors, the gates and the cells, and the products over all time steps are ordinary calls.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from nntorch.ops.generic import describe
from nntorch.ops.matmul import matmul, multiply
from nntorch.ops.pointwise import ADD, copy
from nntorch.ops.reductions import total
from nntorch.ops.table import Builder, Thunks, aten, kernel, lowering
from nntorch.program import Call, Ref


def _flops(call: Call) -> float:
    return call.out.numel * (2.5 * call["weight"].shape[1] + 150)


def _times(length: int, reverse: bool) -> range:
    return range(length)[:: -1 if reverse else 1]


@kernel(flops=_flops, overwrites=lambda call: ["inputs"], heavy=True)
def lstm(
    gates: Tensor, y: Tensor, cells: Tensor, inputs: Tensor, weight: Tensor, h: Tensor, c: Tensor, reverse: bool
) -> Thunks:
    """`inputs` is the input's share of the gates at every time step, in the order i, f, g, o."""
    recurrent = weight.t()
    for t in _times(len(gates), reverse):
        i, f, g, o = gates[t].chunk(4, dim=1)
        yield multiply(gates[t], h, recurrent, inputs[t])
        yield from (gates[t, :, : 2 * h.shape[1]].sigmoid_, g.tanh_, o.sigmoid_)
        h, c, before = y[t], cells[t], c
        yield partial(torch.mul, f, before, out=c)
        yield partial(c.addcmul_, i, g)
        yield partial(torch.tanh, c, out=h)
        yield partial(h.mul_, o)


@kernel(flops=_flops, overwrites=lambda call: ["gates"], heavy=True)
def lstm_grad(
    dgates: Tensor,
    dh: Tensor,
    dc: Tensor,
    spare: Tensor,
    *,
    gates: Tensor,
    cells: Tensor,
    weight: Tensor,
    c: Tensor,
    dy: Tensor | None,
    dh_last: Tensor | None,
    dc_last: Tensor | None,
    reverse: bool,
) -> Thunks:
    sigmoid_grad, tanh_grad = aten.sigmoid_backward.grad_input, aten.tanh_backward.grad_input
    for state, last in ((dh, dh_last), (dc, dc_last)):
        yield state.zero_ if last is None else partial(state.copy_, last)
    di, df, dg, do = spare
    times = _times(len(gates), reverse)
    for position, t in reversed(list(enumerate(times))):
        i, f, g, o = gates[t].chunk(4, dim=1)
        if dy is not None:
            yield partial(dh.add_, dy[t])
        yield partial(torch.tanh, cells[t], out=di)
        yield partial(torch.mul, dh, di, out=do)
        yield partial(tanh_grad, dh, di, grad_input=di)
        yield partial(dc.addcmul_, di, o)
        yield partial(torch.mul, dc, g, out=di)
        yield partial(torch.mul, dc, cells[times[position - 1]] if position else c, out=df)
        yield partial(torch.mul, dc, i, out=dg)
        yield partial(dc.mul_, f)
        slopes = (sigmoid_grad, sigmoid_grad, tanh_grad, sigmoid_grad)
        for slope, grad, gate, out in zip(slopes, (di, df, dg, do), (i, f, g, o), dgates[t].chunk(4, 1), strict=True):
            yield partial(slope, grad, gate, grad_input=out)
        yield multiply(dh, dgates[t], weight)


def _wide(build: Builder, ref: Ref) -> Ref:
    """Contiguous and in float32, as oneDNN keeps its state whatever the type of the layer."""
    if ref.dtype == torch.float32 and ref.contiguous:
        return ref
    return build.call(copy, Ref.new(ref.shape, torch.float32, ref.device), source=ref)


def _rows(sequence: Ref) -> Ref:
    return sequence.view(sequence.numel // sequence.shape[-1], sequence.shape[-1])


def _new(like: Ref, *shape: int) -> Ref:
    return Ref.new(shape or like.shape, torch.float32, like.device)


@lowering(aten.mkldnn_rnn_layer.default)
def _layer(build: Builder, out: Ref, hy: Ref, cy: Ref, workspace: Ref, *, reverse: bool, **args: Any) -> None:
    x, w_ih, w_hh, h, c = (_wide(build, args[name]) for name in ("input", "weight0", "weight1", "hx_", "cx_"))
    length, batch, width = out.shape
    bias = None
    if args["has_biases"]:
        bias = build.call(ADD, _new(x, 4 * width), self=_wide(build, args["weight2"]), other=args["weight3"])
    inputs, gates, y, cells = _new(x, length, batch, 4 * width), _new(x, length, batch, 4 * width), _new(out), _new(out)
    build.call(matmul, _rows(inputs), left=_rows(x), right=w_ih.t(), bias=bias)
    build.call(lstm, gates, y, cells, inputs=inputs, weight=w_hh, h=_rows(h), c=_rows(c), reverse=reverse)
    build.call(copy, out, source=y)
    for final, states in ((hy, y), (cy, cells)):
        build.call(copy, final, source=states.narrow(0, 0 if reverse else length - 1, 1).view(*final.shape))
    build.saved[workspace.storage] = x, w_ih, w_hh, _rows(h), _rows(c), gates, cells, y


@lowering(aten.mkldnn_rnn_layer_backward.default)
def _layer_grad(build: Builder, *outs: Ref | None, workspace: Ref, reverse: bool, **args: Any) -> None:
    x, w_ih, w_hh, h, c, gates, cells, y = build.saved[workspace.storage]
    dy, dh_last, dc_last = (args[name] and _wide(build, args[name]) for name in ("grad_output", "grad_hy", "grad_cy"))
    incoming = {"dy": dy, "dh_last": dh_last and _rows(dh_last), "dc_last": dc_last and _rows(dc_last)}
    dgates, dh, dc = _new(gates), _new(h), _new(c)
    spare = _new(h, 4, *h.shape)
    build.call(
        lstm_grad, dgates, dh, dc, spare, gates=gates, cells=cells, weight=w_hh, c=c, **incoming, reverse=reverse
    )

    # The first time step read the initial state, and each of the others the output before it.
    rest = gates.shape[0] - 1
    first = _rows(dgates.narrow(0, rest if reverse else 0, 1))
    later, earlier = dgates.narrow(0, int(not reverse), rest), y.narrow(0, int(reverse), rest)
    dw_hh = build.call(matmul, _new(w_hh), left=first.t(), right=h, bias=None)
    if rest:
        dw_hh = build.call(matmul, _new(w_hh), left=_rows(later).t(), right=_rows(earlier), bias=dw_hh)
    dw_ih = build.call(matmul, _new(w_ih), left=_rows(dgates).t(), right=_rows(x), bias=None)
    dbias = build.call(total, _new(x, gates.shape[-1]), x=_rows(dgates), dims=(0,), keepdim=False)
    dx = build.call(matmul, _rows(_new(x)), left=_rows(dgates), right=w_ih, bias=None)
    for out, grad in zip(outs, (dx, dw_ih, dw_hh, dbias, dbias, dh, dc), strict=True):
        if out is not None and out.numel == grad.numel:
            build.call(copy, out, source=grad.view(*out.shape))


describe("_cudnn_rnn", heavy=True, opaque=(3,))
