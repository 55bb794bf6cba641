"""A schedule bound to the addresses of some fields."""

from collections.abc import Callable
from typing import Any

from ..layout import Move, Run
from ..memory import Gpu, Library, StreamLike, View, device_view, host_view, is_pinned
from ..packing import Batch, BlockingCall
from .links import Outgoing
from .schedule import CACHED_BYTES, Schedule

# A message shorter than this is not worth a second step.
_STREAMED = 2048

Step = Callable[[list[Library], StreamLike], None]


class Binding:
    """A schedule on fields at known addresses. It keeps no field alive."""

    def __init__(self, schedule: Schedule, views: list[View], rank: int) -> None:
        self.schedule = schedule
        self.views = [view.bare() for view in views]
        gpus = {view.gpu for view in views}
        self.gpu: Gpu | None = min(filter(None, gpus), key=lambda gpu: gpu.simulated, default=None)
        self._spares: dict[int, View] = {}
        self.one_place = len(gpus) <= 1
        self.local = self.new_buffer(schedule.sent[rank])
        # By parity, and by the headers that came. They hold only while the links' buffers stay.
        self.departures: dict[int, tuple[Step, list[Outgoing], list[Any]]] = {}
        self.arrivals: dict[bytes, list[Step]] = {}

    def new_buffer(self, nbytes: int) -> View:
        if self.gpu is not None and self.one_place:
            return device_view(nbytes, self.gpu)
        return host_view(nbytes, [], self.gpu)

    def packer(self, payloads: list[View]) -> Step:
        """The step that fills these messages."""
        on_host = self.gpu is None
        small = [
            n for n, p in enumerate(payloads) if on_host and _STREAMED <= p.shape[0] <= CACHED_BYTES
        ]
        buffers = list(payloads)
        for n in small:
            buffers[n] = self._spares.setdefault(n, host_view(payloads[n].shape[0], []))
        gather = BlockingCall(self.schedule.first, [*self.views, *buffers, self.local]).run
        if not small:
            return gather
        moves = [
            Move(0, 0, (), (Run(0, 0, payloads[n].shape[0]),), n, len(buffers) + n) for n in small
        ]
        send_off = BlockingCall(Batch(moves, range(2 * len(buffers))), buffers + payloads).run

        def pack(libraries: list[Library], stream: StreamLike) -> None:
            gather(libraries, stream)
            send_off([], None)

        return pack

    def reaches(self, buffer: View) -> bool:
        """Whether all the fields' processors can read a buffer where it is."""
        if buffer.gpu is not None:
            return self.one_place and buffer.gpu is self.gpu
        return self.gpu is None or not buffer.shape[0] or is_pinned(*buffer.bounds(), self.gpu)
