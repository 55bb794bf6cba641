"""One exchange: pack, send each peer one message, check what they sent, and unpack."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from ...comm import FAILED, FOLLOWS, MESSAGES, Connections, Header, OutgoingMessages
from ...memory import Gpu, StreamLike, View, libraries_of, pass_interrupt, uninterrupted
from ...packing import Identified, identify

# Takes the fields, what `identify` found of them, a stream, and whether to wait for that.
Step = Callable[[Sequence[Any], Identified, StreamLike, bool], object]

_MOST_REMEMBERED = 256
_ONE_STEP = nullcontext()


class PeerError(ValueError):
    """A call failed on another rank, which says why."""

    def __init__(self, rank: int, message: str) -> None:
        super().__init__(message)
        self.rank = rank

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.rank, *self.args)


class Cargo(ABC):
    """What an exchange carries, and how many bytes of it go to each peer and come from it."""

    sent: Mapping[int, int]
    received: Mapping[int, int]
    # Two peers must agree on this, which `description` spells out.
    signature: int
    description: str
    gpu: Gpu | None
    # Whether the values all lie on that GPU, or all on the host. Others go on the wire.
    one_place: bool
    reusable = False

    @abstractmethod
    def packer(self, payloads: list[View]) -> Step:
        """The step that fills the peers' messages."""

    @abstractmethod
    def unpackers(self, payloads: list[View]) -> list[Step]: ...

    def check_peer(self, peer: int, signature: int, nbytes: int) -> None:
        if (signature, nbytes) != (self.signature, self.received[peer]):
            raise ValueError(
                f"rank {peer} differs from this one in its operation, or in its fields' number, "
                f"types, components, staggering or boundaries. Here it is the {self.description}"
            )


Loaded = tuple[Cargo, tuple[Any, ...], Identified]


class Exchange:
    """One that has started. It keeps the fields alive."""

    __slots__ = ("cargo", "departure", "fields", "found", "prompt", "stream")

    cargo: Cargo | None
    departure: OutgoingMessages
    fields: tuple[Any, ...]
    found: Identified
    prompt: bool
    stream: StreamLike


class Engine:
    """Exchanges with some peers, one at a time. The first `passing` ones set nothing up.

    An error in loading or packing is told to the peers, and leaves all in step. Any other, between
    the first message and the last, breaks the group.
    """

    def __init__(self, connections: Connections, peers: Sequence[int], passing: int = 0) -> None:
        self._connections, self._group, self.passing = connections, connections.group, passing
        self.links = [connections.link(peer) for peer in peers]
        self._parity, self._changes = 0, -1
        self._arrived: list[memoryview] = []
        # These hold only while the links' buffers stay.
        self._departures: dict[tuple[Cargo, int, bool], tuple[Step, OutgoingMessages]] = {}
        self._arrivals: dict[tuple[Cargo, bytes], list[Step]] = {}

    def start(self, load: Callable[[], Loaded], stream: StreamLike, prompt: bool) -> Exchange:
        """A `prompt` exchange is finished before the caller returns."""
        exchange = Exchange()
        exchange.stream, exchange.prompt = stream, prompt
        self._parity ^= 1
        try:
            cargo, exchange.fields, exchange.found = load()
            known = self._departures.get((cargo, self._parity, prompt))
            pack, exchange.departure = known or self._depart(cargo, prompt)
            pack(exchange.fields, exchange.found, stream, True)
        except Exception as error:
            pass_interrupt(error)
            # The peers are waiting for a message, so they get one that says we failed.
            exchange.cargo, exchange.prompt = None, True
            exchange.departure = self._connections.failure(self.links, True)
            self._post(exchange.departure)
            self.finish(exchange)
            raise
        exchange.cargo = cargo
        self._post(exchange.departure)
        return exchange

    def repeat(self, cargo: Cargo, fields: tuple[Any, ...], found: Identified) -> bool:
        """Do a whole exchange whose packing cannot fail, if nothing in it is new."""
        known = self._departures.get((cargo, self._parity ^ 1, True))
        if known is None:
            return False
        pack, departure = known
        pack(fields, found, None, True)
        self._parity ^= 1
        if self.links:
            self._connections.trade(departure)
        steps = self._arrivals.get((cargo, b"".join(self._arrived)))
        for step in self._arrive(cargo, departure, True) if steps is None else steps:
            step(fields, found, None, True)
        return True

    def finish(self, exchange: Exchange) -> None:
        steps = self._arrive(exchange.cargo, exchange.departure, exchange.prompt)
        if steps and not exchange.prompt and _moved(exchange):
            raise ValueError("a field was resized or moved between start() and wait()")
        # Sums take several rounds, and half of them would be neither the old values nor the new.
        with uninterrupted() if len(steps) > 1 else _ONE_STEP:
            for step in steps:
                step(exchange.fields, exchange.found, exchange.stream, True)

    def _depart(self, cargo: Cargo, prompt: bool) -> tuple[Step, OutgoingMessages]:
        connections, header = self._connections, Header(cargo.signature, prompt=prompt)
        way = connections.way_for(cargo.gpu) if cargo.one_place and self.links else MESSAGES
        how = (way, cargo.gpu, self._parity, self.passing <= 0)
        self.passing -= 1
        try:
            departure = connections.departure(self.links, header, cargo.sent, how)
        finally:
            self._note_changes()
        pack = cargo.packer([message.payload for message in departure.messages])
        if departure.steady and cargo.reusable:
            self._departures[cargo, self._parity, prompt] = (pack, departure)
        return pack, departure

    def _post(self, departure: OutgoingMessages) -> None:
        if self.links:
            try:
                self._connections.post(departure)
            except BaseException as error:
                self._group.abandon(error)
                raise

    def _arrive(self, cargo: Cargo | None, departure: OutgoingMessages, prompt: bool) -> list[Step]:
        """Wait for the messages, check them, and bind the moves out of them."""
        try:
            if self.links:
                self._connections.wait(departure)
            if cargo is not None and not departure.once:
                steps = self._arrivals.get((cargo, b"".join(self._arrived)))
                if steps is not None:
                    return steps
            gpu = cargo.gpu if cargo else None
            headers, payloads = self._connections.arrive(self.links, gpu, prompt)
        except BaseException as error:
            self._group.abandon(error)
            raise
        self._note_changes()
        if cargo is None:
            return []
        for link, header in zip(self.links, headers, strict=True):
            if header.state == FAILED:
                raise PeerError(
                    link.rank,
                    f"this call failed on rank {link.rank}, which says why; no values came",
                )
            cargo.check_peer(link.rank, header.signature, header.nbytes)
        steps = cargo.unpackers(payloads)
        if cargo.reusable and not any(h.state == FOLLOWS or h.offer != MESSAGES for h in headers):
            self._arrivals[cargo, b"".join(self._arrived)] = steps
        return steps

    def _note_changes(self) -> None:
        changes = sum(link.peer.changes for link in self.links)
        if (
            changes != self._changes
            or len(self._departures) + len(self._arrivals) > _MOST_REMEMBERED
        ):
            self._changes, self._arrived = changes, [link.messages.arrived for link in self.links]
            self._departures.clear()
            self._arrivals.clear()

    def forget(self) -> None:
        for remembered in (self._departures, self._arrivals, self.links, self._arrived):
            remembered.clear()


def _moved(exchange: Exchange) -> bool:
    views = exchange.found[2]
    if views is None:
        return identify(exchange.fields) != exchange.found
    return any(library.moved() for library in libraries_of(views))
