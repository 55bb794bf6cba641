"""Ordering a call after the GPU work that is queued on its arrays."""

from collections.abc import Sequence

from ..devices.current_streams import LEGACY_STREAM
from ..devices.gpu import Gpu, capture_error
from ..devices.streams import StreamLike, stream_gpu, stream_handle
from .views import Library, View, libraries_of


def follow_libraries(
    libraries: Sequence[Library], gpu: Gpu | None, *, lending: bool = False
) -> int:
    """Return a stream of `gpu` that runs after the work each library has queued on its arrays.

    With no `gpu`, and for work on other GPUs, this blocks. A call that is only `lending` the arrays
    to another library runs nothing itself, so it may be made while a graph is captured.
    """
    if gpu is not None and not lending and gpu.under_capture():
        raise capture_error()
    chosen = 0
    for library in libraries:
        for owner, stream in library.streams():
            if lending and (stream is None or owner.capturing(stream)):
                continue
            if owner is not gpu or stream is None:
                owner.synchronize(stream)
            elif not chosen:
                chosen = stream
            elif stream != chosen:
                owner.order(chosen, stream)
    chosen = chosen or LEGACY_STREAM
    for library in libraries:
        for block in library.blocks():
            for ticket in list(block.pending):
                if gpu and ticket.gpu is gpu and not (lending and gpu.capturing(chosen)):
                    gpu.tickets.follow(chosen, ticket)
                else:
                    ticket.gpu.tickets.wait(ticket)
    return chosen


def follow_demands(libraries: Sequence[Library], gpu: Gpu, stream: int) -> None:
    """Make the caller's stream wait for the streams that the arrays' protocols name."""
    for library in libraries:
        for owner, other in library.demanded_streams(gpu, stream):
            if owner is gpu:
                gpu.order(stream, other)
            else:
                owner.synchronize(other)


def wait_for(views: Sequence[View], stream: StreamLike) -> None:
    """Wait for the work queued on the arrays, for a call that cannot stay on one stream."""
    follow_libraries(libraries_of(views), None)
    if stream is not None and (gpu := stream_gpu(stream, [v.gpu for v in views if v.gpu])):
        gpu.synchronize(stream_handle(stream, gpu))
