"""What the planner raises. Each is raised before anything runs."""


class GraphError(ValueError):
    """The graph is malformed. The message names the node or tensor, what was found and what was needed."""


class BudgetError(MemoryError):
    """No plan fits the budget. `minimum_bytes` is the smallest budget that does."""

    def __init__(self, message: str, minimum_bytes: int = 0) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes


class PlanError(RuntimeError):
    """The checker rejected a plan."""
