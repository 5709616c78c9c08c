"""Prints, log records and warnings that show a tensor's value become calls of the plan, so every step makes them."""

import logging
import re
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from nntorch.guards import unwatched, user_line
from nntorch.guards.frames import refusal
from nntorch.guards.values import is_traced
from nntorch.ops.table import Thunks, kernel
from nntorch.program import Call
from nntorch.trace import values
from nntorch.trace.readings import Reading

if TYPE_CHECKING:
    from nntorch.trace.recorder import Recorder

#: Stands in a string for a formatted value, between two characters that Unicode leaves to private use.
_PLACEHOLDER = re.compile("\ue000(\\d+)\ue001")
_LOGGING = ("debug", "info", "warning", "error", "critical", "log")


# It draws nothing, but draws are the calls that keep their order.
@kernel(effect=True, random=lambda call: True)
def say(tensors: list[Tensor], message: Reading) -> Thunks:
    yield partial(message.given, *tensors)


class Messages:
    """Nothing is intercepted until the forward reads a value."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder, self._thread = recorder, threading.get_ident()
        self._texts: list[Reading] = []
        #: The line that formatted each text, until the text is shown.
        self._unshown: dict[int, str] = {}
        self._patches: ExitStack | None = None

    @unwatched
    def listen(self) -> None:
        if self._patches is None:
            self._patches = patches = ExitStack()
            patches.enter_context(patch.object(warnings, "showwarning", partial(self._warn, warnings.showwarning)))
            for name in _LOGGING:
                patches.enter_context(patch.object(logging.Logger, name, self._logging(getattr(logging.Logger, name))))
            for name, redirect in (("stdout", redirect_stdout), ("stderr", redirect_stderr)):
                stream = _Stream(self, name)
                patches.enter_context(redirect(stream))  # type: ignore[type-var]
                patches.callback(stream.end_line)

    @unwatched
    def stop(self, error: BaseException | None) -> None:
        if self._patches is not None:
            self._patches.close()
        if error is not None and (text := self._deferred(lambda *args: args, *error.args)) is not None:
            with values.real_values(self._recorder, text.refs) as tensors:
                error.args = text.given(*tensors)
        if error is None and self._unshown:
            cause = "the forward turns a tensor's value into text that it does not print, log or warn with."
            raise refusal(next(iter(self._unshown.values())), cause, "Return or store the value, and format it later.")

    @unwatched
    def placeholder(self, text: Reading) -> str:
        self._unshown[len(self._texts)] = user_line()
        self._texts.append(text)
        return f"\ue000{len(self._texts) - 1}\ue001"

    @unwatched
    def show(self, function: Callable[..., object], *args: Any) -> bool:
        """Have every step call `function`, if the arguments hold a value from a tensor."""
        message = self._deferred(function, *args) if threading.get_ident() == self._thread else None
        if message is not None:
            origin = self._recorder.scopes.origin()
            self._recorder.emit(Call(say, {"tensors": message.refs, "message": message}, (), origin))
        return message is not None

    def _deferred(self, function: Callable[..., object], *args: Any) -> Reading | None:
        args = tree_map(self._as_reading, args)
        readings = [leaf for leaf in tree_leaves(args) if type(leaf) is Reading]
        if not readings:
            return None

        def call(*_: object) -> object:
            return function(*tree_map(lambda leaf: leaf.current() if type(leaf) is Reading else leaf, args))

        return readings[0].derive(call, *readings[1:], kind=object)

    def _as_reading(self, value: Any) -> Any:
        if is_traced(value):
            return self._recorder.reading(value, Tensor.clone)
        if type(value) is not str or not (numbers := list(map(int, _PLACEHOLDER.findall(value)))):
            return value
        for number in numbers:
            self._unshown.pop(number, None)

        def filled(*texts: str) -> str:
            return _PLACEHOLDER.sub(lambda found: texts[numbers.index(int(found[1]))], value)

        first, *others = (self._texts[number] for number in numbers)
        return first.derive(filled, *others, kind=str)

    def _logging(self, method: Callable[..., None]) -> Callable[..., None]:
        def log(logger: logging.Logger, *args: Any, **options: Any) -> None:
            internal = logger.name.partition(".")[0] == "torch"  # It logs the fake tensors of every op.
            if internal or not self.show(lambda args, options: method(logger, *args, **options), args, options):
                method(logger, *args, **options | {"stacklevel": options.get("stacklevel", 1) + 1})

        return log

    def _warn(self, plain: Callable[..., None], message: Warning, kind: type[Warning], *where: Any) -> None:
        if not self.show(lambda text: warnings.warn_explicit(text, kind, *where[:2]), str(message)):
            plain(message, kind, *where)


class _Stream:
    """`print` writes each argument by itself, so text is gathered up to the end of its line."""

    def __init__(self, messages: Messages, name: str) -> None:
        self._messages, self._name, self._plain, self._line = messages, name, getattr(sys, name), ""

    def write(self, text: str) -> int:
        self._line += text
        if text.endswith("\n"):
            self.end_line()
        return len(text)

    def end_line(self) -> None:
        line, self._line = self._line, ""
        if not self._messages.show(partial(_write, self._name), line):
            self._plain.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)


def _write(stream: str, text: str) -> None:
    getattr(sys, stream).write(text)
