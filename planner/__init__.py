"""Order a graph of ops, work out tensor lifespans, and place the tensors in one buffer."""

from planner.errors import BudgetError, GraphError, PlanError
from planner.packing import Buffer, lower_bound, pack
from planner.plan import Plan
from planner.records import Op, Placement, Tensor

__all__ = [
    "BudgetError",
    "Buffer",
    "GraphError",
    "Op",
    "Placement",
    "Plan",
    "PlanError",
    "Tensor",
    "lower_bound",
    "pack",
]
