"""Schedules bound to the structure of some fields, and the memory of those that were met."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from ...layout import Move, Run, first_meeting, sets_meet
from ...memory import Gpu, StreamLike, View, bytes_in, device_view, host_view, is_pinned, view_of
from ...packing import (
    Batch,
    Binding,
    Identified,
    Rounds,
    copy_bytes,
    identify,
    put_bounded,
    structure_of,
)
from ..boundaries import Boundary
from ..fields import Form, describe, unwrapped
from .engine import Cargo, Loaded, Step
from .schedule import BUFFERED, CACHED_BYTES, Operation, Schedule, Scheduler

# A message shorter than this is not worth a second step.
_STREAMED = 2048
_MOST_REMEMBERED = 64


class BoundSchedule(Cargo):
    """A schedule for any fields of one structure. It keeps no field alive."""

    reusable = True

    def __init__(
        self, schedule: Schedule, views: Sequence[View], written: range, rank: int
    ) -> None:
        self.schedule, self.written = schedule, written
        self.sent, self.received = schedule.sent, schedule.received
        self.signature, self.description = schedule.signature, schedule.description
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
        self.local = self._new_buffer(schedule.sent[rank])
        if constants := schedule.constants:
            copy_bytes(bytes_in(self.local, 0, len(constants)), view_of(constants), None)

    def _new_buffer(self, nbytes: int) -> View:
        if self.gpu is not None and self.one_place:
            return device_view(nbytes, self.gpu)
        return host_view(nbytes, [], self.gpu)

    def _step(self, batch: Batch, messages: list[View]) -> Step:
        buffers = [buffer.bare() for buffer in (*messages, self.local)]
        return Binding(batch, self.views, self.written, buffers).run

    def packer(self, payloads: list[View]) -> Step:
        on_host = self.gpu is None
        small = [
            n for n, p in enumerate(payloads) if on_host and _STREAMED <= p.shape[0] <= CACHED_BYTES
        ]
        buffers = list(payloads)
        for n in small:
            buffers[n] = self._spares.setdefault(n, host_view(payloads[n].shape[0], []))
        gather = self._step(self.schedule.first, buffers)
        if not small:
            return gather
        moves = [
            Move(0, 0, (), (Run(0, 0, payloads[n].shape[0]),), n, len(buffers) + n) for n in small
        ]
        send_off = Binding(Batch(moves, range(2 * len(buffers))), [], [], buffers + payloads).run

        def pack(fields: Sequence[Any], found: Identified, stream: StreamLike, wait: bool) -> None:
            gather(fields, found, stream, wait)
            send_off((), (None, b"", None), None)

        return pack

    def unpackers(self, payloads: list[View]) -> list[Step]:
        steps: list[Step] = []
        for number, payload in enumerate(payloads):
            if not self._reaches(payload):
                payloads[number] = self._new_buffer(payload.shape[0])
                steps.append(partial(_land, payloads[number], payload))
        then = self.schedule.then
        if len(then) > 1 and self.gpu is not None and self.one_place:
            then = [Rounds(then)]
        return steps + [self._step(batch, payloads) for batch in then]

    def _reaches(self, buffer: View) -> bool:
        """Whether all the fields' processors can read a buffer where it is."""
        if buffer.gpu is not None:
            return self.one_place and buffer.gpu is self.gpu
        return self.gpu is None or not buffer.shape[0] or is_pinned(*buffer.bounds(), self.gpu)


def _land(dst: View, src: View, *unused: object) -> None:
    copy_bytes(dst, src, None)


class Binder:
    """Checks and binds the fields of one pattern, once for each structure."""

    def __init__(self, axes: int, scheduler: Scheduler, rank: int) -> None:
        self.axes, self._scheduler, self._rank = axes, scheduler, rank
        self._schedules: dict[object, Schedule] = {}
        # By the operation, the axis, the settings and the structure; or by the forms.
        self.known: dict[object, BoundSchedule] = {}
        self._dtypes: dict[object, object] = {}

    def load(
        self, fields: tuple[Any, ...], axis: int, operation: Operation, boundary: Boundary = None
    ) -> Loaded:
        arrays, settings = unwrapped(fields, boundary)
        found = identify(arrays)
        binding = self.known.get((operation, operator.index(axis), settings, found[0]))
        if binding is None:
            binding, arrays = self.bind(fields, axis, operation, boundary)
            found = identify(arrays)
        return binding, arrays, found

    def bind(
        self, fields: tuple[Any, ...], axis: int, operation: Operation, boundary: Boundary = None
    ) -> tuple[BoundSchedule, tuple[View, ...]]:
        views, forms, written = self._describe(fields, axis, operation, boundary)
        key = (operation, forms, identify(views)[0])
        binding = self.known.get(key)
        if binding is None:
            wholes = [(form.whole(), view.address) for view, form in zip(views, forms, strict=True)]
            crossed = written.start and sets_meet(wholes[written.start :], wholes[: written.start])
            if crossed and operation.padding:
                raise ValueError(f"out shares memory with the array to {operation}")
            schedule = self._schedule(
                forms, operation._replace(own=BUFFERED) if crossed else operation
            )
            _check_apart(views[written.start :], forms[written.start :], operation)
            binding = _keep(self.known, key, BoundSchedule(schedule, views, written, self._rank))
        arrays, settings = unwrapped(fields, boundary)
        if (structure := structure_of(arrays, views)) is not None:
            name_ = (operation, operator.index(axis), settings, structure)
            _keep(self.known, name_, binding)
            # The structure may name the types by their addresses.
            self._dtypes = {key: kept for key, kept in self._dtypes.items() if key in self.known}
            self._dtypes[name_] = [view.dtype for view in views]
        return binding, views

    def check(self, fields: tuple[Any, ...], axis: int, operation: Operation) -> None:
        """The checks of `bind` that need no memory."""
        self._schedule(self._describe(fields, axis, operation, None)[1], operation)

    def _describe(
        self, fields: tuple[Any, ...], axis: int, operation: Operation, boundary: Boundary
    ) -> tuple[tuple[View, ...], tuple[Form, ...], range]:
        written = range(0 if operation.in_place else len(fields) // 2, len(fields))
        described = []
        for n, field in enumerate(fields):
            name = "the out of " * (n >= written.start > 0) + f"field {n % len(written)}"
            described.append(describe(field, axis, self.axes, name, n in written, boundary))
        return tuple(view for view, _ in described), tuple(form for _, form in described), written

    def _schedule(self, forms: tuple[Form, ...], operation: Operation) -> Schedule:
        key = (operation, forms)
        return self._schedules.get(key) or _keep(
            self._schedules, key, self._scheduler(forms, operation)
        )

    def forget(self) -> None:
        self.known.clear()
        self._schedules.clear()


def _keep(remembered: dict[object, Any], key: object, value: Any) -> Any:
    put_bounded(remembered, key, value, _MOST_REMEMBERED)
    return value


def _check_apart(views: Sequence[View], forms: Sequence[Form], operation: Operation) -> None:
    # Filling the same ghosts twice does no harm.
    twice, numbers = operation.in_place and operation.op is None, dict[object, int]()
    for number, (view, form) in enumerate(zip(views, forms, strict=True)):
        numbers.setdefault((view.address, form) if twice else number, number)
    distinct = list(numbers.values())
    meeting = first_meeting([(forms[n].whole(), views[n].address) for n in distinct])
    if meeting is not None:
        names = f"fields {distinct[meeting[0]]} and {distinct[meeting[1]]}"
        raise ValueError(f"{'the outs of ' * (not operation.in_place)}{names} share memory")
