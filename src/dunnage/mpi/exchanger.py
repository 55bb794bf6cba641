"""Running a halo's schedules over its links."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from ..layout import first_meeting
from ..memory import Library, StreamLike, View, libraries_of, uninterrupted
from ..packing import BlockingCall, Watch, copy_bytes
from . import lingering
from .binding import Binding, Step
from .connections import Connections
from .fields import Form, describe
from .library import mpi
from .links import FAILED, FOLLOWS, MPI, TRANSPORTS, Outgoing
from .schedule import EXCHANGE, Schedule, Scheduler

_MOST_REMEMBERED = 64
_ONE_STEP = nullcontext()


class Flight:
    """An exchange that has started. It keeps the fields alive."""

    __slots__ = ("binding", "interrupted", "keep", "libraries", "requests", "stream")

    binding: Binding | None
    interrupted: bool
    keep: object
    libraries: list[Library]
    requests: list[Any]
    stream: StreamLike


class Exchanger:
    def __init__(self, axes: int, scheduler: Scheduler, connections: Connections) -> None:
        self._axes, self._scheduler, self._connections = axes, scheduler, connections
        self._rank = connections.rank
        self.links = links = list(connections.links.values())
        self._schedules: dict[object, Schedule] = {}
        self._bindings: dict[object, Binding] = {}
        self._familiar: dict[object, tuple[Binding, Callable[[], object], object]] = {}
        self._parity, self._changes = 0, -1
        self._arrived: list[memoryview] = []
        if links:
            self._start_all, self._wait_all = mpi().Prequest.Startall, mpi().Request.Waitall

    def start(self, fields: Sequence[Any], axis: int, operation: str, stream: StreamLike) -> Flight:
        flight = Flight()
        flight.keep, flight.libraries, flight.stream = fields, [], stream
        self._parity ^= 1
        try:
            known = self._familiar.get((operation, axis, *map(id, fields)))
            if known is not None and not known[1]():
                binding = known[0]
            else:
                binding, flight.keep, flight.libraries = self._bind(fields, axis, operation)
            pack, messages, flight.requests = binding.departures.get(self._parity) or self._depart(
                binding
            )
            pack(flight.libraries, stream)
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

    def repeat(self, fields: Sequence[Any], axis: int) -> bool:
        """Do a whole exchange of familiar host fields, if nothing in it is new or can fail here."""
        known = self._familiar.get((EXCHANGE, axis, *map(id, fields)))
        if known is None or known[1]():
            return False
        departure = known[0].departures.get(self._parity ^ 1)
        if departure is None:
            return False
        self._parity ^= 1
        pack, messages, requests = departure
        pack([], None)
        for message in messages:
            message.front[:] = message.header
        if requests:
            self._start_all(requests)
            self._wait_all(requests)
        steps = known[0].arrivals.get(b"".join(self._arrived))
        for step in self._arrive(known[0]) if steps is None else steps:
            step([], None)
        return True

    def _post(self, messages: list[Outgoing], requests: list[Any]) -> None:
        for message in messages:
            message.seal()
        if requests:
            self._start_all(requests)

    def finish(self, flight: Flight) -> None:
        binding, libraries = flight.binding, flight.libraries
        if flight.requests:
            self._wait_all(flight.requests)
        steps = None
        if binding is not None:
            steps = binding.arrivals.get(b"".join(self._arrived))
        if steps is None:
            steps = self._arrive(binding)
        if libraries and any(library.moved() for library in libraries):
            raise ValueError("a field was resized or moved between start() and wait()")
        # Sums take several rounds, and half of them would be neither the old values nor the new.
        with uninterrupted() if len(steps) > 1 else _ONE_STEP:
            for step in steps:
                step(libraries, flight.stream)

    def _bind(
        self, fields: Sequence[Any], axis: int, operation: str
    ) -> tuple[Binding, object, list[Library]]:
        described = [describe(field, axis, self._axes, n) for n, field in enumerate(fields)]
        views, forms = [view for view, _ in described], tuple(form for _, form in described)
        key = (operation, forms, *((view.address, view.gpu) for view in views))
        binding = self._bindings.get(key)
        if binding is None:
            schedule = self._schedules.get((operation, forms))
            if schedule is None:
                schedule = self._scheduler(forms, operation)
                _keep(self._schedules, (operation, forms), schedule)
            _check_apart(views, forms, operation)
            if len(self._bindings) >= _MOST_REMEMBERED:
                self._familiar.clear()
            binding = _keep(self._bindings, key, Binding(schedule, views, self._rank))
        if all(type(field) is np.ndarray for field in fields):
            # A weak reference stops an array from being resized, and tells us when its id is free.
            name = (operation, axis, *map(id, fields))
            forget = partial(self._familiar.pop, name)
            watches = [weakref.ref(field, forget) for field in fields]
            _keep(self._familiar, name, (binding, Watch(views).changed, watches))
        return binding, views, libraries_of(views)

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

    def _depart(self, binding: Binding) -> tuple[Step, list[Outgoing], list[Any]]:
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

    def _arrive(self, binding: Binding | None) -> list[Step]:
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
        views = [*binding.views, *payloads, binding.local]
        steps += [BlockingCall(batch, views).run for batch in schedule.then]
        if not any(header.state == FOLLOWS for header in headers):
            binding.arrivals[key] = steps
        return steps

    def transports(self) -> dict[int, str]:
        return {link.peer: TRANSPORTS[link.transport] for link in self.links}

    def forget(self) -> None:
        for remembered in (self._familiar, self._bindings, self._schedules, self.links):
            remembered.clear()


def _land(dst: View, src: View, libraries: list[Library], stream: StreamLike) -> None:
    copy_bytes(dst, src, None)


def _keep(remembered: dict[object, Any], key: object, value: Any) -> Any:
    if len(remembered) >= _MOST_REMEMBERED:
        remembered.clear()
    remembered[key] = value
    return value


def _check_apart(views: list[View], forms: Sequence[Form], operation: str) -> None:
    numbers: dict[object, int] = {}
    for number, (view, form) in enumerate(zip(views, forms, strict=True)):
        # Filling the same ghosts twice does no harm.
        numbers.setdefault((view.address, form) if operation == EXCHANGE else number, number)
    distinct = list(numbers.values())
    meeting = first_meeting([(forms[n].whole(), views[n].address) for n in distinct])
    if meeting is not None:
        raise ValueError(f"fields {distinct[meeting[0]]} and {distinct[meeting[1]]} share memory")
