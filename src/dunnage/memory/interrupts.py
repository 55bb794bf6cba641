"""Holding Ctrl-C back, for the few steps that must not be cut in two."""

# The module `signal` wraps these in enums, which takes longer than the system call.
import _signal  # type: ignore[import-not-found]
import contextvars
import threading
from types import FrameType
from typing import Any, Self


class uninterrupted:
    """Within this block the program's SIGINT handler still runs, but what it raises is held.

    The block raises that as it ends. An `impatient` one lets a second Ctrl-C through at once.
    """

    __slots__ = ("_handler", "_impatient", "held")

    def __init__(self, *, impatient: bool = False) -> None:
        self._impatient = impatient
        self._handler: Any = None
        self.held: BaseException | None = None

    def __enter__(self) -> Self:
        handler = _signal.getsignal(_signal.SIGINT)
        # Only the main thread runs handlers.
        if callable(handler) and threading.get_ident() == threading.main_thread().ident:
            self._handler = handler
            _signal.signal(_signal.SIGINT, self)
        return self

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self._handler(number, frame)
        except BaseException as error:
            if self.held is not None and self._impatient:
                raise
            self.held = error

    def __exit__(self, *error: object) -> None:
        if self._handler is not None and _signal.getsignal(_signal.SIGINT) is self:
            _signal.signal(_signal.SIGINT, self._handler)
        if self.held is not None:
            raise self.held

    def context_for_tasks(self) -> contextvars.Context:
        """A copy of the current context, in which `heed_interrupt` hears of what is held here."""
        context = contextvars.copy_context()
        context.run(_holder.set, self)
        return context


_holder: contextvars.ContextVar[uninterrupted] = contextvars.ContextVar("holder")


def heed_interrupt() -> None:
    """Within a long task: pass on a Ctrl-C, which Python gives to the main thread alone."""
    holder = _holder.get(None)
    if holder is not None and holder.held is not None:
        raise KeyboardInterrupt
