"""Follows a run line by line, tells the State what each line is about to touch, and stops forbidden calls."""

import datetime
import functools
import gc
import importlib.util
import os
import random
import sys
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, ParamSpec, TypeVar

import torch

from nntorch.errors import TraceError
from nntorch.guards.bytecode import UNKNOWN, Line, Listing, evaluate
from nntorch.guards.facts import Fact
from nntorch.guards.frames import Role, blame, library_module, refusal, role_of
from nntorch.guards.state import State

P = ParamSpec("P")
T = TypeVar("T")

RANDOM = (
    "the forward draws Python's or numpy's random numbers, and a plan would repeat one draw for ever.",
    "Draw with torch (torch.rand, torch.randint), or draw outside the step and pass the result in as a tensor.",
)
_CLOCK = (
    "the forward reads the clock, and a plan would repeat one reading for ever.",
    "Read it outside the step, and pass it in as a tensor if the model needs it.",
)
_SEED = (
    "the forward sets the state of torch's random generator, which a plan would not repeat.",
    "Seed the generator outside the step.",
)
_CHECKPOINT = (
    "torch.utils.checkpoint rewinds the random generator, which a plan would not repeat.",
    "Turn gradient checkpointing off and give a budget: the plan then recomputes what it must.",
)
_ITERATOR_REMEDY = "Take the next item outside the step and pass it in as an argument."
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "thread_time", "clock_gettime")
_FORBIDDEN: dict[Any, tuple[str, str]] = {
    **{getattr(time, name + unit, None): _CLOCK for name in _CLOCKS for unit in ("", "_ns")},
    **dict.fromkeys([time.localtime, time.gmtime, time.ctime, time.strftime], _CLOCK),
    os.urandom: RANDOM,
}
_REFLECTIVE = (getattr, hasattr, setattr, delattr)
_GETTERS, _SETTERS = {"__getattribute__", "__getattr__"}, {"__setattr__", "__delattr__"}
# The State knows beforehand what these read. Following them would take in the tracer's own temporary hooks.
_CALL = torch.nn.Module._call_impl.__code__
_KNOWN = {id(code) for code in (torch.nn.Module.__getattr__.__code__, _CALL, *_CALL.co_consts)}


_builtin = threading.local()


def called_builtin() -> object:
    """The built-in function that a line of the forward is inside of, if it is inside one."""
    return getattr(_builtin, "function", None)


