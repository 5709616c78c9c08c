"""Order a graph of ops, work out tensor lifespans, and place the tensors in one buffer."""

from typing import TYPE_CHECKING, Any

from planner.errors import BudgetError, GraphError, PlanError
from planner.graph import Graph
from planner.packing import Buffer, lower_bound, pack
from planner.plan import Plan
from planner.records import Op, Placement, Tensor
from planner.search import Search, make_plan

if TYPE_CHECKING:
    from planner.pool import Pool

__all__ = [
    "BudgetError",
    "Buffer",
    "Graph",
    "GraphError",
    "Op",
    "Placement",
    "Plan",
    "PlanError",
    "Pool",
    "Search",
    "Tensor",
    "lower_bound",
    "make_plan",
    "pack",
]


def __getattr__(name: str) -> Any:
    # Planning and drawing must not pay for importing torch.
    if name == "Pool":
        from planner.pool import Pool

        return Pool
    raise AttributeError(f"module 'planner' has no attribute {name!r}")
