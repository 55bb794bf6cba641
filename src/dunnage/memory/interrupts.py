"""Holding back what signal handlers raise, for the few steps that must not be cut in two."""

# The module `signal` wraps these in enums, which takes longer than the system call.
import _signal  # type: ignore[import-not-found]
import contextvars
import threading
from inspect import CO_VARARGS
from itertools import pairwise
from traceback import walk_tb
from types import FrameType
from typing import Any, Self

_SIGNALS = tuple(sorted(_signal.valid_signals()))
# All signals' handlers as they last were, and those of them that are Python's to call.
_known: tuple[tuple[Any, ...], dict[int, Any]] = ((), {})


def _handlers() -> dict[int, Any]:
    global _known
    now = tuple(map(_signal.getsignal, _SIGNALS))
    if now != _known[0]:
        _known = now, {n: each for n, each in zip(_SIGNALS, now, strict=True) if callable(each)}
    return _known[1]


class uninterrupted:
    """Within this block the program's signal handlers still run, but what they raise is held.

    The block raises that as it ends. An `impatient` one lets a second signal through at once.
    A `deferring` one also puts the handlers themselves off until then.
    """

    __slots__ = ("_deferred", "_handlers", "_impatient", "held")

    def __init__(self, *, impatient: bool = False, deferring: bool = False) -> None:
        self._deferred: dict[int, FrameType | None] | None = {} if deferring else None
        self._impatient = impatient
        self._handlers: dict[int, Any] = {}
        self.held: BaseException | None = None

    def __enter__(self) -> Self:
        # Only the main thread runs handlers.
        if threading.get_ident() == threading.main_thread().ident:
            self._handlers = _handlers()
            try:
                for number in self._handlers:
                    _signal.signal(number, self)
            except BaseException:
                # From a handler that had yet to be replaced.
                self._restore()
                raise
        return self

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._deferred is not None:
            if self._impatient and number == _signal.SIGINT and number in self._deferred:
                self._handlers[number](number, self._deferred.pop(number))
            self._deferred[number] = frame
            return
        try:
            self._handlers[number](number, frame)
        except BaseException as error:
            if self.held is not None and self._impatient:
                raise
            self.held = error

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) is self:
                _signal.signal(number, handler)

    def __exit__(self, *error: object) -> None:
        try:
            self._restore()
        except BaseException:
            # From a handler that was already back.
            self._restore()
            raise
        while self._deferred:
            number, frame = self._deferred.popitem()
            self._handlers[number](number, frame)
        if self.held is not None:
            raise self.held

    def context_for_tasks(self) -> contextvars.Context:
        """A copy of the current context, in which `heed_interrupt` hears of what is held here."""
        context = contextvars.copy_context()
        context.run(_holder.set, self)
        return context


_holder: contextvars.ContextVar[uninterrupted] = contextvars.ContextVar("holder")


def heed_interrupt() -> None:
    """Within a long task: pass on an interrupt, which Python gives to the main thread alone."""
    holder = _holder.get(None)
    if holder is not None and holder.held is not None:
        raise KeyboardInterrupt


def is_interrupt(error: BaseException) -> bool:
    """Whether it came from outside the call, and so could have come at any point of it.

    A signal handler may raise any type. It is known by its argument: the frame that it interrupts.
    """
    if not isinstance(error, Exception):
        return True
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return any(
        inner.f_code is uninterrupted.__call__.__code__ or _is_given(inner, outer)
        for outer, inner in pairwise(frames)
    )


def _is_given(callee: FrameType, frame: FrameType) -> bool:
    code = callee.f_code
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & CO_VARARGS)
    values = list(map(callee.f_locals.get, code.co_varnames[:count]))
    values += [each for value in values if type(value) is tuple for each in value[:3]]
    return any(value is frame for value in values)


def pass_interrupt(error: BaseException) -> None:
    """For code that catches errors in order to try another way, which would swallow this one."""
    if is_interrupt(error):
        raise error
