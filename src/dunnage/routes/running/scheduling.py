"""Working out the schedule of fields that all lie on one pattern."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ...layout import (
    Layout,
    Level,
    Move,
    Step,
    combining,
    dtype_layout,
    enclose,
    pair_layouts,
    repeats_a_byte,
)
from ...packing import Batch, scalar_of
from ..fields import FieldForm
from ..patterns.regions import Pattern, Region, Regions
from .schedule import ALIGNMENT, BUFFERED, CACHED_BYTES, LATE, Operation, Schedule

# The round that converts messages back to the fields' own types, before any is combined.
_WIDENING = -(1 << 20)

# One field: the slot and the form of its array for each of this rank's blocks.
_Blocks = list[tuple[int, FieldForm]]


def schedule_of(pattern: Pattern, forms: Sequence[FieldForm], operation: Operation) -> Schedule:
    slots, forward = list(enumerate(forms)), operation.op is None
    read = len(forms) // 2 if pattern.blocks is None else pattern.blocks[not forward]
    sides = (slots, slots) if operation.in_place else (slots[:read], slots[read:])
    fields = (
        [sides] if pattern.blocks and forms else [([a], [b]) for a, b in zip(*sides, strict=True)]
    )
    ends = [_checked(pattern, *field, operation) for field in fields]
    draft, firsts = _Draft(pattern, operation, len(forms)), [(r + w)[0][1] for r, w in ends]
    for (_, writer), first in zip(ends, firsts, strict=True):
        if forward:
            draft.fill(writer, pattern.fills(first.stagger, first.boundary, operation.padding))
        if operation.zeroing:
            draft.fill(writer, [(block, (), b"") for block in range(len(writer))])
    for end, first in zip(ends, firsts, strict=True):
        (draft.copy if draft.copying else draft.combine)(*end, first)
    return draft.finish(description_of(operation, firsts))


def description_of(operation: Operation, forms: Sequence[FieldForm]) -> str:
    return f"{operation} of {[form.agreed() for form in forms]}"


class _Messages:
    """Messages being laid out, and the moves from the fields into them."""

    def __init__(self, slots: dict[int, int], reading: bool) -> None:
        self.slots, self._reading = slots, reading
        self.sizes = dict.fromkeys(slots, 0)
        self.moves: list[Move] = []
        # Where the regions of the last field start, by their peer and their number.
        self.starts: dict[tuple[int, int], int] = {}

    def reserve(self, peer: int, nbytes: int) -> int:
        start = self.sizes[peer] + ALIGNMENT - 1 & -ALIGNMENT
        self.sizes[peer] = start + nbytes
        return start

    def add(self, field: _Blocks, regions: Regions) -> None:
        for peer, parts in regions.items():
            size = self.reserve(peer, 0)
            for number, (block, region) in enumerate(parts):
                slot, form = field[block]
                if form.wire:
                    # Only some regions are converted, so each starts at an aligned offset.
                    size = self.reserve(peer, 0)
                layout = form.carried(region, self._reading)
                self.starts[peer, number] = size
                self.moves += (
                    m.shifted(0, size).between(slot, self.slots[peer]) for m in layout.moves
                )
                self.sizes[peer] = size = size + layout.nbytes


class _Draft:
    def __init__(self, pattern: Pattern, operation: Operation, fields: int) -> None:
        self._pattern, self._rank, self._operation = pattern, pattern.rank, operation
        self._fields = fields
        self.copying = operation.op is None or (operation.op == "copy" and not operation.in_place)
        self._slots = {peer: n for n, peer in enumerate([*pattern.neighbours, self._rank], fields)}
        self._sent, self._received = _Messages(self._slots, True), _Messages(self._slots, False)
        # The moves that need no message.
        self._direct: list[Move] = []
        self._rounds: defaultdict[int, list[Move]] = defaultdict(list)
        self._constants = b""
        self._constant_starts: dict[bytes, int] = {}

    def _regions(self, form: FieldForm) -> tuple[Regions, Regions]:
        """The regions that are read, and those that are written."""
        settings = (form.stagger, form.boundary)
        sources, targets = self._pattern.sources(*settings), self._pattern.targets(*settings)
        return (sources, targets) if self._operation.op is None else (targets, sources)

    def fill(self, field: _Blocks, fills: Iterable[tuple[int, Region, bytes]]) -> None:
        for block, region, value in fills:
            dst, form = field[block]
            element, (offset, loops) = dtype_layout(form.dtype, "native"), form.loops(region)
            if not all(turns for turns, _ in loops):
                continue
            value = value or bytes(element.nbytes)
            if value not in self._constant_starts:
                self._constant_starts[value] = len(self._constants)
                self._constants += value + bytes(-len(value) % ALIGNMENT)
            for move in element.moves:
                move = move.reversed().shifted(self._constant_starts[value], offset)
                for turns, step in reversed(loops):
                    move = enclose(move, Level(turns, Step(0), step))
                self._direct.append(move.between(self._slots[self._rank] + 1, dst))

    def copy(self, reader: _Blocks, writer: _Blocks, settings: FieldForm) -> None:
        (reads, writes), rank = self._regions(settings), self._rank
        for regions in (reads, writes) if self._operation.padding else ():
            regions[rank] = [(0, self._pattern.owned(settings.stagger)), *regions.get(rank, ())]
        if self._operation.own != BUFFERED and rank in reads:
            copies = _copies(reader, writer, reads[rank], writes[rank])
            if copies is not None:
                self._direct += copies
                del reads[rank], writes[rank]
        self._sent.add(reader, reads)
        self._received.add(writer, writes)

    def combine(self, reader: _Blocks, writer: _Blocks, settings: FieldForm) -> None:
        for _, form in reader + writer:
            combine = combining(str(self._operation.op), form.dtype)
        reads, writes = self._regions(settings)
        self._sent.add(reader, reads)
        self._received.add(writer, writes)
        if self._operation.padding:
            ((src, source),), ((dst, target),) = reader, writer
            owned = self._pattern.owned(settings.stagger)
            moves = _paired(source.layout(owned), target.layout(owned))
            self._direct += (move.between(src, dst) for move in moves)
        places = {
            (peer, number): (*writer[block], *self._place(writer[block][1], peer, number, region))
            for peer, regions in writes.items()
            for number, (block, region) in enumerate(regions)
        }
        contributions = self._pattern.contributions(settings.stagger, settings.boundary)
        for turn, peer, number, within, into in contributions:
            dst, form, packed, slot, start = places[peer, number]
            there = form.layout(into) if turn >= 0 else packed.layout(into).shifted(start)
            self._rounds[turn] += (
                combine(move).between(slot, dst if turn >= 0 else slot)
                for move in _paired(packed.layout(within).shifted(start), there)
            )

    def _place(
        self, form: FieldForm, peer: int, number: int, region: Region
    ) -> tuple[FieldForm, int, int]:
        """The form, the slot and the offset of a region that has come, in the field's own type."""
        packed, slot = form.packed(region), self._slots[peer]
        start = self._received.starts[peer, number]
        if not form.conversion(region, False)[0]:
            return packed, slot, start
        whole = tuple(points._replace(start=0, step=Step(1)) for points in region)
        for messages in (self._sent, self._received):
            room, own = messages.reserve(self._rank, packed.whole().nbytes), self._slots[self._rank]
        self._rounds[_WIDENING] += (
            move.shifted(room, start).reversed().between(slot, own)
            for move in packed.carried(whole, False).moves
        )
        return packed, own, room

    def finish(self, description: str) -> Schedule:
        if self.copying:
            self._rounds[0] = [move.reversed() for move in self._received.moves]
        early, peers = self._direct, self._pattern.neighbours
        if self._operation.own == LATE:
            early = []
            self._rounds[0 if self.copying else _WIDENING] += self._direct
        sent, received = (
            [each.reserve(p, 0) for p in peers] for each in (self._sent, self._received)
        )
        large = {self._slots[p] for p, size in zip(peers, sent, strict=True) if size > CACHED_BYTES}
        targets = range(self._fields * self._pattern.is_slab)
        unpack = [
            Batch(moves, streamed=targets) for _, moves in sorted(self._rounds.items()) if moves
        ]
        pack, local = Batch(self._sent.moves + early, streamed=large), self._sent.sizes[self._rank]
        return Schedule(pack, unpack, sent, received, local, description, self._constants)


