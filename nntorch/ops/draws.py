"""Random draws, and masks kept as bits. A draw is never repeated, moved past another, or laid out differently."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from nntorch.native import twister
from nntorch.native.compiler import target
from nntorch.ops.pointwise import ELEMENTWISE, copy
from nntorch.ops.table import Builder, Thunks, aten, kernel, lowering
from nntorch.program import Ref

#: A mask of at least this many elements is kept as bits.
_PACK_FROM = 1 << 16
#: From this many draws, the quicker kernel repays copying the generator's state.
_TWIST_FROM = 1 << 11


@cache
def _twister_matches() -> bool:
    """Builds of torch differ in how they draw, and so do processors, so this one is asked."""
    own, theirs = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    mask = torch.empty(1000, dtype=torch.bool, device="cpu")
    twister.bernoulli(mask, 0.7, own)()
    expected = torch.empty(1000, dtype=torch.float32, device="cpu").bernoulli_(0.7, generator=theirs)
    return torch.equal(mask, expected.bool()) and torch.equal(own.get_state(), theirs.get_state())


@kernel(random=lambda call: True, flops=lambda call: 150 * call.out.numel, compiles=True)
def bernoulli(out: Tensor, p: float, generator: torch.Generator | None) -> Thunks:
    large = out.is_cpu and out.dtype == torch.bool and out.numel() >= _TWIST_FROM
    if large and 0 <= p <= 1 and Ref.constant(out).dense and target() and _twister_matches():
        yield twister.bernoulli(out, p, generator)
    else:
        yield partial(out.bernoulli_, p, generator=generator)


@kernel()
def pack_bits(bits: Tensor, mask: Tensor) -> Thunks:
    """Bit k of each byte holds the k-th eighth of the mask, so that eight bytes at a time move as one integer."""
    planes = mask.view(torch.int64).view(8, -1)
    yield partial(bits.copy_, planes[0])
    for k in range(1, 8):
        yield partial(bits.add_, planes[k], alpha=1 << k)


@kernel()
def unpack_bits(mask: Tensor, bits: Tensor) -> Thunks:
    planes = mask.view(torch.int64).view(8, -1)
    yield partial(torch.bitwise_right_shift, bits, torch.arange(8, device=bits.device)[:, None], out=planes)
    yield partial(planes.bitwise_and_, 0x0101010101010101)


def through_bits(build: Builder, mask: Ref) -> Ref:
    """The same mask, made from an eighth of the bytes. The planner keeps those, and unpacks again as it sees fit."""
    if mask.numel < _PACK_FROM or mask.numel % 64 or not mask.whole:
        return mask
    flat = mask._replace(shape=(mask.numel,), strides=(1,))
    bits = build.call(pack_bits, Ref.new((mask.numel // 64,), torch.int64, mask.device), mask=flat)
    return mask._replace(storage=build.call(unpack_bits, flat.like(), bits=bits).storage)


@lowering("bernoulli")
def _as_mask(build: Builder, out: Ref, **args: Any) -> bool:
    """Dropout draws floats that are 0 or 1. The draws are the same for any type, so only a mask need be kept."""
    if out.dtype == torch.bool or out.device.type != "cpu":
        return False
    build.call(copy, out, source=through_bits(build, build.call(bernoulli, out.like(torch.bool), **args)))
    return True


@kernel(random=lambda call: True, scratch=lambda call: call["x"].nbytes + call.out.nbytes)
def dropout_mask(out: Tensor, x: Tensor, p: float) -> Thunks:
    """The fused kernel that GPUs use draws in an order that depends on its input's layout, so only it can draw."""
    yield lambda: out.copy_(torch.native_dropout(x, p, True)[1])


@kernel(**ELEMENTWISE)
def masked_scale(out: Tensor, x: Tensor, mask: Tensor, scale: float) -> Thunks:
    yield partial(torch.mul, x, mask, out=out)
    yield partial(out.mul_, scale)


@lowering(aten.native_dropout.default)
def _fused_dropout(build: Builder, out: Ref, mask: Ref, input: Ref, p: float, train: bool | None) -> bool:
    """Apart from its draw, the output can be computed again."""
    if train is False or not 0 < p < 1:
        return False
    kept = build.saved[mask] = through_bits(build, build.call(dropout_mask, mask, x=input, p=p))
    build.call(masked_scale, out, x=input, mask=kept, scale=1 / (1 - p))
    return True


@lowering(aten.native_dropout_backward.default)
def _fused_dropout_grad(build: Builder, out: Ref, grad_output: Ref, mask: Ref, scale: float) -> None:
    build.call(masked_scale, out, x=grad_output, mask=build.saved.get(mask, mask), scale=scale)
