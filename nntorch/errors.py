"""What nntorch raises. Each is raised before any weight changes, unless its message says otherwise."""

from planner import BudgetError, GraphError

__all__ = ["BudgetError", "GraphError", "RankError", "TraceError"]


class TraceError(RuntimeError):
    """The model does something that a plan cannot repeat exactly. The message gives the line and the remedy."""


class RankError(RuntimeError):
    """Another process of the group has died, failed, or is not doing what this one does."""
