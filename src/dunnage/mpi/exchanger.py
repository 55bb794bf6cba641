"""Running a halo's schedules over its links."""

import operator
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from ..layout import first_meeting
from ..memory import StreamLike, View, libraries_of, uninterrupted
from ..packing import Found, copy_bytes, identify, structure_of
from . import lingering
from .binding import BoundSchedule, Step
from .connections import Connections
from .fields import Form, describe
from .library import mpi
from .links import FAILED, FOLLOWS, MPI, TRANSPORTS, Outgoing
from .schedule import EXCHANGE, Schedule, Scheduler

_MOST_REMEMBERED = 64
_ONE_STEP = nullcontext()


class Flight:
    """An exchange that has started. It keeps the fields alive."""

    __slots__ = ("binding", "fields", "found", "interrupted", "requests", "stream")

    binding: BoundSchedule | None
    fields: tuple[Any, ...]
    found: Found
    interrupted: bool
    requests: list[Any]
    stream: StreamLike


class Exchanger:
    def __init__(self, axes: int, scheduler: Scheduler, connections: Connections) -> None:
        self._axes, self._scheduler, self._connections = axes, scheduler, connections
        self._rank = connections.rank
        self.links = links = list(connections.links.values())
        self._schedules: dict[object, Schedule] = {}
        self._bindings: dict[object, BoundSchedule] = {}
        self._dtypes: dict[object, object] = {}
        self._parity, self._changes = 0, -1
        self._arrived: list[memoryview] = []
        if links:
            self._start_all, self._wait_all = mpi().Prequest.Startall, mpi().Request.Waitall

    def start(
        self, fields: tuple[Any, ...], axis: int, operation: str, stream: StreamLike
    ) -> Flight:
        flight = Flight()
        flight.stream = stream
        self._parity ^= 1
        try:
            found = identify(fields)
            binding = (
                self._bindings.get((operation, operator.index(axis), found[0]))
                if found[0]
                else None
            )
            if binding is None:
                binding, fields = self._bind(fields, axis, operation)
                found = identify(fields)
            flight.fields, flight.found = fields, found
            pack, messages, flight.requests = binding.departures.get(self._parity) or self._depart(
                binding
            )
            pack(fields, found, stream, True)
        except Exception:
            # The neighbours are waiting for a message, so they get one that says we failed.
            flight.binding = None
            messages = [link.failure() for link in self.links]
            flight.requests = self._requests(messages)
            self._post(messages, flight.requests)
            self.finish(flight)
            raise
        flight.binding = binding
        self._post(messages, flight.requests)
        return flight

    def repeat(self, fields: tuple[Any, ...], axis: int) -> bool:
        """Do a whole exchange of familiar fields, if nothing in it is new or can fail here."""
        try:
            found = identify(fields)
        except Exception:
            return False  # The general path tells the neighbours.
        binding = self._bindings.get((EXCHANGE, axis, found[0]))
        departure = binding.departures.get(self._parity ^ 1) if binding else None
        if binding is None or departure is None or (self.links and not binding.plain):
            return False
        pack, messages, requests = departure
        pack(fields, found, None, True)
        self._parity ^= 1
        if requests:
            for message in messages:
                message.front[:] = message.header
            self._start_all(requests)
            self._wait_all(requests)
        steps = binding.arrivals.get(b"".join(self._arrived))
        for step in self._arrive(binding) if steps is None else steps:
            step(fields, found, None, True)
        return True

    def _post(self, messages: list[Outgoing], requests: list[Any]) -> None:
        for message in messages:
            message.seal()
        if requests:
            self._start_all(requests)

    def finish(self, flight: Flight) -> None:
        binding = flight.binding
        if flight.requests:
            self._wait_all(flight.requests)
        steps = None
        if binding is not None:
            steps = binding.arrivals.get(b"".join(self._arrived))
        if steps is None:
            steps = self._arrive(binding)
        if steps and _moved(flight):
            raise ValueError("a field was resized or moved between start() and wait()")
        # Sums take several rounds, and half of them would be neither the old values nor the new.
        with uninterrupted() if len(steps) > 1 else _ONE_STEP:
            for step in steps:
                step(flight.fields, flight.found, flight.stream, True)

    def _bind(
        self, fields: tuple[Any, ...], axis: int, operation: str
    ) -> tuple[BoundSchedule, tuple[View, ...]]:
        described = [describe(field, axis, self._axes, n) for n, field in enumerate(fields)]
        views, forms = tuple(view for view, _ in described), tuple(form for _, form in described)
        key = (operation, forms, identify(views)[0])
        binding = self._bindings.get(key)
        if binding is None:
            schedule = self._schedules.get((operation, forms))
            if schedule is None:
                schedule = self._scheduler(forms, operation)
                _keep(self._schedules, (operation, forms), schedule)
            _check_apart(views, forms, operation)
            binding = _keep(self._bindings, key, BoundSchedule(schedule, views, self._rank))
        if (structure := structure_of(fields, views)) is not None:
            name = (operation, operator.index(axis), structure)
            _keep(self._bindings, name, binding)
            # The structure may name the types by their addresses.
            self._dtypes = {
                key: kept for key, kept in self._dtypes.items() if key in self._bindings
            }
            self._dtypes[name] = [view.dtype for view in views]
        return binding, views

    def _requests(self, messages: list[Outgoing]) -> list[Any]:
        self._note_changes()
        return [link.receive for link in self.links] + [message.request for message in messages]

    def _note_changes(self) -> None:
        changes = sum(link.changes for link in self.links)
        if changes != self._changes:
            self._changes, self._arrived = changes, [link.arrived for link in self.links]
            for binding in self._bindings.values():
                binding.departures.clear()
                binding.arrivals.clear()

    def _depart(self, binding: BoundSchedule) -> tuple[Step, list[Outgoing], list[Any]]:
        lingering.collect()
        schedule = binding.schedule
        transport = self._connections.transport_for(binding.gpu) if binding.one_place else MPI
        messages = [
            link.outgoing(
                schedule.signature, schedule.sent[link.peer], transport, binding.gpu, self._parity
            )
            for link in self.links
        ]
        pack = binding.packer([message.payload for message in messages])
        departure = (pack, messages, self._requests(messages))
        if not any(
            link.offer or message.once for link, message in zip(self.links, messages, strict=True)
        ):
            binding.departures[self._parity] = departure
        return departure

    def _arrive(self, binding: BoundSchedule | None) -> list[Step]:
        """Fetch payloads that follow, check the headers, and bind the moves out of the messages."""
        key, headers = b"".join(self._arrived), [link.header() for link in self.links]
        gpu, requests = binding.gpu if binding else None, list[Any]()
        payloads = [
            link.incoming(h, gpu, requests) for link, h in zip(self.links, headers, strict=True)
        ]
        if requests:
            self._wait_all(requests)
        self._note_changes()
        if binding is None:
            return []
        schedule = binding.schedule
        for link, header in zip(self.links, headers, strict=True):
            if header.state == FAILED:
                raise ValueError(
                    f"this call failed on rank {link.peer}, which says why; no values came"
                )
            if (header.signature, header.nbytes) != (
                schedule.signature,
                schedule.received[link.peer],
            ):
                raise ValueError(
                    f"rank {link.peer} differs from rank {self._rank} in its operation, or in its "
                    "fields' number, types, components or staggering. Here it is the "
                    f"{schedule.description}"
                )
        steps: list[Step] = []
        for number, payload in enumerate(payloads):
            if not binding.reaches(payload):
                payloads[number] = binding.new_buffer(payload.shape[0])
                steps.append(partial(_land, payloads[number], payload))
        steps += [binding.step(batch, payloads) for batch in schedule.then]
        if not any(header.state == FOLLOWS for header in headers):
            binding.arrivals[key] = steps
        return steps

    def transports(self) -> dict[int, str]:
        return {link.peer: TRANSPORTS[link.transport] for link in self.links}

    def forget(self) -> None:
        for remembered in (self._bindings, self._schedules, self.links):
            remembered.clear()


def _land(dst: View, src: View, *unused: object) -> None:
    copy_bytes(dst, src, None)


def _moved(flight: Flight) -> bool:
    views = flight.found[2]
    if views is None:
        return identify(flight.fields) != flight.found
    return any(library.moved() for library in libraries_of(views))


def _keep(remembered: dict[object, Any], key: object, value: Any) -> Any:
    if len(remembered) >= _MOST_REMEMBERED:
        remembered.clear()
    remembered[key] = value
    return value


def _check_apart(views: Sequence[View], forms: Sequence[Form], operation: str) -> None:
    numbers: dict[object, int] = {}
    for number, (view, form) in enumerate(zip(views, forms, strict=True)):
        # Filling the same ghosts twice does no harm.
        numbers.setdefault((view.address, form) if operation == EXCHANGE else number, number)
    distinct = list(numbers.values())
    meeting = first_meeting([(forms[n].whole(), views[n].address) for n in distinct])
    if meeting is not None:
        raise ValueError(f"fields {distinct[meeting[0]]} and {distinct[meeting[1]]} share memory")
