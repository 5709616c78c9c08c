"""In-place ops that overwrite a whole tensor, restated as calls that make a new one.

A tensor that is written once can be recomputed and tiled. The planner gives the memory back where the old one dies.
"""

from typing import Any

from nntorch.ops import kernel_for
from nntorch.ops.draws import bernoulli
from nntorch.ops.pointwise import copy, fill, is_pointwise
from nntorch.ops.table import Kernel, aten
from nntorch.trace.schema import functional_form


def restated(op: Any, args: dict[str, Any]) -> tuple[Kernel, dict[str, Any]] | None:
    if op is aten.copy_.default:
        return copy, {"source": args["src"]}
    if op is aten.fill_.Tensor:
        return copy, {"source": args["value"]}
    if op in (aten.fill_.Scalar, aten.zero_.default):
        return fill, {"value": args.get("value", 0)}
    if op is aten.bernoulli_.float:
        return bernoulli, {"p": args["p"], "generator": args.get("generator")}
    functional = functional_form(op)
    if functional and is_pointwise(functional):
        return kernel_for(functional), args
    return None
