"""Requests that nobody waits for, and the memory that they keep alive."""

from typing import Any

from .library import mpi

_requests: list[tuple[Any, object, bool]] = []


def linger(request: Any, keep: object, *, receiving: bool = False) -> None:
    _requests.append((request, keep, receiving))


def collect() -> None:
    """Let go of what has finished."""
    for _ in range(len(_requests)):
        entry = _requests.pop(0)
        if not entry[0].Test():
            _requests.append(entry)


def give_up() -> None:
    """At exit: MPI still finishes the sends, for which the memory stays."""
    if _requests and not mpi().Is_finalized():
        collect()
        for request, _, receiving in _requests:
            if receiving:
                request.Cancel()
            request.Free()


def forget() -> None:
    _requests.clear()
