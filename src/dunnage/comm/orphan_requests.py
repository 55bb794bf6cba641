"""Requests that nobody waits for, and the memory that they keep alive."""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import NamedTuple

from .wires import Request, Wire


class _Orphan(NamedTuple):
    wire: Wire
    request: Request
    keep: object
    receiving: bool
    then: Callable[[], object] | None


_orphans: list[_Orphan] = []
_later: list[Callable[[], object]] = []
# No two threads may test one request at once.
_lock = threading.RLock()


def adopt(
    wire: Wire,
    request: Request,
    keep: object,
    *,
    receiving: bool = False,
    then: Callable[[], object] | None = None,
) -> None:
    with _lock:
        _orphans.append(_Orphan(wire, request, keep, receiving, then))


def later(action: Callable[[], object]) -> None:
    """Defer an action to `collect`. The garbage collector may run on any thread at any time."""
    _later.append(action)


def keep_for_good(thing: object) -> None:
    """Never free it. MPI may use memory until it shuts down, after Python has cleared modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def collect() -> None:
    """Run the deferred actions, and release the requests that have finished."""
    while _later:
        with _lock:
            for action in _later[-1:]:
                _later.remove(action)
                action()
    if not _orphans:
        return
    with _lock:
        for at in reversed(range(len(_orphans))):
            orphan = _orphans[at]
            if orphan.wire.ended(orphan.request):
                if orphan.then is not None:
                    orphan.then()
                del _orphans[at]


def give_up() -> None:
    """Give up all requests at exit. Their memory is kept, since sends may still go out."""
    with _lock:
        while _orphans:
            keep_for_good(orphan := _orphans.pop())
            orphan.wire.give_up(orphan.request, orphan.receiving)


def _forget() -> None:
    global _lock
    _lock = threading.RLock()
    _orphans.clear()
    _later.clear()


os.register_at_fork(after_in_child=_forget)
