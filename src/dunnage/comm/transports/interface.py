"""What a transport does: for a call that waits on the host, and for a plan on a stream."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...memory import Flag, Gpu, Launch, View
from ..groups import Group

MESSAGES, SHARED, IPC, GPU_AWARE, NCCL = range(5)
STEADY, FOLLOWS, FAILED = range(3)


class Header(NamedTuple):
    """Starts every message. It tells where the payload is, or that there is none."""

    signature: int = 0
    nbytes: int = 0
    # The transport's own word on where the payload lies.
    place: int = 0
    node: int = 0
    transport: int = MESSAGES
    state: int = FAILED
    # The transport whose offer comes behind the header.
    offer: int = MESSAGES
    on_gpu: bool = False
    # Whether the sender stays in its call until the exchange is over.
    prompt: bool = False


HEADER_FORMAT = struct.Struct("=QQQQBBB??")


class Peer:
    """What the transports to one rank share."""

    def __init__(self, group: Group, rank: int) -> None:
        assert group.wire is not None
        self.group, self.wire, self.rank = group, group.wire, rank
        # Counts the changes of buffers, which make bound moves and requests stale.
        self.changes = 0
        # The GPU that our fields were first on, and whether the peer's have been on one.
        self.gpu: Gpu | None = None
        self.has_gpu = False


class Outbox(NamedTuple):
    """Where to pack a payload. One that `follows` goes in a second message."""

    buffer: View
    place: int = 0
    follows: bool = False


class Offer(NamedTuple):
    """What the peer needs for later payloads, and what to do here once that is sent."""

    handle: bytes
    made: Callable[[], None]


class Transport(ABC):
    """Payloads to and from one peer. Nothing here waits for that peer."""

    name: str
    # For the log: why it is used when it is.
    reason = "the transport setting asks for it"

    def __init__(self, peer: Peer) -> None:
        self.peer = peer

    @property
    def refusal(self) -> str:
        """Why it does not work between these two, if that is known."""
        return ""

    @abstractmethod
    def outbox(self, nbytes: int, gpu: Gpu | None, parity: int) -> Outbox | None:
        """Room that `gpu`, or else the host, can pack into. None if that needs an offer first."""

    @abstractmethod
    def inbox(self, header: Header, gpu: Gpu | None) -> View:
        """Where a payload lies, or where to receive one that follows."""

    def offer(self, nbytes: int, gpu: Gpu | None) -> Offer | None:
        return None

    def accept(self, handle: bytes) -> None:
        """Take up the peer's offer."""
        raise NotImplementedError

    def close(self) -> Callable[[], bool]:
        """Free all. Gives a test of whether the peer has let go of what it was lent."""
        return lambda: True


# A plan has buffers for even runs, for odd ones, and for those that a graph has captured.
TURNS, CAPTURED = 3, 2
# A float whose bits are all set is NaN.
SPOILT = 0xFF


class Awaited(NamedTuple):
    """Work that holds a stream up until some peers have done their part."""

    peers: Sequence[int]
    work: Flag | Launch


Queued = list[Flag | Launch | Awaited]


class StreamTransport(ABC):
    """A plan's payloads to and from some peers, which its stream moves with no help from the host.

    The boxes have each peer's buffer for each turn. The methods give what to queue around the
    launches that pack and unpack.
    """

    name: str
    outboxes: dict[int, list[View]]
    inboxes: dict[int, list[View]]

    def before_packing(self, turn: int) -> Queued:
        return []

    def after_packing(self, turn: int) -> Queued:
        return []

    def before_unpacking(self, turn: int) -> Queued:
        return []

    def after_unpacking(self, turn: int) -> Queued:
        return []

    def release(self) -> None:  # noqa: B027
        """After a fault, from any thread: let a stream that is waiting go on, with SPOILT bytes."""

    def note_capture(self) -> None:  # noqa: B027
        """A graph has captured a run."""

    def close(self) -> None:  # noqa: B027
        """Let go of the peers' memory. Ours stays until they have done the same."""
