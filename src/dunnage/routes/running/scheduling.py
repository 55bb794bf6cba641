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
from ...packing import scalar_of
from ..fields import Form
from ..patterns.regions import Pattern, Region, Regions
from .schedule import BUFFERED, LATE, Messages, Operation, Schedule

# The round that brings messages back to the fields' own types, before any is combined.
_WIDENING = -(1 << 20)


def schedule_of(
    pattern: Pattern, rank: int, forms: Sequence[Form], operation: Operation
) -> Schedule:
    count = len(forms) if operation.in_place else len(forms) // 2
    draft = _Draft(pattern, rank, operation, len(forms))
    ends = [
        (src, dst, *_checked(pattern, forms[src], forms[dst], src, operation))
        for src, dst in enumerate(range(len(forms) - count, len(forms)))
    ]
    for _, dst, _, writer in ends if operation.op is None else ():
        draft.fill(dst, writer, pattern.fills(writer.stagger, writer.boundary, operation.padding))
    for _, dst, _, writer in ends if operation.zeroing else ():
        draft.fill(dst, writer, [((), b"")])
    for end in ends:
        (draft.copy if draft.copying else draft.combine)(*end)
    return draft.finish(f"{operation} of {[form.agreed() for form in forms[:count]]}")


class _Draft:
    def __init__(self, pattern: Pattern, rank: int, operation: Operation, fields: int) -> None:
        self._pattern, self._rank, self._operation = pattern, rank, operation
        self.copying = operation.op is None or (operation.op == "copy" and not operation.in_place)
        self._slots = {peer: n for n, peer in enumerate([*pattern.neighbours, rank], fields)}
        self._sent, self._received = Messages(self._slots, True), Messages(self._slots, False)
        # What needs no message.
        self._direct: list[Move] = []
        self._rounds: defaultdict[int, list[Move]] = defaultdict(list)
        self._constants: dict[bytes, int] = {}

    def _reserve(self, nbytes: int) -> int:
        """Room in this rank's own message."""
        self._sent.reserve(self._rank, nbytes)
        return self._received.reserve(self._rank, nbytes)

    def _regions(self, form: Form) -> tuple[Regions, Regions]:
        """Those that are read, and those that are written."""
        settings = (form.stagger, form.boundary)
        sources, targets = self._pattern.sources(*settings), self._pattern.targets(*settings)
        return (sources, targets) if self._operation.op is None else (targets, sources)

    def fill(self, dst: int, form: Form, fills: Iterable[tuple[Region, bytes]]) -> None:
        element = dtype_layout(form.dtype, "native")
        for region, value in fills:
            offset, loops = form.loops(region)
            if not all(turns for turns, _ in loops):
                continue
            value = value or bytes(element.nbytes)
            if value not in self._constants:
                self._constants[value] = self._reserve(len(value))
            for move in element.moves:
                move = move.reversed().shifted(self._constants[value], offset)
                for turns, step in reversed(loops):
                    move = enclose(move, Level(turns, Step(0), step))
                self._direct.append(move.between(self._slots[self._rank], dst))

    def copy(self, src: int, dst: int, reader: Form, writer: Form) -> None:
        (reads, writes), rank = self._regions(reader), self._rank
        for regions in (reads, writes) if self._operation.padding else ():
            regions[rank] = [self._pattern.owned(reader.stagger), *regions.get(rank, ())]
        if self._operation.own != BUFFERED and rank in reads:
            copies = _copies(reader, writer, reads[rank], writes[rank])
            if copies is not None:
                self._direct += (move.between(src, dst) for move in copies)
                del reads[rank], writes[rank]
        self._sent.add(src, reader, reads)
        self._received.add(dst, writer, writes)

    def combine(self, src: int, dst: int, reader: Form, writer: Form) -> None:
        combine = combining(str(self._operation.op), writer.dtype)
        combining(str(self._operation.op), reader.dtype)
        reads, writes = self._regions(reader)
        self._sent.add(src, reader, reads)
        self._received.add(dst, writer, writes)
        if self._operation.padding:
            owned = self._pattern.owned(reader.stagger)
            moves = _paired(reader.layout(owned), writer.layout(owned))
            self._direct += (move.between(src, dst) for move in moves)
        places = {
            (peer, number): self._place(dst, writer, peer, number, region)
            for peer, regions in writes.items()
            for number, region in enumerate(regions)
        }
        settings = (reader.stagger, reader.boundary)
        for turn, peer, number, within, into in self._pattern.contributions(*settings):
            packed, slot, start = places[peer, number]
            target = writer.layout(into) if turn >= 0 else packed.layout(into).shifted(start)
            self._rounds[turn] += (
                combine(move).between(slot, dst if turn >= 0 else slot)
                for move in _paired(packed.layout(within).shifted(start), target)
            )

    def _place(
        self, dst: int, form: Form, peer: int, number: int, region: Region
    ) -> tuple[Form, int, int]:
        """The form, the slot and the offset of a region that has come, in the field's own type."""
        packed, slot = form.packed(region), self._slots[peer]
        start = self._received.starts[dst, peer, number]
        if not form.conversion(region, False)[0]:
            return packed, slot, start
        whole = tuple(points._replace(start=0, step=Step(1)) for points in region)
        room, own = self._reserve(packed.whole().nbytes), self._slots[self._rank]
        self._rounds[_WIDENING] += (
            move.shifted(room, start).reversed().between(slot, own)
            for move in packed.carried(whole, False).moves
        )
        return packed, own, room

    def finish(self, description: str) -> Schedule:
        if self.copying:
            self._rounds[0] = [move.reversed() for move in self._received.moves]
        early = self._direct
        if self._operation.own == LATE:
            early = []
            self._rounds[0 if self.copying else _WIDENING] += self._direct
        constants = b""
        for value, start in self._constants.items():
            constants = constants.ljust(start, b"\0") + value
        parts = (self._sent, self._received, early, self._rounds)
        return Schedule(self._rank, *parts, description, constants)


