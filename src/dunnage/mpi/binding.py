"""A schedule bound to the structure of some fields."""

from collections.abc import Callable, Sequence
from typing import Any

from ..layout import Move, Run
from ..memory import Gpu, StreamLike, View, device_view, host_view, is_pinned
from ..packing import Batch, Binding, Found
from .links import Outgoing
from .schedule import CACHED_BYTES, Schedule

# A message shorter than this is not worth a second step.
_STREAMED = 2048

# Takes the fields, what `identify` found of them, a stream, and whether to wait for that.
Step = Callable[[Sequence[Any], Found, StreamLike, bool], object]


class BoundSchedule:
    """A schedule for any fields of one structure. It keeps no field alive."""

    def __init__(self, schedule: Schedule, views: Sequence[View], rank: int) -> None:
        self.schedule = schedule
        self.views = [
            View(None, v.address, v.shape, v.strides, v.dtype, False, v.gpu, v.library)
            for v in views
        ]
        gpus = {view.gpu for view in views}
        self.gpu: Gpu | None = min(filter(None, gpus), key=lambda gpu: gpu.simulated, default=None)
        self._spares: dict[int, View] = {}
        # Whether packing cannot fail.
        self.plain = self.gpu is None and not any(view.library for view in views)
        self.one_place = len(gpus) <= 1
        self.local = self.new_buffer(schedule.sent[rank])
        # By parity, and by the headers that came. They hold only while the links' buffers stay.
        self.departures: dict[int, tuple[Step, list[Outgoing], list[Any]]] = {}
        self.arrivals: dict[bytes, list[Step]] = {}

    def new_buffer(self, nbytes: int) -> View:
        if self.gpu is not None and self.one_place:
            return device_view(nbytes, self.gpu)
        return host_view(nbytes, [], self.gpu)

    def step(self, batch: Batch, messages: list[View]) -> Step:
        buffers = [buffer.bare() for buffer in (*messages, self.local)]
        return Binding(batch, self.views, range(len(self.views)), buffers).run

    def packer(self, payloads: list[View]) -> Step:
        """The step that fills these messages."""
        on_host = self.gpu is None
        small = [
            n for n, p in enumerate(payloads) if on_host and _STREAMED <= p.shape[0] <= CACHED_BYTES
        ]
        buffers = list(payloads)
        for n in small:
            buffers[n] = self._spares.setdefault(n, host_view(payloads[n].shape[0], []))
        gather = self.step(self.schedule.first, buffers)
        if not small:
            return gather
        moves = [
            Move(0, 0, (), (Run(0, 0, payloads[n].shape[0]),), n, len(buffers) + n) for n in small
        ]
        send_off = Binding(Batch(moves, range(2 * len(buffers))), [], [], buffers + payloads).run

        def pack(fields: Sequence[Any], found: Found, stream: StreamLike, wait: bool) -> None:
            gather(fields, found, stream, wait)
            send_off((), (None, b"", None), None)

        return pack

    def reaches(self, buffer: View) -> bool:
        """Whether all the fields' processors can read a buffer where it is."""
        if buffer.gpu is not None:
            return self.one_place and buffer.gpu is self.gpu
        return self.gpu is None or not buffer.shape[0] or is_pinned(*buffer.bounds(), self.gpu)
