"""A plan's launches for the message buffers that it has met, so that a repeated call is quick."""

import weakref
from typing import Any

from ..memory import (
    Gpu,
    Library,
    StreamLike,
    View,
    begin_write,
    host_view,
    is_pinned,
    stream_handle,
    view_of,
)
from .calls import Call, main_gpu
from .transfers import OVERFLOW, Transfer
from .watching import Watch

_MOST_CALLS = 16

Span = tuple[int, int]


class Overflow:
    """The flag that queued range checks set."""

    view: View | None = None

    def check(self) -> None:
        if self.view is not None and self.view.as_numpy()[0]:
            error = OverflowError(
                f"{OVERFLOW}; a message packed on a stream by this plan is invalid"
            )
            self.view.as_numpy()[0] = 0
            raise error


class _Bound:
    """Calls with their arrays. It lives only while work that it queued is remembered."""

    __slots__ = (
        "__weakref__",
        "calls",
        "keep",
        "libraries",
        "own",
        "plain",
        "read",
        "watched",
        "written",
    )

    def __init__(
        self,
        calls: list[Call],
        keep: object,
        own: list[Library],
        others: list[Library],
        unpacking: bool,
    ) -> None:
        self.calls, self.keep, self.own = calls, keep, own
        self.written, self.read = (others, own) if unpacking else (own, others)
        self.libraries = own + others
        self.plain = calls[-1].can_queue and not any(library.demanding for library in own + others)
        self.watched = [library for library in self.written if library.watchful]


class Launcher:
    """Runs a transfer that involves a GPU, where the general path has nothing to add."""

    def __init__(self, transfer: Transfer, overflow: Overflow) -> None:
        self.transfer = transfer
        self.gpu: Gpu | None = main_gpu(transfer.views, None)
        self.watch = Watch(transfer.views)
        self._overflow = overflow
        self._calls: dict[object, list[Call]] = {}
        self._queued: dict[object, weakref.ref[_Bound]] = {}

    def launch(self, message: Any, unpacking: bool, stream: StreamLike, span: Span | None) -> bool:
        """Move a span of the message, or all of it. False means that nothing was done."""
        if self.gpu is None and stream is None:
            return False
        # While a binding lives it holds the message, so the id cannot be another object's.
        name = (id(message), unpacking, span)
        known = self._queued.get(name) if stream is not None else None
        bound = None if known is None else known()
        if bound is None or bound.own[0].changed(message):
            bound = self._bind(message, unpacking, stream, span)
            if bound is None:
                return False
            if stream is not None and bound.own and self.gpu is not None:
                if len(self._queued) >= _MOST_CALLS:
                    self._queued.clear()
                self._queued[name] = weakref.ref(bound)
        if not bound.plain or stream is None:
            for call in bound.calls:
                call.run(bound, bound.written, bound.read, stream)
            return True
        if bound.watched:
            begin_write(bound.watched)
        for call in bound.calls:
            call.queue(bound, bound.libraries, stream_handle(stream, call.gpu))
        return True

    def _bind(
        self, message: Any, unpacking: bool, stream: StreamLike, span: Span | None
    ) -> _Bound | None:
        buffer = view_of(message)
        gpu = self.gpu or main_gpu([buffer], stream)
        if gpu is None:
            return None
        where = buffer.gpu or is_pinned(*buffer.bounds(), gpu)
        geometry = (buffer.address, buffer.shape, buffer.strides, buffer.dtype, buffer.readonly)
        key = (unpacking, span, stream is None, gpu, where, geometry)
        calls = self._calls.get(key)
        if calls is None:
            calls = self._prepare(buffer, unpacking, stream, span)
            if len(self._calls) >= _MOST_CALLS:
                self._calls.clear()
            self._calls[key] = calls
        if not calls:
            return None
        own = [buffer.library([buffer])] if buffer.library else []
        keep = (self.transfer, message, buffer)
        return _Bound(calls, keep, own, self.transfer.libraries, unpacking)

    def _prepare(
        self, buffer: View, unpacking: bool, stream: StreamLike, span: Span | None
    ) -> list[Call]:
        transfer = self.transfer
        start, stop = span or (0, transfer.message.nbytes)
        batch = transfer.message.part(start, stop, unpacking)
        transfer.check_buffer(buffer, stop - start, "the message" if unpacking else "out")
        if unpacking:
            transfer.check_writable()
        views = [buffer, *transfer.views]
        gpu, gpus = main_gpu(views, stream), {view.gpu for view in views} - {None}
        # Only the general path asks anew whose a stream is, and if a host array may be written.
        if gpu is None or len(gpus) > 1 or transfer.meets(buffer, stop - start):
            return []
        if unpacking and any(view.gpu is None for view in transfer.views):
            return []
        call = Call(batch, views, gpu, stream is not None)
        if batch.range_check is None:
            return [call]
        if stream is None or not call.can_queue:
            return []
        fresh = host_view(1, views, gpu)
        fresh.as_numpy()[0] = 0
        flag = vars(self._overflow).setdefault("view", fresh)
        check = Call(batch.range_check, [flag, *transfer.views], gpu, True)
        check.tables = (check.tables, flag)
        return [check, call]
