"""The batches of moves that run a pattern on some fields, whatever their addresses.

The fields are in the first slots, then comes a message for each neighbour, and last one that
stays on this rank.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...layout import Move
from ...packing import Batch
from ..fields import Form
from ..patterns.regions import Regions

# Each field's part of a message starts at a multiple of this, so that GPUs move wide words.
_ALIGNMENT = 16

# Writing lines that another core has read is slow, unless the stores bypass the cache. A message
# up to this size is gathered in the cache and then streamed out; a larger one streams at once.
CACHED_BYTES = 256 << 10

# When a rank copies its own share: as it packs, as it unpacks, or through its own message.
EARLY, LATE, BUFFERED = range(3)


class Operation(NamedTuple):
    """`op` is None to go forward. Unless `in_place`, the fields read precede those written.

    With `padding`, a halo's source is an array of the owned points alone. With `zeroing`, a
    sum starts from zeros.
    """

    op: str | None = None
    in_place: bool = True
    own: int = EARLY
    padding: bool = False
    zeroing: bool = False

    def __str__(self) -> str:
        names = ("exchange", self.op) if self.in_place else ("forward run", f"reverse {self.op}")
        return str((("pad", "fold") if self.padding else names)[self.op is not None])


class Messages:
    """Messages being laid out, and the moves from the fields into them."""

    def __init__(self, slots: dict[int, int], reading: bool) -> None:
        self.slots, self._reading = slots, reading
        self.sizes = dict.fromkeys(slots, 0)
        self.moves: list[Move] = []
        self.starts: dict[tuple[int, int, int], int] = {}

    def reserve(self, peer: int, nbytes: int) -> int:
        start = -(-self.sizes[peer] // _ALIGNMENT) * _ALIGNMENT
        self.sizes[peer] = start + nbytes
        return start

    def add(self, field: int, form: Form, regions: Regions) -> None:
        for peer, parts in regions.items():
            size = self.reserve(peer, 0)
            for number, region in enumerate(parts):
                if form.wire:
                    # Only some of the regions may be in that type.
                    size = self.reserve(peer, 0)
                layout = form.carried(region, self._reading)
                self.starts[field, peer, number] = size
                self.moves += (
                    m.shifted(0, size).between(field, self.slots[peer]) for m in layout.moves
                )
                self.sizes[peer] = size = size + layout.nbytes


class Schedule:
    """`first` fills the messages. When the neighbours' have come, the batches of `then` run.

    A rank's own message starts with the `constants`, which nothing overwrites.
    """

    def __init__(
        self,
        rank: int,
        sent: Messages,
        received: Messages,
        direct: list[Move],
        rounds: dict[int, list[Move]],
        description: str,
        constants: bytes = b"",
    ) -> None:
        large = {
            slot
            for peer, slot in sent.slots.items()
            if peer != rank and sent.sizes[peer] > CACHED_BYTES
        }
        self.first = Batch(sent.moves + direct, streamed=large)
        self.then = [Batch(moves) for _, moves in sorted(rounds.items()) if moves]
        self.sent, self.received = sent.sizes, received.sizes
        self.description, self.constants = description, constants
        self.signature = int.from_bytes(hashlib.sha256(description.encode()).digest()[:8])


Scheduler = Callable[[Sequence[Form], Operation], Schedule]
