"""Timing the public calls, only while a profile is open.

A wrapper would cost every call some time, and would miss a function that was imported by name.
So each function's code is swapped for a stand-in's, and swapped back when the last profile ends.
"""

import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import perf_counter
from types import CodeType, FunctionType
from typing import Any

from ..kernel import counters
from ..memory import hide_from_compiler, public_functions, users_frame
from ..routes import Operator

# Gets the file, the line and the name of a call, its seconds, and what it added to the counters.
Listener = Callable[[tuple[str, int, str], float, list[int]], None]

listeners: list[Listener] = []
# Callbacks that run deferred work, so that it is counted in the profile that asked for it.
before_counting: list[Callable[[], object]] = []
_originals: dict[FunctionType, tuple[CodeType, dict[str, Any] | None]] = {}
_lock = threading.Lock()
_thread = threading.local()


def users_line(name: str) -> tuple[str, int, str]:
    """The user's file and line in this thread, and the public call made there, or else `name`."""
    call, frame = users_frame(sys._getframe(1))
    place = (frame.f_code.co_filename, frame.f_lineno) if frame else ("(a framework)", 0)
    return *place, call or name


def _notify(place: tuple[str, int, str], seconds: float, added: list[int]) -> None:
    for listener in tuple(listeners):
        listener(place, seconds, added)


@contextmanager
def timed(place: tuple[str, int, str], *, inner: bool = False) -> Iterator[None]:
    """Charge a block's work to a source line, unless it runs inside a call that is being timed.

    An `inner` block does work that another line asked for. It is always charged to its own line,
    and is subtracted from the enclosing call.
    """
    outer: list[float] | None = getattr(_thread, "start", None)
    if outer is not None and not inner:
        yield
        return
    start = [perf_counter(), *counters]
    before = start[:]
    try:
        _thread.start = start
        yield
    finally:
        _thread.start, end = outer, [perf_counter(), *counters]
        seconds, *added = map(operator.sub, end, start)
        if outer is not None:
            outer[:] = map(operator.add, outer, map(operator.sub, end, before))
        _notify(place, seconds, added)


def profiled(name: str) -> AbstractContextManager[None]:
    """`timed`, for the user's line, if a profile is open."""
    return timed(users_line(name)) if listeners else nullcontext()


def _stand_in(*arguments: Any, _dunnage_timed: Any, **keywords: Any) -> Any:
    # This runs with the globals of the function whose place it takes.
    return _dunnage_timed(arguments, keywords)


def _timed(function: FunctionType) -> Callable[[Any, Any], Any]:
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__, original.__qualname__ = function.__kwdefaults__, function.__qualname__
    own_name = function.__qualname__.removesuffix(".__init__")

    def call(arguments: Any, keywords: Any) -> Any:
        with timed(users_line(own_name)):
            return original(*arguments, **keywords)

    hide_from_compiler(call.__code__)
    return call


def listen(listener: Listener) -> None:
    with _lock:
        listeners.append(listener)
        hide_from_compiler(_stand_in.__code__)
        # The frameworks' compilers trace our wrappers away, so time Operator.run in their place.
        for function in (*public_functions, Operator.run):
            _swap(function)  # type: ignore[arg-type]
        public_functions.on_new = _swap


def _swap(function: FunctionType) -> None:
    # A function's code can only be replaced by code with as many free variables.
    own = function.__globals__["__name__"].startswith(__package__)
    if not (own or function in _originals or function.__closure__):
        call = _timed(function)
        _originals[function] = function.__code__, function.__kwdefaults__
        function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_dunnage_timed": call}
        function.__code__ = _stand_in.__code__


def stop_listening(listener: Listener) -> None:
    with _lock:
        listeners.remove(listener)
        while _originals and not listeners:
            public_functions.on_new = None
            function, original = _originals.popitem()
            function.__code__, function.__kwdefaults__ = original
