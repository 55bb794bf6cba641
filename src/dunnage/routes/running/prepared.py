"""The prepared exchange: a schedule for any fields of one structure, and how it is looked up."""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import chain, pairwise, repeat
from typing import Any

from ...comm import MOST_SLOTS, ExchangeCall, offsets_of
from ...layout import first_meeting, lazy, sets_meet
from ...memory import Gpu, StreamLike, View, device_view, host_view, is_pinned, view_of
from ...packing import (
    THREAD_WORK,
    Batch,
    Binding,
    Identified,
    Rounds,
    copy_bytes,
    identify,
    structure_of,
)
from ..boundaries import Boundary
from ..fields import FieldForm, describe, unwrapped
from ..patterns.regions import Pattern
from .schedule import BUFFERED, Operation, Schedule, signature_of
from .scheduling import schedule_of

# Takes the fields, what `identify` found of them, a stream, and whether to wait for that.
Step = Callable[[Sequence[Any], Identified, StreamLike, bool], object]

_PLAIN_RULES = {type(None), int, str}
_NO_MOVES = Batch([])


class PreparedExchange:
    """It holds no field and no buffer, so all objects with one pattern share it."""

    def __init__(self, schedule: Schedule, views: Sequence[View], written: range) -> None:
        self.schedule, self.written = schedule, written
        self.signature = signature_of(schedule.description)
        # A cache key may identify these dtypes by address, so they must be kept alive.
        self.views = [
            View(None, v.address, v.shape, v.strides, v.dtype, False, v.gpu, v.library)
            for v in views
        ]
        gpus = {view.gpu for view in views}
        self.gpu: Gpu | None = min(filter(None, gpus), key=lambda gpu: gpu.simulated, default=None)
        # Whether the fields all lie on that GPU, or all on the host.
        self.one_place = len(gpus) <= 1
        ruled = self.gpu is None and any(view.library for view in views)
        self.admit = Binding(_NO_MOVES, self.views, written).admit if ruled else None
        self.local, self.large = schedule.local, False

    def new_buffer(self, nbytes: int) -> View:
        """A buffer that all the fields' processors can use."""
        if self.gpu is not None and self.one_place:
            return device_view(nbytes, self.gpu)
        return host_view(nbytes, [], self.gpu)

    @lazy
    def _constants(self) -> View:
        buffer = self.new_buffer(len(constants := self.schedule.constants))
        if constants:
            copy_bytes(buffer, view_of(constants), None)
        return buffer

    @lazy
    def call(self) -> ExchangeCall | None:
        """The whole exchange as one compiled call, if the fields lie on the host."""
        pack, unpack, sent, received, _, _, constants = self.schedule
        if self.gpu is not None or len(self.views) + len(sent) + 2 > MOST_SLOTS:
            return None
        programs = [batch.on_host.program for batch in (pack, *unpack)]
        *offsets, room = offsets_of(sent)
        self.large = max([program.work for program in programs]) >= THREAD_WORK
        entries = zip(offsets, sent, *[repeat(0)] * 4, received, strict=False)
        return ExchangeCall(
            self.signature,
            list(chain.from_iterable(entries)),
            room,
            sum(sent) if sent else None,
            [program.state * bool(program.work) for program in programs],
            self._constants.address if constants else 0,
        )

    @lazy
    def alone(self) -> list[Step]:
        """The steps of an exchange with no peers and no message of its own."""
        pack, local = self.schedule.pack, self.new_buffer(0)
        steps = self.unpackers([], local)
        # On a GPU, even an empty batch would wait for the stream.
        idle = steps and type(pack) is Batch and not pack.moves
        return steps if idle else [self.bind(pack, [], local).run, *steps]

    def bind(self, batch: Batch, messages: Sequence[View], local: View) -> Binding:
        buffers = [buffer.bare() for buffer in (*messages, local, self._constants)]
        return Binding(batch, self.views, self.written, buffers)

    def unpackers(self, payloads: list[View], local: View) -> list[Step]:
        steps: list[Step] = []
        for number, payload in enumerate(payloads):
            if not self._reaches(payload):
                nbytes = payload.shape[0]
                landing = (
                    self.new_buffer(nbytes) if payload.gpu else host_view(nbytes, [], self.gpu)
                )
                payloads[number] = landing
                steps.append(partial(_copy_payload, landing, payload))
        batches = self.schedule.unpack
        if len(batches) > 1 and self.gpu is not None and self.one_place:
            batches = [self.rounds]
        return steps + [self.bind(batch, payloads, local).run for batch in batches]

    @lazy
    def rounds(self) -> Batch:
        batches = self.schedule.unpack
        return batches[0] if len(batches) == 1 else Rounds(batches)

    def _reaches(self, buffer: View) -> bool:
        """Whether all the fields' processors can read a buffer where it is."""
        if buffer.gpu is not None:
            return self.one_place and buffer.gpu is self.gpu
        return self.gpu is None or not buffer.shape[0] or is_pinned(*buffer.bounds(), self.gpu)