def _checked(
    pattern: Pattern, reader: _Blocks, writer: _Blocks, operation: Operation
) -> tuple[_Blocks, _Blocks]:
    """Check a field's input and output, and give both the settings of its first array."""
    (number, first), forward = (reader + writer)[0], operation.op is None
    name = f"field {number}"
    if not pattern.has_edges and (first.stagger or writer[0][1].stagger if writer else False):
        raise ValueError(f"{name} is staggered, which only a grid's fields can be")
    pattern.check_boundary(first.stagger, first.boundary, name)
    reader = _fitted(pattern, reader, first, name, forward, operation)
    if operation.in_place:
        writer = reader
    else:
        name = f"the out of field {number}"
        writer = _fitted(pattern, writer, first, name, not forward, operation)
    kind, *components = first.agreed()
    for _, form in writer:
        other_kind, *others = form.agreed()
        if kind != other_kind:
            raise TypeError(f"{name} holds {other_kind}, but the field holds {kind}")
        if components != others:
            raise ValueError(
                f"{name} has the shape {form.shape}, whose components differ from those of the "
                f"field's {first.shape}"
            )
        if repeats_a_byte(form.whole()):
            raise ValueError(f"{name} names some bytes twice, so it cannot be written")
    return reader, writer


def _fitted(
    pattern: Pattern,
    field: _Blocks,
    first: FieldForm,
    name: str,
    is_source: bool,
    operation: Operation,
) -> _Blocks:
    fitted = []
    for block, (slot, form) in enumerate(field):
        if form[5:8] != first[5:8]:
            form = form._replace(stagger=first.stagger, boundary=first.boundary, wire=first.wire)
        if not (operation.padding and is_source):
            pattern.check_shape(form.mesh_shape, form.stagger, name, is_source, block)
        else:
            owned = pattern.owned(form.stagger)
            if form.mesh_shape != (shape := tuple(points.turns for points in owned)):
                axes = [a for a in range(len(form.shape)) if form.shape[a : a + form.axes] == shape]
                raise ValueError(
                    f"{name} has the shape {form.mesh_shape} along its mesh axes, but this rank's "
                    f"owned points, with no ghosts, have {shape}"
                    + "".join(f"; did you mean axis={axis}?" for axis in axes[:1])
                )
            form = form._replace(origin=tuple(points.start for points in owned))
        fitted.append((slot, form))
    return fitted


def _copies(
    readers: _Blocks,
    writers: _Blocks,
    reads: list[tuple[int, Region]],
    writes: list[tuple[int, Region]],
) -> list[Move] | None:
    """A rank that is its own neighbour copies directly, unless its records do not line up."""
    moves: list[Move] = []
    for (had, source), (wanted, target) in zip(reads, writes, strict=True):
        (src_slot, reader), (dst_slot, writer) = readers[had], writers[wanted]
        paired = pair_layouts(reader.layout(source), writer.layout(target))
        if paired is None:
            return None
        wire, negated = reader.conversion(source, True)
        if wire or negated:
            src, dst = scalar_of(reader.dtype), scalar_of(writer.dtype)
            src = src._replace(via=wire, negated=negated)
            for n, move in enumerate(paired):
                runs = (
                    r._replace(length=r.src_size // src.size, src=src, dst=dst) for r in move.item
                )
                paired[n] = move._replace(item=tuple(runs))
        moves += (move.between(src_slot, dst_slot) for move in paired)
    return moves


def _paired(source: Layout, target: Layout) -> list[Move]:
    moves = pair_layouts(source, target)
    assert moves is not None, "two layouts of one shape and one scalar always line up"
    return moves