def _checked(
    pattern: Pattern, reader: Form, writer: Form, number: int, operation: Operation
) -> tuple[Form, Form]:
    """The two forms, with the settings of the first."""
    name, forward = f"field {number}", operation.op is None
    if (reader.stagger or writer.stagger) and not pattern.has_edges:
        raise ValueError(f"{name} is staggered, which only a grid's fields can be")
    pattern.check_boundary(reader.stagger, reader.boundary, name)
    writer = writer._replace(stagger=reader.stagger, boundary=reader.boundary, wire=reader.wire)
    reader = _fitted(pattern, reader, name, forward, operation)
    if not operation.in_place:
        name = f"the out of field {number}"
        writer = _fitted(pattern, writer, name, not forward, operation)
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
    return reader, writer


def _fitted(pattern: Pattern, form: Form, name: str, is_source: bool, operation: Operation) -> Form:
    if not (operation.padding and is_source):
        pattern.check_shape(form.mesh_shape, form.stagger, name, is_source)
        return form
    owned = pattern.owned(form.stagger)
    if form.mesh_shape != (shape := tuple(points.turns for points in owned)):
        fitting = [a for a in range(len(form.shape)) if form.shape[a : a + form.axes] == shape]
        raise ValueError(
            f"{name} has the shape {form.mesh_shape} along its mesh axes, but this rank's owned "
            f"points, with no ghosts, have {shape}"
            + "".join(f"; did you mean axis={axis}?" for axis in fitting[:1])
        )
    return form._replace(origin=tuple(points.start for points in owned))


def _copies(
    reader: Form, writer: Form, reads: list[Region], writes: list[Region]
) -> list[Move] | None:
    """A rank that is its own neighbour copies directly, unless its records do not line up."""
    moves: list[Move] = []
    for source, target in zip(reads, writes, strict=True):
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
        moves += paired
    return moves


def _paired(source: Layout, target: Layout) -> list[Move]:
    moves = pair_layouts(source, target)
    assert moves is not None, "two layouts of one shape and one scalar always line up"
    return moves
