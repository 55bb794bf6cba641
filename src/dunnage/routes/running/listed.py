"""An exchange whose messages the caller lists directly, with no pattern."""

from collections.abc import Mapping, Sequence

from ...layout import Layout, Move
from ...memory import View
from ...packing import Batch
from .prepared import PreparedExchange
from .schedule import ALIGNMENT, CACHED_BYTES, Schedule

# By rank: the parts of its message, each with the slot that it lies in.
Listed = Mapping[int, Sequence[tuple[int, Layout]]]


def listed_exchange(
    views: Sequence[View], ranks: Sequence[int], sent: Listed, received: Listed, direct: list[Move]
) -> PreparedExchange:
    """`ranks` are the peers and then this rank. The `direct` moves need no message."""
    sides = []
    for listed in (sent, received):
        moves, sizes = list[Move](), []
        for message, rank in enumerate(ranks, len(views)):
            size = 0
            for slot, layout in listed.get(rank, ()):
                moves += (move.shifted(0, size).between(slot, message) for move in layout.moves)
                size += layout.nbytes + ALIGNMENT - 1 & -ALIGNMENT
            sizes.append(size)
        sides.append((moves, sizes))
    (packing, (*leaving, local)), (unpacking, (*coming, _)) = sides
    large = {slot for slot, size in enumerate(leaving, len(views)) if size > CACHED_BYTES}
    unpack = [Batch(move.reversed() for move in unpacking)] if unpacking else []
    pack = Batch(packing + direct, streamed=large)
    schedule = Schedule(pack, unpack, leaving, coming, local, "listed exchange")
    return PreparedExchange(schedule, views, range(len(views)))