def _copy_payload(dst: View, src: View, *unused: object) -> None:
    copy_bytes(dst, src, None)


Loaded = tuple[PreparedExchange, Sequence[Any], Identified]


def headers_only(peers: int, description: str) -> Loaded:
    """An exchange in which the peers only show each other that they make the same call."""
    schedule = Schedule(_NO_MOVES, [], [0] * peers, [0] * peers, 0, description)
    return PreparedExchange(schedule, [], range(0)), (), (None, b"", None)


def load(
    pattern: Pattern,
    fields: tuple[Any, ...],
    axis: int,
    operation: Operation,
    boundary: Boundary = None,
) -> Loaded:
    """The exchange for these fields. They are checked only if their structure is new."""
    arrays, found = fields, identify(fields)
    settings: Hashable = boundary
    if found[0] is None or type(boundary) not in _PLAIN_RULES:
        arrays, settings = unwrapped(fields, boundary)
        found = identify(arrays) if found[0] is None else found
    name = (pattern.key, operation, operator.index(axis), settings)
    prepared = pattern.cache.recall((name, found[0]))
    if prepared is not None:
        return prepared, arrays, found
    views, forms, written = describe_all(pattern, fields, axis, operation, boundary)
    structure = structure_of(arrays, views)
    found = identify(views)
    key = (name, structure) if structure is not None else (name, forms, found[0])
    prepared = pattern.cache.recall(key) or pattern.cache.remember(
        key, _prepare(pattern, views, forms, written, operation)
    )
    return prepared, views, found


def describe_all(
    pattern: Pattern, fields: tuple[Any, ...], axis: int, operation: Operation, boundary: Boundary
) -> tuple[tuple[View, ...], tuple[FieldForm, ...], range]:
    """The fields' views and forms, and which of them are written."""
    read = len(fields) // 2 if pattern.blocks is None else pattern.blocks[operation.op is not None]
    written, views, forms = range(0 if operation.in_place else read, len(fields)), [], []
    for n, field in enumerate(fields):
        name = f"the out of field {n - read}" if n >= written.start > 0 else f"field {n}"
        view, form = describe(field, axis, pattern.axes, name, n in written, boundary)
        views.append(view)
        forms.append(form)
    return tuple(views), tuple(forms), written


def cached_schedule(
    pattern: Pattern, forms: tuple[FieldForm, ...], operation: Operation
) -> Schedule:
    """The fields' schedule. Making it runs all checks that need no addresses."""
    key = (pattern.key, operation, forms)
    return pattern.cache.recall(key) or pattern.cache.remember(
        key, schedule_of(pattern, forms, operation)
    )


def _prepare(
    pattern: Pattern,
    views: Sequence[View],
    forms: tuple[FieldForm, ...],
    written: range,
    operation: Operation,
) -> PreparedExchange:
    near = any(low < high for (_, high), (low, _) in pairwise(sorted(map(View.bounds, views))))
    wholes = [(f.whole(), v.address) for v, f in zip(views, forms, strict=True)] if near else []
    if near and written.start and sets_meet(wholes[written.start :], wholes[: written.start]):
        if operation.padding:
            raise ValueError(f"out shares memory with the array to {operation}")
        operation = operation._replace(own=BUFFERED)
    schedule = cached_schedule(pattern, forms, operation)
    # Filling the same ghosts twice does no harm.
    twice, numbers = operation.in_place and operation.op is None, dict[object, int]()
    for n in written if near else ():
        numbers.setdefault((views[n].address, forms[n]) if twice else n, n)
    distinct = list(numbers.values())
    if near and (meeting := first_meeting([wholes[n] for n in distinct])) is not None:
        first, second = (distinct[n] - written.start for n in meeting)
        outs = "the outs of " * (not operation.in_place)
        raise ValueError(f"{outs}fields {first} and {second} share memory")
    return PreparedExchange(schedule, views, written)
