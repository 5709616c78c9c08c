"""Whose code a stack frame runs, and how to point the user at a line of theirs."""

import enum
import functools
import linecache
import os
import sys
import sysconfig
from traceback import walk_tb
from types import FrameType, TracebackType

import numpy as np
import torch

from nntorch.errors import TraceError


class Role(enum.Enum):
    USER = enum.auto()  # The user's code and their model libraries: watched, and blamed in messages.
    LIBRARY = enum.auto()  # Reads and writes state on the user's behalf: watched, never blamed.
    PLUMBING = enum.auto()  # Its own state is not the model's, but its closures may hold the user's functions.
    MUTE = enum.auto()  # Logging and imports: what it and its callees do has no bearing on the numbers.


_PACKAGES = {
    os.path.dirname(torch.__file__): "torch",
    os.path.dirname(np.__file__): "numpy",
    os.path.dirname(os.path.dirname(__file__)): "nntorch",
}
_STDLIB = sysconfig.get_path("stdlib")

# The longest matching prefix of a module's dotted name decides.
_ROLES = {
    "torch": Role.PLUMBING,
    "torch.ao": Role.LIBRARY,
    "torch.autograd.function": Role.LIBRARY,
    "torch.distributions": Role.LIBRARY,
    "torch.nn": Role.LIBRARY,
    "torch.nn.attention": Role.PLUMBING,
    "torch.utils.checkpoint": Role.LIBRARY,
    "torch._logging": Role.MUTE,
    "nntorch": Role.PLUMBING,
    "nntorch.layers": Role.LIBRARY,
    "nntorch.network": Role.LIBRARY,
    "nntorch.nntrainer": Role.LIBRARY,
    "numpy": Role.PLUMBING,
    "stdlib": Role.LIBRARY,
    **{f"stdlib.{name}": Role.PLUMBING for name in ("abc", "threading", "weakref", "_weakrefset")},
    **{
        f"stdlib.{name}": Role.MUTE
        for name in ("importlib", "inspect", "logging", "re", "traceback", "typing", "warnings", "_py_warnings")
    },
}


@functools.cache
def library_module(filename: str) -> str:
    """The dotted name of a file of torch, numpy, nntorch or the standard library, and "" for anyone else's."""
    if filename.startswith("<frozen "):
        return f"stdlib.{filename.removeprefix('<frozen ').rstrip('>')}"
    for folder, package in [*_PACKAGES.items(), (_STDLIB, "stdlib")]:
        inside = filename.removeprefix(folder)
        if filename.startswith(folder + os.sep) and "-packages" not in inside:
            return package + inside.removesuffix(".py").replace(os.sep, ".")
    return ""


@functools.cache
def role_of(filename: str) -> Role:
    name = library_module(filename)
    while name and name not in _ROLES:
        name = name.rpartition(".")[0]
    return _ROLES.get(name, Role.USER)


def blame(frame: FrameType | None) -> str:
    """The "file:line" of the innermost frame of the user's code from `frame` out to the start of the trace, or ""."""
    while frame is not None:
        filename = frame.f_code.co_filename
        module = library_module(filename)
        if not module:
            return f"{filename}:{frame.f_lineno}"
        if module == "nntorch.guards.verdict":
            break
        frame = frame.f_back
    return ""


def blame_traceback(traceback: TracebackType | None) -> str:
    """The innermost line of the user's code that an exception has passed through."""
    lines = [(frame.f_code.co_filename, number) for frame, number in walk_tb(traceback)]
    return next((f"{filename}:{number}" for filename, number in reversed(lines) if not library_module(filename)), "")


def user_line() -> str:
    """The "file:line" of the user's code that is running now, or "" if the trace has entered none."""
    return blame(sys._getframe(1))


def refusal(where: str, cause: str, remedy: str) -> TraceError:
    """The error for the line `where`, with its source text."""
    filename, _, number = where.rpartition(":")
    source = where and linecache.getline(filename, int(number)).strip()
    head = f"{where}: {cause}" if where else cause[0].upper() + cause[1:]
    return TraceError("\n".join(filter(None, [head, source and f"    {source}", remedy])))