def unwatched(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` at full speed and unseen. For the tracer's own work, which calls no code of the user's."""

    @functools.wraps(function)
    def paused(*args: P.args, **kwargs: P.kwargs) -> T:
        tracer, profiler = sys.gettrace(), sys.getprofile()
        if not isinstance(getattr(profiler, "__self__", None), Observer):
            return function(*args, **kwargs)
        sys.setprofile(None)
        sys.settrace(None)
        try:
            return function(*args, **kwargs)
        finally:
            sys.settrace(tracer)
            sys.setprofile(profiler)

    return paused


class Observer:
    """Follows everything that the function `tracer` calls, but not that function's own lines.

    `suspects` are facts known to change in the run; `lines` gets the user's line that changed each.
    """

    def __init__(self, state: State, tracer: Callable[[], object], suspects: Sequence[Fact] = ()) -> None:
        self.state = state
        self._skipped = {id(getattr(tracer, "__code__", None)), *_KNOWN}
        self.lines: dict[Hashable, str] = {}
        self.where = ""
        self._suspects = list(suspects)
        self._listings: dict[int, Listing] = {}
        self._passed: set[int] = set()
        self._imports: set[str] = set()
        self._muted_by: FrameType | None = None
        self._unmute_on: tuple[str, ...] = ()
        self._error: TraceError | None = None

    def observe(self, run: Callable[[], T]) -> T:
        tracer, profiler, on_call = sys.gettrace(), sys.getprofile(), self._on_call
        # On a GPU, autograd would otherwise run hooks and custom backwards on a thread that is not followed.
        with torch.autograd.set_multithreading_enabled(False), _without_collection():
            sys.settrace(on_call)
            sys.setprofile(self._on_profile)
            try:
                result = run()
                followed = sys.gettrace() == on_call
            except Exception:
                if self._error is None:
                    raise
            finally:
                sys.setprofile(None)
                sys.settrace(tracer)
                if profiler is None or callable(profiler):
                    sys.setprofile(profiler)
                else:
                    profiler.enable()  # cProfile's hook is not a Python callable.
        if self._error is not None:  # Also where the forward caught it.
            raise self._error
        if not followed:
            raise TraceError("A debugger took over during the trace. Debug the model by calling it directly.")
        self._poll(None)
        return result

    def _refuse(self, frame: FrameType | None, cause: str, remedy: str) -> None:
        self._error = self._error or refusal(blame(frame), cause, remedy)
        raise self._error

    def _on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        code = frame.f_code
        if id(code) in self._passed or self._muted_by is not None:
            return None
        role = role_of(code.co_filename)
        if role is Role.MUTE or (code.co_name == "__torch_dispatch__" and role is not Role.USER):
            self._muted_by, self._unmute_on = frame, ("return",)
            return None
        if role is Role.LIBRARY and not self._serves_the_model(frame):
            return None
        self.state.run(code)
        if role is Role.PLUMBING or id(code) in self._skipped:
            self._passed.add(id(code))  # The State keeps the code alive, so its id stays its own.
            return None
        if id(frame) in self.state.iterators:
            self._refuse_iterator(frame.f_back, id(frame))
        self.state.use([code.co_name])
        return self._on_line(frame, "line", None)

    def _serves_the_model(self, frame: FrameType) -> bool:
        """False for the standard library where torch or the tracer calls it for ends of their own."""
        if not library_module(frame.f_code.co_filename).startswith("stdlib"):
            return True
        return frame.f_back is not None and frame.f_back.f_trace is not None

    def _listing(self, code: CodeType) -> Listing:
        if id(code) not in self._listings:
            self._listings[id(code)] = Listing(code)
        return self._listings[id(code)]

    def _on_line(self, frame: FrameType, event: str, arg: object) -> Any:
        if self._suspects:
            self._poll(frame)
        if event == "line":
            listing = self._listing(frame.f_code)
            line = listing.lines.get(frame.f_lineno) or self._first_time(listing.read_line(frame.f_lineno), frame)
            self._reflect(line, frame)
            if self._imports:
                self._visit_imports()
            if self.state.iterators:
                self._check_iterators(line, frame)
        return self._on_line

    def _first_time(self, line: Line, frame: FrameType) -> Line:
        names = line.global_loads
        if library_module(frame.f_code.co_filename):
            names = names & frame.f_globals.keys()  # Nobody shadows a builtin inside torch.
        self.state.use_globals(frame.f_globals, names, line.global_stores)
        self.state.use(line.loads, line.stores, line.reads)
        package = frame.f_globals.get("__package__")
        self._imports.update(importlib.util.resolve_name(name, package) for name in line.imports)
        return line

    def _visit_imports(self) -> None:
        for name in self._imports & sys.modules.keys():
            self._imports.remove(name)
            for reached in (name, name.partition(".")[0]):
                self.state.visit(sys.modules[reached], reached)

    def _reflect(self, line: Line, frame: FrameType) -> None:
        # Calls to the likes of `object.__getattribute__` raise no profile event, so any string at hand may be a name.
        if not _GETTERS.isdisjoint(line.loads):
            self.state.use(_strings(frame))
        if not _SETTERS.isdisjoint(line.loads):
            self.state.use((), _strings(frame))
        if line.exposed and not _is_torch(frame):
            for expression in line.exposed:
                self._expose(evaluate(expression, frame))

    def _expose(self, owner: object) -> None:
        if owner is UNKNOWN:
            self.state.expose_instances()
        else:
            self.state.expose(owner)

    def _check_iterators(self, line: Line, frame: FrameType) -> None:
        """Stop before the line runs, since an iterator cannot be wound back."""
        for path in line.paths:
            value = evaluate(path, frame)
            inside = "next" in line.global_loads and type(value) in (list, tuple, dict)
            for item in (value.values() if type(value) is dict else value) if inside else [value]:
                if id(item) in self.state.iterators:
                    self._refuse_iterator(frame, id(item))

    def _refuse_iterator(self, frame: FrameType | None, key: int) -> None:
        cause = f"the forward advances {self.state.iterators[key]}, which a plan would not repeat."
        self._refuse(frame, cause, _ITERATOR_REMEDY)

    def _poll(self, frame: FrameType | None) -> None:
        for fact in [fact for fact in self._suspects if not fact.holds()]:
            self._suspects.remove(fact)
            self.lines[fact.address] = self.where
        self.where = blame(frame)

    def _on_profile(self, frame: FrameType, event: str, arg: Any) -> None:
        # This runs for every call and return, most of them in torch's plumbing, so it leaves early.
        if self._muted_by is not None:
            if frame is self._muted_by and event in self._unmute_on:
                self._muted_by = None
        elif event == "c_call" and (frame.f_trace is not None or type(arg.__self__) is torch.Generator):
            _builtin.function = arg
            self._on_builtin(frame, arg)
        elif event in ("c_return", "c_exception") and frame.f_trace is not None:
            _builtin.function = None

    def _on_builtin(self, frame: FrameType, function: Any) -> None:
        receiver = function.__self__
        if type(receiver) is torch.Generator:
            if function.__name__ in ("manual_seed", "seed", "set_state", "set_offset", "graphsafe_set_state"):
                self._refuse(frame, *(_CHECKPOINT if _inside_checkpoint(frame) else _SEED))
        elif function is print or function is warnings.warn:
            self._muted_by, self._unmute_on = frame, ("c_return", "c_exception")
        elif isinstance(receiver, random.Random):
            if function.__name__ != "getstate":
                self._refuse(frame, *RANDOM)
        elif isinstance(receiver, type) and issubclass(receiver, datetime.date):
            if function.__name__ in ("now", "utcnow", "today"):
                self._refuse(frame, *_CLOCK)
        elif function in _FORBIDDEN:
            self._refuse(frame, *_FORBIDDEN[function])
        elif function is globals:
            self.state.expose(frame.f_globals)
        elif function is vars or function is dir or function in _REFLECTIVE:
            owner, name, *_ = [*self._listing(frame.f_code).arguments(frame), UNKNOWN, UNKNOWN]
            if isinstance(name, str):
                self.state.use([name])
            elif not _is_torch(frame):
                self._expose(owner)


@contextmanager
def _without_collection() -> Iterator[None]:
    """The collector's callbacks, and the `__del__` of unrelated garbage, would pass for a part of the forward."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _strings(frame: FrameType) -> list[str]:
    return [value for value in frame.f_locals.values() if type(value) is str]


def _is_torch(frame: FrameType) -> bool:
    """torch computes only the names of weights, buffers and children, and those are always followed."""
    return library_module(frame.f_code.co_filename).startswith("torch")


def _inside_checkpoint(frame: FrameType | None) -> bool:
    while frame is not None and library_module(frame.f_code.co_filename) != "torch.utils.checkpoint":
        frame = frame.f_back
    return frame is not None
