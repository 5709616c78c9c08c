"""Train PyTorch models inside memory that is planned before the first step."""

from nntorch.errors import BudgetError, GraphError, TraceError

__all__ = ["BudgetError", "GraphError", "TraceError"]
