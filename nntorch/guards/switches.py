"""torch's global switches that change which ops a forward runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nntorch.guards.facts import Fact, Switch

# The C getters behind torch.backends, whose Python wrappers would triple the cost of the check.
_BACKEND_FLAGS = {
    "the oneDNN backend": "mkldnn_enabled",
    "the cuDNN backend": "cudnn_enabled",
    "flash attention": "sdp_use_flash:flash_sdp_enabled",
    "memory-efficient attention": "sdp_use_mem_efficient:mem_efficient_sdp_enabled",
    "math attention": "sdp_use_math:math_sdp_enabled",
    "cuDNN attention": "sdp_use_cudnn:cudnn_sdp_enabled",
    "reduced precision in math attention": "math_sdp_allow_fp16_bf16_reduction",
    "deterministic algorithms": "deterministic_algorithms",
}


def switches() -> list[Fact]:
    pairs: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
        "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
        "inference mode": (torch.is_inference_mode_enabled, lambda _: None),  # Only a `with` block can set it.
        "the default device or another function mode": (torch._C._len_torch_function_stack, lambda _: None),
        "the default dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "the attention fast path": (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    }
    for label, names in _BACKEND_FLAGS.items():
        setter, getter = names.split(":")[0], names.split(":")[-1]
        pairs[label] = getattr(torch._C, f"_get_{getter}"), getattr(torch._C, f"_set_{setter}")
    for device in ("cpu", "cuda"):
        pairs[f"autocast on {device}"] = (
            partial(torch.is_autocast_enabled, device),
            partial(torch.set_autocast_enabled, device),
        )
        if torch.is_autocast_enabled(device):
            pairs[f"autocast's dtype on {device}"] = (
                partial(torch.get_autocast_dtype, device),
                partial(torch.set_autocast_dtype, device),
            )
    return [Switch(label, *pair) for label, pair in pairs.items()]
