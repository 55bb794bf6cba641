"""Delaying the exceptions of signal handlers during the few steps that must not be interrupted."""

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
# Every signal's handler at the last look, and the ones among them that are Python callables.
_known: tuple[tuple[Any, ...], dict[int, Any]] = ((), {})


def _handlers() -> dict[int, Any]:
    global _known
    now = tuple(map(_signal.getsignal, _SIGNALS))
    if now != _known[0]:
        _known = now, {n: each for n, each in zip(_SIGNALS, now, strict=True) if callable(each)}
    return _known[1]


class uninterrupted:
    """Within this block, signal handlers still run, but their exceptions are raised at its end.

    With `impatient`, a second signal raises at once. With `deferring`, the handlers themselves also
    wait until the end.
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
                # Raised by a handler that had not been replaced yet.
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
            # Raised by a handler that had already been restored.
            self._restore()
            raise
        while self._deferred:
            number, frame = self._deferred.popitem()
            self._handlers[number](number, frame)
        if self.held is not None:
            raise self.held

    def context_for_tasks(self) -> contextvars.Context:
        """A copy of the current context, in which `heed_interrupt` sees this block's exception."""
        context = contextvars.copy_context()
        context.run(_holder.set, self)
        return context


_holder: contextvars.ContextVar[uninterrupted] = contextvars.ContextVar("holder")


def heed_interrupt() -> None:
    """Stop a long task on a worker thread if the main thread has been interrupted."""
    holder = _holder.get(None)
    if holder is not None and holder.held is not None:
        raise KeyboardInterrupt


def is_interrupt(error: BaseException) -> bool:
    """Whether an exception came from outside the call, and so could have struck anywhere in it.

    A signal handler may raise any type, so we recognise the handler by its argument: the frame that
    it interrupted.
    """
    if not isinstance(error, Exception):
        return True
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return any(
        inner.f_code is uninterrupted.__call__.__code__ or _has_frame_argument(inner, outer)
        for outer, inner in pairwise(frames)
    )


def _has_frame_argument(callee: FrameType, frame: FrameType) -> bool:
    code = callee.f_code
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & CO_VARARGS)
    values = list(map(callee.f_locals.get, code.co_varnames[:count]))
    values += [each for value in values if type(value) is tuple for each in value[:3]]
    return any(value is frame for value in values)


def pass_interrupt(error: BaseException) -> None:
    """Raise `error` again if it is an interrupt. For code that catches errors to fall back."""
    if is_interrupt(error):
        raise error
