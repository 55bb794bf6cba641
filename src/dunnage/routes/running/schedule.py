"""The batches of moves that run a pattern on some fields, whatever their addresses.

The fields are in the first slots. Then come a message for each neighbour, one that stays on this
rank, and the constants.
"""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ...packing import Batch

# Each field's part of a message starts at a multiple of this, so that GPUs move wide words.
ALIGNMENT = 16
# A larger message is written with streaming stores, since only another core will read it.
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


class Schedule(NamedTuple):
    """`pack` fills the messages. When the neighbours' have come, the batches of `unpack` run."""

    pack: Batch
    unpack: list[Batch]
    # The bytes for each neighbour, from each, and of this rank's own message.
    sent: Sequence[int]
    received: Sequence[int]
    local: int
    # What two neighbours must agree on.
    description: str
    constants: bytes = b""


@lru_cache(256)
def signature_of(description: str) -> int:
    return int.from_bytes(hashlib.blake2b(description.encode(), digest_size=7).digest()) | 1 << 60
