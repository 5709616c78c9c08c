"""Order a graph of ops, work out tensor lifespans, and place the tensors in one buffer."""

from planner.errors import BudgetError, GraphError, PlanError
from planner.plan import Plan
from planner.records import Op, Placement, Tensor

__all__ = ["BudgetError", "GraphError", "Op", "Placement", "Plan", "PlanError", "Tensor"]
