"""What Dunnage needs from a GPU, be it a real one or the simulated one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from ..interrupts import uninterrupted
from ..public_calls import current_call
from .current_streams import LEGACY_STREAM
from .errors import DeviceError
from .pools import Pool
from .tickets import Event as Event, Launch as Launch, Tickets

# In place of an event: wait for the stream.
WAIT = -1


class Flag(NamedTuple):
    """A stream sets the 32-bit word at an address to a value, or waits until it is that."""

    address: int
    value: int
    awaited: bool = False


class Gpu(ABC):
    """One GPU. Streams are integer handles, and memory is addresses."""

    name: str
    ordinal: int
    simulated: bool

    def __init__(self) -> None:
        self.inherited = False
        self.tickets = Tickets(self)
        self.pool = Pool(self, "device", limit=1 << 30)
        self.pinned_pool = Pool(self, "pinned", limit=256 << 20)
        self.managed_pool = Pool(self, "managed", limit=0)

    def check_process(self) -> None:
        if self.inherited:
            raise DeviceError(
                f"{self.name} was opened before this process was forked, and GPU state does not "
                "survive a fork; start processes with 'spawn', or fork before using a GPU"
            )

    def current(self) -> AbstractContextManager[None]:
        """Make this the calling thread's current GPU, for other libraries too."""
        return nullcontext()

    def claim_thread(self) -> None:  # noqa: B027
        """Make this the calling thread's current GPU for good, if the thread has none."""

    def beside_capture(self) -> AbstractContextManager[None]:
        """Allow the calls that the driver forbids while any graph is being captured."""
        return nullcontext()

    @abstractmethod
    def describe(self) -> str:
        """The GPU's model, as text for people to read."""

    @abstractmethod
    def uuid(self) -> bytes:
        """The same in every process that uses this GPU."""

    @abstractmethod
    def reaches(self, other: "Gpu") -> bool:
        """Whether this one's kernels can use memory from the other's `pool`."""

    @abstractmethod
    def allocate(self, kind: str, size: int) -> int:
        """The address of new "device", "pinned" or "managed" memory."""

    @abstractmethod
    def free(self, kind: str, address: int) -> None: ...

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def upload(self, dst: int, src: int, size: int) -> None:
        """Copy host bytes to new device memory now, waiting for no stream's work."""

    @abstractmethod
    def prepare_copy(self, dst: int, src: int, size: int) -> Launch:
        """A copy among device and pinned memory, by a copy engine."""

    @abstractmethod
    def prepare_call(self, queue: Callable[[int], object]) -> Launch:
        """A launch that calls `queue` with the stream."""

    @abstractmethod
    def prepare_flags(self, flags: Sequence[Flag]) -> Launch:
        """Set or await the flags in order. Whoever sees one set also sees the earlier writes."""

    @abstractmethod
    def submit(self, launches: Sequence[Launch], stream: int, event: Event | None = None) -> bool:
        """Queue the launches, and then record `event`, unless a graph is capturing them.

        Returns whether the event was recorded.
        """

    def finish(self, launches: Sequence[Launch], stream: int) -> None:
        """Run the launches to their end, on a stream that is not being captured."""
        with uninterrupted():
            try:
                self.submit(launches, stream)
            finally:
                self.synchronize(stream)

    @abstractmethod
    def new_event(self) -> Event: ...

    @abstractmethod
    def new_stream(self, *, urgent: bool = False) -> int:
        """An `urgent` one has the highest priority."""

    @abstractmethod
    def free_stream(self, stream: int) -> None: ...

    @abstractmethod
    def release(self, event: Event) -> None:
        """Give back an event that nobody will ask about again."""

    @abstractmethod
    def happened(self, event: Event) -> bool: ...

    def urge(self, event: Event) -> None:  # noqa: B027
        """Make sure that the event happens even if nobody waits for it, as on a real GPU."""

    @abstractmethod
    def wait(self, event: Event) -> None:
        """Block until the event has happened."""

    @abstractmethod
    def follow(self, stream: int, event: Event) -> None:
        """Hold the stream's later work back until the event has happened."""

    @abstractmethod
    def synchronize(self, stream: int | None) -> None:
        """Block until the stream's work is done; with None, the work of all streams."""

    @abstractmethod
    def capturing(self, stream: int) -> bool:
        """Whether the stream's work is being recorded into a graph, and not run."""

    @abstractmethod
    def under_capture(self, *, anywhere: bool = False) -> bool:
        """Whether a graph is being captured on a current stream, or `anywhere` that we know of."""

    def record(self, stream: int, launches: Sequence[Launch] = ()) -> Event:
        """An event that happens once the stream's work so far, and these launches, are done."""
        event = self.new_event()
        self.submit(launches, stream, event)
        return event

    def order(self, stream: int, after: int) -> None:
        """Hold one stream's later work back until another's work so far is done."""
        if stream == after:
            return
        captured = (self.capturing(stream), self.capturing(after))
        if captured == (True, False):
            # A graph cannot depend on work outside it, so that work ends now.
            self.synchronize(after)
        elif captured == (False, True):
            raise capture_error()
        elif not all(captured) or LEGACY_STREAM not in (stream, after):
            self.link(stream, after)

    @abstractmethod
    def link(self, stream: int, after: int) -> None:
        """`order`, for streams that are both captured or neither, or for one to join a capture."""


def capture_error() -> ValueError:
    return ValueError(
        f"{current_call()} would have to wait for the GPU, but a CUDA graph is being captured; "
        "pass the capturing stream as stream=, or make the call before the capture"
    )
