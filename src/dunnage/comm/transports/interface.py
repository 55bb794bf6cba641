"""What a transport does for exchanges that a stream runs by itself."""

from collections.abc import Sequence
from typing import NamedTuple

from ...memory import Flag, Launch, View

# A plan has buffers for even runs, for odd ones, and for those that a graph has captured.
TURNS, CAPTURED = 3, 2
# A float whose bits are all set is NaN.
SPOILT = 0xFF


class Awaited(NamedTuple):
    """Work that holds a stream up until some peers have done their part."""

    peers: Sequence[int]
    work: Flag | Launch


Queued = list[Flag | Launch | Awaited]


class StreamTransport:
    """A plan's payloads to and from some peers, which its stream moves with no help from the host.

    `outboxes` and `inboxes` have each peer's buffer for each turn. The methods return the work to
    queue around the launches that pack and unpack.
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

    def check(self) -> None:
        """Raise if a run that has finished went wrong."""

    def release(self) -> None:
        """After a fault, from any thread: let a stream that is waiting go on, with SPOILT bytes."""

    def note_capture(self) -> None:
        """A graph has captured a run."""

    def close(self) -> None:
        """Unmap the peers' memory. Ours is kept until they have done the same."""
