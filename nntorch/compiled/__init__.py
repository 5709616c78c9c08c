"""`nntorch.compile`: a model whose forward and backward run from a plan, inside the user's own loop."""

from nntorch.compiled.module import compile, release

__all__ = ["compile", "release"]
