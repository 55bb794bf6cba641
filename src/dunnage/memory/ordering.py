"""Putting a call after the work that its arrays are waiting for."""

from collections.abc import Sequence

from .gpu import LEGACY_STREAM, Gpu
from .views import Library


def follow_libraries(libraries: Sequence[Library], gpu: Gpu | None) -> int:
    """A stream of `gpu` that is behind the work that each library has queued on its arrays.

    With no `gpu`, and for the work on other GPUs, this waits.
    """
    chosen = 0
    for library in libraries:
        for owner, stream in library.streams():
            if owner is not gpu:
                owner.synchronize(stream)
            elif not chosen:
                chosen = stream
            elif stream != chosen:
                owner.order(chosen, stream)
    chosen = chosen or LEGACY_STREAM
    for library in libraries:
        for block in library.blocks():
            for ticket in list(block.pending):
                if ticket.gpu is gpu:
                    ticket.gpu.tickets.follow(chosen, ticket)
                else:
                    ticket.gpu.tickets.follow(LEGACY_STREAM, ticket)
                    ticket.gpu.synchronize(LEGACY_STREAM)
    return chosen


def follow_demands(libraries: Sequence[Library], gpu: Gpu, stream: int) -> None:
    """Put a caller's stream behind the work that the arrays' protocols say it must follow."""
    for library in libraries:
        for owner, other in library.demanded_streams(gpu, stream):
            if owner is gpu:
                gpu.order(stream, other)
            else:
                owner.synchronize(other)
