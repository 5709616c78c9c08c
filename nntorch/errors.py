"""What nntorch raises. Each is raised before any weight changes."""

from planner import BudgetError, GraphError

__all__ = ["BudgetError", "GraphError", "TraceError"]


class TraceError(RuntimeError):
    """The model does something that a plan cannot repeat exactly. The message gives the line and the remedy."""
