"""The batches of moves that run a pattern on some fields, whatever their addresses.

The fields are in the first slots, then comes a message for each neighbour, and last one that
stays on this rank.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...layout import Layout, Move, combining, pair, repeats_a_byte
from ...packing import Batch
from ..fields import Form
from ..patterns.regions import Pattern, Region, Regions

# Each field's part of a message starts at a multiple of this, so that GPUs move wide words.
_ALIGNMENT = 16

# Writing lines that another core has read is slow, unless the stores bypass the cache. A message
# up to this size is gathered in the cache and then streamed out; a larger one streams at once.
CACHED_BYTES = 256 << 10

# When a rank copies its own share: as it packs, as it unpacks, or through its own message.
EARLY, LATE, BUFFERED = range(3)


class Operation(NamedTuple):
    """`op` is None to go forward. Unless `in_place`, the fields read precede those written."""

    op: str | None = None
    in_place: bool = True
    own: int = EARLY

    def __str__(self) -> str:
        names = ("exchange", self.op) if self.in_place else ("forward run", f"reverse {self.op}")
        return str(names[self.op is not None])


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


Scheduler = Callable[[Sequence[Form], Operation], Schedule]


def schedule_of(
    pattern: Pattern, rank: int, forms: Sequence[Form], operation: Operation
) -> Schedule:
    """The schedule for fields that all lie on one pattern."""
    op, in_place, own = operation
    count = len(forms) if in_place else len(forms) // 2
    slots = {peer: n for n, peer in enumerate([*pattern.neighbours, rank], len(forms))}
    sent, received = Messages(slots), Messages(slots)
    direct: list[Move] = []
    rounds: dict[int, list[Move]] = {}
    copying = op is None or (op == "copy" and not in_place)
    for src, dst in enumerate(range(len(forms) - count, len(forms))):
        reader, writer = forms[src], forms[dst]
        _check(pattern, reader, writer, src, operation)
        reads, writes = pattern.sources(reader.stagger), pattern.targets(reader.stagger)
        reads, writes = (reads, writes) if op is None else (writes, reads)
        if copying and own != BUFFERED and rank in reads:
            copies = _copies(reader, writer, reads[rank], writes[rank])
            if copies is not None:
                direct += (move.between(src, dst) for move in copies)
                del reads[rank], writes[rank]
        sent.add(src, reader, reads)
        received.add(dst, writer, writes)
        if copying:
            continue
        combine = combining(str(op), writer.dtype)
        combining(str(op), reader.dtype)
        for turn, peer, number, within, into in pattern.contributions(writer.stagger):
            packed, start = writer.packed(writes[peer][number]), received.starts[dst, peer, number]
            target = writer.layout(into) if turn >= 0 else packed.layout(into).shifted(start)
            rounds.setdefault(turn, []).extend(
                combine(move).between(slots[peer], dst if turn >= 0 else slots[peer])
                for move in _paired(packed.layout(within).shifted(start), target)
            )
    if copying:
        rounds[0] = [move.reversed() for move in received.moves] + direct * (own == LATE)
    description = f"{operation} of {[form.agreed() for form in forms[:count]]}"
    return Schedule(rank, sent, received, direct * (own == EARLY), rounds, description)


def _check(pattern: Pattern, reader: Form, writer: Form, number: int, operation: Operation) -> None:
    name, forward = f"field {number}", operation.op is None
    if (reader.stagger or writer.stagger) and not pattern.staggers:
        raise ValueError(f"{name} is staggered, which only a grid's fields can be")
    pattern.check_shape(reader.mesh_shape, reader.stagger, name, forward)
    if not operation.in_place:
        name = f"the out of field {number}"
        pattern.check_shape(writer.mesh_shape, writer.stagger, name, not forward)
        (kind, *components), (other_kind, *others) = reader.agreed(), writer.agreed()
        if kind != other_kind:
            raise TypeError(f"{name} holds {other_kind}, but the field holds {kind}")
        if components != others:
            raise ValueError(
                f"{name} has the shape {writer.shape}, whose components differ from those of the "
                f"field's {reader.shape}"
            )
    if repeats_a_byte(writer.whole()):
        raise ValueError(f"{name} names some bytes twice, so it cannot be written")


def _copies(
    reader: Form, writer: Form, reads: list[Region], writes: list[Region]
) -> list[Move] | None:
    """A rank that is its own neighbour copies directly, unless its records do not line up."""
    moves: list[Move] = []
    for source, target in zip(reads, writes, strict=True):
        paired = pair(reader.layout(source), writer.layout(target))
        if paired is None:
            return None
        moves += paired
    return moves


def _paired(source: Layout, target: Layout) -> list[Move]:
    moves = pair(source, target)
    assert moves is not None, "two layouts of one shape and one scalar always line up"
    return moves
