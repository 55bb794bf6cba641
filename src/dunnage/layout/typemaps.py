"""The three forms of a type map. Each of MPI's constructors builds one of them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .blocks import place_blocks
from .datatype import Datatype, Facts, Span, TypeMap, signature_of, type_layout
from .index import Integers, Step
from .integers import LIMIT
from .layouts import EMPTY, Layout, assemble, repeat, scalars
from .moves import Move
from .scalars import Basic, Datarep
from .signatures import Signature, scalar_signature

# Only a type that uses its parts over and over, each time differently, comes near this.
MOST_MOVES = 50_000


@dataclass(eq=False)
class Leaf(TypeMap):
    """One value, of one or two `parts`. `code` is NumPy's name for it, or for its bits."""

    basic: Basic
    parts: int
    code: str

    def facts(self) -> Facts:
        stored, portable = self.basic
        size = self.parts * stored.size
        return Facts(size, self.parts * portable.size, (0, size), None, stored.size)

    def lower(self, datarep: Datarep) -> Layout:
        return scalars(self.basic, self.parts, datarep)

    def signature(self) -> Signature:
        return scalar_signature(self.code)


@dataclass(eq=False)
class Loops(TypeMap):
    """Copies of a type under loops of (count, stride in bytes), outermost first."""

    element: Datatype
    loops: Sequence[tuple[int, int]]
    offset: int = 0

    def _copies(self) -> int:
        return math.prod(count for count, _ in self.loops)

    def facts(self) -> Facts:
        reaches = [(count - 1) * stride for count, stride in self.loops]
        low, high = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
        return _combine([(self.element, self._copies(), (self.offset + low, self.offset + high))])

    def lower(self, datarep: Datarep) -> Layout:
        layout = type_layout(self.element, datarep) if self._copies() else EMPTY
        for count, stride in reversed(self.loops):
            layout = repeat(layout, count, Step(stride))
        return layout.shifted(self.offset)

    def signature(self) -> Signature:
        return signature_of(self.element, self._copies())


@dataclass(eq=False)
class Blocks(TypeMap):
    """Block n is lengths[n] elements of types[kinds[n]], from offsets[n] on.

    With one type there are no `kinds`.
    """

    lengths: Integers
    offsets: Integers
    types: Sequence[Datatype]
    kinds: Integers | None = None

    def _groups(self) -> Iterator[tuple[Datatype, Integers | slice]]:
        """Each type in use, with the numbers of its blocks that are not empty."""
        if self.kinds is None:
            if self.lengths.any():
                yield (
                    self.types[0],
                    slice(None) if self.lengths.all() else np.flatnonzero(self.lengths),
                )
            return
        used = np.flatnonzero(self.lengths)
        used = used[np.argsort(self.kinds[used], kind="stable")]
        for chosen in np.split(used, np.flatnonzero(np.diff(self.kinds[used])) + 1):
            if len(chosen):
                yield self.types[self.kinds[chosen[0]]], chosen

    def facts(self) -> Facts:
        groups = [
            (element, *_copies_and_origins(element.extent, self.lengths[n], self.offsets[n]))
            for element, n in self._groups()
        ]
        # Unused types add nothing but their depth.
        return _combine(groups + [(element, 0, (0, 0)) for element in self.types])

    def lower(self, datarep: Datarep) -> Layout:
        sizes = np.array([element.packed_size(datarep) for element in self.types], np.int64)
        nbytes = self.lengths * (sizes if self.kinds is None else sizes[self.kinds])
        positions = np.cumsum(nbytes)
        positions -= nbytes
        moves: list[Move] = []
        for element, chosen in self._groups():
            if element.size:
                blocks = self.lengths[chosen], self.offsets[chosen], positions[chosen]
                for move in place_blocks(type_layout(element, datarep), element.extent, *blocks):
                    moves.append(move)
                    if len(moves) > MOST_MOVES:
                        raise ValueError(
                            f"this type has over {MOST_MOVES:,} differently shaped parts, "
                            "which is the limit"
                        )
        return assemble(moves, int(nbytes.sum()))

    def signature(self) -> Signature:
        if self.kinds is None:
            return signature_of(self.types[0], int(self.lengths.sum()) if self.types[0].size else 0)
        signature = Signature()
        for length, kind in zip(self.lengths.tolist(), self.kinds.tolist(), strict=True):
            signature = signature.then(signature_of(self.types[kind], length))
        return signature


def _copies_and_origins(extent: int, lengths: Integers, offsets: Integers) -> tuple[int, Span]:
    """How many elements the blocks hold, and the least and the greatest place of one."""
    if len(lengths) == 1:
        first, last = int(offsets[0]), int(offsets[0]) + (int(lengths[0]) - 1) * extent
        return int(lengths[0]), (min(first, last), max(first, last))
    low, high, longest = int(offsets.min()), int(offsets.max()), int(lengths.max())
    if max(longest * len(lengths), max(-low, high) + longest * abs(extent)) >= LIMIT:
        lengths, offsets = lengths.astype(object), offsets.astype(object)  # These cannot wrap.
    lasts = offsets + (lengths - 1) * extent
    return int(lengths.sum()), (min(low, int(lasts.min())), max(high, int(lasts.max())))


def _combine(groups: Iterable[tuple[Datatype, int, Span]]) -> Facts:
    """The facts of several groups. Each is a type, a count, and its least and greatest offset."""
    size = portable_size = nesting = 0
    data, markers, alignment = None, None, 1
    for element, copies, origins in groups:
        facts = element._facts
        nesting = max(nesting, facts.nesting)
        if copies:
            size += copies * facts.size
            portable_size += copies * facts.portable_size
            data, markers = (
                _widen(data, facts.data, origins),
                _widen(markers, facts.markers, origins),
            )
            alignment = max(alignment, facts.alignment)
    return Facts(size, portable_size, data, markers, alignment, nesting + 1)


def _widen(span: Span | None, part: Span | None, origins: Span) -> Span | None:
    if part is None:
        return span
    low, high = part[0] + origins[0], part[1] + origins[1]
    return (low, high) if span is None else (min(span[0], low), max(span[1], high))
