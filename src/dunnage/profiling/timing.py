"""Timing the public calls, only while a profile is open.

A wrapper would cost every call some time, and would miss a function that was imported by name.
So each function's code is swapped for a stand-in's, and swapped back when the last profile ends.
"""

import sys
import threading
from collections.abc import Callable
from time import perf_counter
from types import CodeType, FunctionType
from typing import Any

from ..kernel import counters
from ..memory import hide_from_compiler, public_functions, users_frame
from ..routes import Operator

# Gets the file, the line and the name of a call, its seconds, and what it added to the counters.
Listener = Callable[[tuple[str, int, str], float, list[int]], None]

_listeners: list[Listener] = []
_originals: dict[FunctionType, tuple[CodeType, dict[str, Any] | None]] = {}
_lock = threading.Lock()
_thread = threading.local()


def _stand_in(*arguments: Any, _dunnage_timed: Any, **keywords: Any) -> Any:
    # This runs with the globals of the function whose place it takes.
    return _dunnage_timed(arguments, keywords)


def _timed(function: FunctionType) -> Callable[[Any, Any], Any]:
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__, original.__qualname__ = function.__kwdefaults__, function.__qualname__
    own_name = function.__qualname__.removesuffix(".__init__")

    def call(arguments: Any, keywords: Any) -> Any:
        # Public calls make others, which are part of them.
        if getattr(_thread, "inside", False):
            return original(*arguments, **keywords)
        before, start = counters[:], perf_counter()
        try:
            _thread.inside = True
            return original(*arguments, **keywords)
        finally:
            _thread.inside, seconds = False, perf_counter() - start
            added = [now - then for now, then in zip(counters, before, strict=True)]
            name, frame = users_frame(sys._getframe(1))
            place = (frame.f_code.co_filename, frame.f_lineno) if frame else ("(a framework)", 0)
            for listener in tuple(_listeners):
                listener((*place, name or own_name), seconds, added)

    hide_from_compiler(call.__code__)
    return call


def listen(listener: Listener) -> None:
    with _lock:
        _listeners.append(listener)
        hide_from_compiler(_stand_in.__code__)
        # Compilers trace the frameworks' functions, so those are timed where they run.
        for function in (*public_functions, Operator.run):
            _swap(function)  # type: ignore[arg-type]
        public_functions.on_new = _swap


def _swap(function: FunctionType) -> None:
    # Code can only replace code with the same closure.
    own = function.__globals__["__name__"].startswith(__package__)
    if not (own or function in _originals or function.__closure__):
        timed = _timed(function)
        _originals[function] = function.__code__, function.__kwdefaults__
        function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_dunnage_timed": timed}
        function.__code__ = _stand_in.__code__


def stop_listening(listener: Listener) -> None:
    with _lock:
        _listeners.remove(listener)
        while _originals and not _listeners:
            public_functions.on_new = None
            function, original = _originals.popitem()
            function.__code__, function.__kwdefaults__ = original
