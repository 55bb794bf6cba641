"""The batches of moves that exchange or accumulate some fields, whatever their addresses.

The fields are in the first slots, then comes a message for each neighbour, and last one that
stays on this rank.
"""

import hashlib
from collections.abc import Callable, Sequence

from ..layout import Layout, Move, combining, pair, repeats_a_byte
from ..packing import Batch
from .fields import Form
from .patterns import Pattern, Region, Regions

EXCHANGE = "exchange"

# Each field's part of a message starts at a multiple of this, so that GPUs move wide words.
_ALIGNMENT = 16

# Writing lines that another core has read is slow, unless the stores bypass the cache. A message
# up to this size is gathered in the cache and then streamed out; a larger one streams at once.
CACHED_BYTES = 256 << 10


class Messages:
    """Messages being laid out, and the moves from the fields into them."""

    def __init__(self, slots: dict[int, int]) -> None:
        self.slots = slots
        self.sizes = dict.fromkeys(slots, 0)
        self.moves: list[Move] = []
        self.starts: dict[tuple[int, int, int], int] = {}

    def add(self, field: int, form: Form, regions: Regions) -> None:
        for peer, parts in regions.items():
            size = -(-self.sizes[peer] // _ALIGNMENT) * _ALIGNMENT
            for number, region in enumerate(parts):
                layout = form.layout(region)
                self.starts[field, peer, number] = size
                self.moves += (
                    m.shifted(0, size).between(field, self.slots[peer]) for m in layout.moves
                )
                size += layout.nbytes
            self.sizes[peer] = size


class Schedule:
    """`first` fills the messages. When the neighbours' have come, the batches of `then` run."""

    def __init__(
        self,
        rank: int,
        sent: Messages,
        received: Messages,
        direct: list[Move],
        rounds: dict[int, list[Move]],
        description: str,
    ) -> None:
        large = {
            slot
            for peer, slot in sent.slots.items()
            if peer != rank and sent.sizes[peer] > CACHED_BYTES
        }
        self.first = Batch(sent.moves + direct, streamed=large)
        self.then = [Batch(moves) for _, moves in sorted(rounds.items()) if moves]
        self.sent, self.received = sent.sizes, received.sizes
        self.description = description
        self.signature = int.from_bytes(hashlib.sha256(description.encode()).digest()[:8])


Scheduler = Callable[[Sequence[Form], str], Schedule]


def schedule_of(pattern: Pattern, rank: int, forms: Sequence[Form], operation: str) -> Schedule:
    """The schedule for fields that all lie on one mesh."""
    slots = {peer: n for n, peer in enumerate([*pattern.neighbours, rank], len(forms))}
    sent, received = Messages(slots), Messages(slots)
    direct: list[Move] = []
    rounds: dict[int, list[Move]] = {}
    for field, form in enumerate(forms):
        pattern.check_shape(form.mesh_shape, form.stagger, f"field {field}")
        if repeats_a_byte(form.whole()):
            raise ValueError(f"field {field} names some bytes twice, so it cannot be written")
        owned, ghosts = pattern.owned(form.stagger), pattern.ghosts(form.stagger)
        if operation == EXCHANGE:
            copies = _copies(form, owned.get(rank, []), ghosts.get(rank, []))
            if copies is not None and rank in owned:
                direct += (move.between(field, field) for move in copies)
                del owned[rank], ghosts[rank]
            sent.add(field, form, owned)
            received.add(field, form, ghosts)
            continue
        combine = combining(operation, form.dtype)
        sent.add(field, form, ghosts)
        received.add(field, form, owned)
        for turn, peer, number, within, region in pattern.contributions(form.stagger):
            source = form.packed(owned[peer][number]).layout(within)
            moves = _paired(
                source.shifted(received.starts[field, peer, number]), form.layout(region)
            )
            rounds.setdefault(turn, []).extend(
                combine(m).between(slots[peer], field) for m in moves
            )
    if operation == EXCHANGE:
        rounds[0] = [move.reversed() for move in received.moves]

    description = f"{operation} of {[form.agreed() for form in forms]}"
    return Schedule(rank, sent, received, direct, rounds, description)


def _copies(form: Form, owned: list[Region], ghosts: list[Region]) -> list[Move] | None:
    """A rank that is its own neighbour copies directly, unless its records do not line up."""
    moves: list[Move] = []
    for source, target in zip(owned, ghosts, strict=True):
        paired = pair(form.layout(source), form.layout(target))
        if paired is None:
            return None
        moves += paired
    return moves


def _paired(source: Layout, target: Layout) -> list[Move]:
    moves = pair(source, target)
    assert moves is not None, "two layouts of one shape and one scalar always line up"
    return moves
