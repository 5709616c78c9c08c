"""torch's fused attention kernels, which treat every sample alone."""

from collections.abc import Iterable

from nntorch.ops.generic import describe
from nntorch.ops.table import Axis, broadcast_dim
from nntorch.program import Call


def _flops(call: Call) -> float:
    products = 2 if "out" not in call.args else 5
    return 3 * products * call["query"].numel * call["key"].shape[-2]


def _axes(call: Call) -> Iterable[Axis]:
    for dim in (0, 1):
        if call["query"].shape[dim] == call["key"].shape[dim] == call["value"].shape[dim]:
            names = ("grad_out", "query", "key", "value", "out", "logsumexp")
            args = {name: dim for name in names if name in call.args}
            mask = broadcast_dim(call.args.get("attn_mask"), 4, dim)
            yield Axis(args | ({} if mask is None else {"attn_mask": mask}), [dim] * len(call.outs))


_PREFIX = "_scaled_dot_product_"
describe(
    f"{_PREFIX}flash_attention_for_cpu",
    f"{_PREFIX}flash_attention_for_cpu_backward",
    axes=_axes,
    flops=_flops,
    heavy=True,
)
# The opaque results are the random state, which moves to the device while a CUDA graph is captured.
describe(f"{_PREFIX}efficient_attention", flops=_flops, heavy=True, opaque=(2, 3))
describe(f"{_PREFIX}flash_attention", f"{_PREFIX}cudnn_attention", flops=_flops, heavy=True, opaque=(2, 3, 6, 7, 8))
describe(
    *(f"{_PREFIX}{kind}_attention_backward" for kind in ("efficient", "flash", "cudnn")),
    flops=_flops,
    heavy=True,
    random=lambda call: False,
)
