"""What a halo and a route have in common: an engine, the exchange under way, and closing."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from ...comm import Connections, Group
from ...memory import StreamLike, is_interrupt, pass_interrupt, public
from ...packing import identify
from ..boundaries import Boundary
from ..fields import unwrapped
from .binding import Binder
from .engine import Engine, Loaded
from .schedule import Operation

# Requests are still using the buffers of these, even if their callers have dropped them.
_under_way: set["Runner"] = set()


@public
class Pending:
    """An exchange that has been started. Its results are valid after `wait`."""

    _finish: Callable[[], None] | None
    _whole: bool

    def __init__(self) -> None:
        raise TypeError("a Pending comes from Halo.start or ExchangePlan.start")

    @classmethod
    def _of(cls, finish: Callable[[], None]) -> "Pending":
        self = object.__new__(cls)
        self._finish, self._whole = finish, False
        return self

    def wait(self) -> None:
        """Block until the values have arrived, or for a plan on a stream, order it after them."""
        finish, self._finish = self._finish, None
        if finish is not None:
            try:
                finish()
            except Exception as error:
                self._whole = not (getattr(error, "out_of_step", False) or is_interrupt(error))
                raise
            self._whole = True
        elif not self._whole:
            raise ValueError("this exchange was interrupted, so its results are not valid")


class _Closable(Protocol):
    def close(self, politely: bool) -> None: ...


class Runner:
    def __init__(
        self,
        noun: str,
        group: Group,
        binder: Binder,
        peers: Sequence[int],
        transport: str,
        passing: int = 0,
    ) -> None:
        self.noun, self.group, self.binder, self.peers = noun, group, binder, peers
        self.connections = Connections(group, transport, self)
        self.engine = Engine(self.connections, peers, passing)
        self.pending: Pending | None = None
        # By the order of their making, in which all ranks close them.
        self.plans: weakref.WeakValueDictionary[int, _Closable] = weakref.WeakValueDictionary()
        self.plans_made = 0
        # Waits for the calls that a framework has dispatched, but not yet made.
        self.catch_up: Callable[[], object] | None = None

    def check_open(self) -> None:
        if self.connections.closed:
            raise ValueError(f"this {self.noun} has been closed")

    def check_ready(self) -> None:
        if self.catch_up:
            self.catch_up()
        self.check_idle()

    def check_idle(self) -> None:
        self.check_open()
        if self.pending is not None and self.pending._finish is not None:
            raise ValueError(f"this {self.noun} has an exchange under way; wait() for it first")

    def repeat(
        self, operation: Operation, fields: tuple[Any, ...], axis: int, boundary: Boundary = None
    ) -> bool:
        """A run on familiar fields, if nothing in it is new or can fail here."""
        try:
            try:
                found, settings = identify(fields), None
                if found[0] is None or boundary is not None:
                    fields, settings = unwrapped(fields, boundary)
                    found = identify(fields) if found[0] is None else found
            except Exception as error:
                pass_interrupt(error)
                return False  # The general path tells the neighbours.
            binding = self.binder.known.get((operation, axis, settings, found[0]))
            if binding is None or self.pending or self.group.fault:
                return False
            if self.catch_up:
                self.catch_up()
            return (binding.plain or not self.peers) and self.engine.repeat(binding, fields, found)
        except BaseException as error:
            self.group.note(error)
            raise

    def run(self, load: Callable[[], Loaded], stream: StreamLike) -> None:
        with self.group:
            self.check_ready()
            self.engine.finish(self.engine.start(load, stream, True))

    def start(self, load: Callable[[], Loaded], stream: StreamLike) -> Pending:
        with self.group:
            self.check_ready()
            _under_way.add(self)
            try:
                exchange = self.engine.start(load, stream, False)
            except Exception as error:
                pass_interrupt(error)
                _under_way.discard(self)
                raise
            self.pending = pending = Pending._of(partial(self._finish, exchange))
        return pending

    def _finish(self, exchange: Any) -> None:
        with self.group:
            self.pending = None
            _under_way.discard(self)
            self.engine.finish(exchange)

    def transports(self) -> dict[int, str]:
        self.check_ready()
        return {link.rank: link.chosen.name for link in self.engine.links}

    def close(self, politely: bool = True) -> None:
        """Without `politely`, the other ranks may not be closing too, so none is waited for."""
        if self.connections.closed or (self.pending and not politely):
            return
        try:
            if self.catch_up:
                self.catch_up()
            with self.group if self.group.fault is None else Group(None):
                if self.pending is not None and self.group.fault is None:
                    self.pending.wait()
        finally:
            try:
                for _, plan in sorted(self.plans.items()):
                    plan.close(politely)
            finally:
                self.pending = None
                self.binder.forget()
                self.engine.forget()
                self.connections.close(politely=politely)
