"""Where torch does something else on fake tensors than on real ones."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from nntorch.program import row_major
from nntorch.trace.schema import is_random, written_names

aten = torch.ops.aten

_NORMS = (aten.native_batch_norm.default, aten.native_layer_norm.default, aten.native_group_norm.default)
_RESIZES = (aten.upsample_nearest2d.default, aten.upsample_bilinear2d.default, aten.upsample_bicubic2d.default)
_ELEMENTWISE = (aten.flip.default, aten._prelu_kernel.default)
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_BATCH_NORM_BACKWARDS = (aten.native_batch_norm_backward.default, aten.cudnn_batch_norm_backward.default)


def run_corrected(op: Any, named: dict[str, Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The fake results, as the real kernel makes them."""
    if str(op) == "aten._grouped_mm.default" and args[0].dtype != torch.bfloat16:
        # The fake kernel knows only the one type of the fastest GPU kernel.
        narrow = (operand.new_empty([-(-size // 8) * 8 for size in operand.shape]).bfloat16() for operand in args[:2])
        aligned = (t[tuple(map(slice, operand.shape))] for t, operand in zip(narrow, args, strict=False))
        return args[0].new_empty(op(*aligned, *args[2:3]).shape)
    result = op(*args, **kwargs)
    if op is aten._scaled_dot_product_flash_attention_for_cpu.default and args[0].dtype == torch.float64:
        return result[0], result[1].double()  # torch 2.11 says float32.
    if op in _NORMS and named["input"].device.type == "cpu":
        # With a 16-bit input, the statistics have the type of the weights or of the running statistics.
        vectors = (named[name] for name in ("weight", "bias", "running_mean") if named.get(name) is not None)
        dtype = next(vectors, named["input"]).dtype
        return _laid_out(op, named, result[0]), *(statistic.to(dtype) for statistic in result[1:])
    if op is aten.roll.default and named["dims"] and result.device.type == "cpu":
        return _rolled(named["self"], named["shifts"], named["dims"]) if result.numel() else result
    if op in _RESIZES and result.device.type == "cpu":
        return torch.empty_like(result, memory_format=suggest_memory_format(named["self"]))
    if op is aten.log_sigmoid_forward.default and result[0].device.type == "cpu":
        return tuple(each.new_empty(each.shape) for each in result)
    if (torch.Tag.pointwise in op.tags or op in _ELEMENTWISE) and _format_is_open(op, result, args):
        return _as_in_miniature(op, args, kwargs, result)
    return result


def _format_is_open(op: Any, result: Any, args: list[Any]) -> bool:
    """Whether the stride of a dimension of size 1 may decide if a later convolution works in channels-last."""
    if not isinstance(result, Tensor) or result.ndim not in (4, 5) or 1 not in result.shape or not result.numel():
        return False
    plain = all(arg.stride() == row_major(arg.shape) for arg in args if isinstance(arg, Tensor))
    return result.device.type == "cpu" and not (plain or written_names(op) or is_random(op))


def _as_in_miniature(op: Any, args: list[Any], kwargs: dict[str, Any], result: Tensor) -> Tensor:
    """Ask the real kernel, with tensors whose sizes are at most 2 and whose strides are in the same order."""

    def miniature(x: Tensor) -> Tensor:
        steps = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and stride]
        strides = [stride and 2 ** sum(step < stride for step in steps) for stride in x.stride()]
        return torch.ones(2**x.ndim, dtype=x.dtype, device="cpu").as_strided([min(n, 2) for n in x.shape], strides)

    with _disable_current_modes(), torch._C.DisableTorchFunction():
        small_args, small_kwargs = tree_map_only(Tensor, miniature, (args, kwargs))
        real = op(*small_args, **small_kwargs)
    if suggest_memory_format(real) == suggest_memory_format(result):
        return result
    dims = list(zip(result.shape, real.stride(), strict=True))
    strides = [math.prod(size for size, step in dims if step < stride) for stride in real.stride()]
    return result.new_empty_strided(result.shape, strides)


def _laid_out(norm: Any, named: dict[str, Any], out: Tensor) -> Tensor:
    """Random draws fill memory in order, so the layout decides which elements a later dropout hits."""
    if norm is aten.native_layer_norm.default:
        return out.new_empty(out.shape)
    x = named["input"]
    # Where a size is 1, strides may suggest one format and fit another. Batch norm then takes the one that fits.
    fitting = filter(lambda f: x.is_contiguous(memory_format=f), _FORMATS if norm is _NORMS[0] else ())
    return torch.empty_like(out, memory_format=next(fitting, suggest_memory_format(x)))


def _rolled(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    """The real kernel joins two pieces, whose strides choose the layout."""
    for shift, dim in zip(shifts, dims, strict=True):
        x = torch.cat(x.tensor_split([-shift % x.shape[dim]], dim)[::-1], dim) if x.ndim else x.clone()
    return x


def without_unread(op: Any, args: dict[str, Any]) -> dict[str, Any]:
    """A later forward may update the running statistics, which a backward in train mode is given but never reads."""
    if op in _BATCH_NORM_BACKWARDS and args.get("train", True):
        return args | {"running_mean": None, "running_var": None}
    return args


def padding_to_zero(layer: nn.Module) -> Tensor | None:
    """After the last layer of an nn.TransformerEncoder: the positions that its fast path would have left out.

    Any tracer turns that path off. The other gives the same numbers, except that padded positions are not zero.
    """
    if layer.training or not isinstance(layer, nn.TransformerEncoderLayer) or torch._C._len_torch_function_stack() > 1:
        return None
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not nn.TransformerEncoder.forward.__code__:
        frame = frame.f_back
    if frame is None or (found := frame.f_locals)["self"].layers[-1] is not layer:
        return None
    if "has_torch_function" not in found["why_not_sparsity_fast_path"]:
        return None
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in found["tensor_args"]):
        return None
    return found["src_key_padding_mask"].ne(0).unsqueeze(-1)
