"""Putting Ctrl-C off until a command reaches a good place to stop."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferred_stop() -> Iterator[Callable[[], int]]:
    """Yields a function that returns the signal received, or 0. A second Ctrl-C stops at once."""
    came = [0]

    def note(number: int, frame: Any) -> None:
        if came[0] == number == signal.SIGINT:
            raise KeyboardInterrupt
        came[0] = came[0] or number

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield lambda: came[0]
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
