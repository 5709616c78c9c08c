"""Notice when the Python state behind a trace changes, and refuse forwards that a replay cannot repeat.

A trace is valid under a condition (what the forward read) and has an effect (what it wrote).
`watch` finds both by following the lines that run; `Guard` checks the one and repeats the other.
"""

from nntorch.guards.frames import user_line
from nntorch.guards.guard import Guard
from nntorch.guards.observer import called_builtin, unwatched
from nntorch.guards.verdict import watch

__all__ = ["Guard", "called_builtin", "unwatched", "user_line", "watch"]
