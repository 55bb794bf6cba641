"""Copies from selection to selection, with no message in between."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NoReturn

from ..layout import (
    Datatype,
    Move,
    from_numpy,
    pair_layouts,
    records_in,
    sets_meet,
    signature_of,
    value_type,
)
from ..memory import StreamLike, View, forbid_resize, uninterrupted
from .calls.batch import Batch
from .calls.binding import Binding, run_batch
from .calls.cache import recall, remember
from .calls.watching import Watch
from .selections.base import Selectable, contents
from .transfers import Transfer, scratch

# Selections whose loops do not line up go through a buffer of this size, on a host or a GPU.
_HOST_RELAY, _GPU_RELAY = 1 << 20, 32 << 20


class Copies:
    """Some copies, checked. All sources are read as they were before any copy."""

    target: Transfer
    source: Transfer

    def __init__(
        self, dsts: Sequence[object], srcs: Sequence[object], before: Copies | None = None
    ) -> None:
        self.target = target = Transfer(dsts, "native", before.target.message if before else None)
        self.source = source = Transfer(srcs, "native", before.source.message if before else None)
        # A plan accepts a reshaped array, if it has the same bytes in the same order.
        messages = (target.message, source.message)
        # The names of a record's fields can be changed in place.
        self.names = [
            (each, each.names) for v in target.views + source.views for each in records_in(v.dtype)
        ]
        if (
            before is None
            or self.names
            or messages != (before.target.message, before.source.message)
        ):
            for dst, dst_view, src, src_view in zip(dsts, target.views, srcs, source.views):  # noqa: B905
                _check_alike(dst, dst_view, src, src_view)
        source.message.check(unpacking=False)
        target.check_writable()
        self.views = target.views + source.views
        self.overlap = _overlap(target, source)
        direct = None if self.overlap else _direct_batch(target, source)
        self.batch = direct and target.in_order(direct, 0)

    def renamed(self) -> bool:
        return any(dtype.names is not names for dtype, names in self.names)

    def run(self, stream: StreamLike, name: Hashable = None) -> None:
        """With a `name`, the binding is cached for `run_cached`."""
        target, source = self.target, self.source
        if self.batch is not None:
            cache_as = None if name is None else (name, (*target.selections, *source.selections))
            written = range(len(target.views))
            run_batch(self.batch, self.views, written, stream, cache_as=cache_as)
            return
        size, casts = source.message.nbytes, source.message.casts or target.message.casts
        if not self.overlap:
            size = min(size, _GPU_RELAY if any(view.gpu for view in self.views) else _HOST_RELAY)
        relay = scratch(size, self.views, stream)
        with uninterrupted():
            for start, stop in source.message.spans(size, whole_casts=casts):
                piece = relay[: stop - start]
                source.pack(start, stop, piece, stream)
                target.unpack(start, piece, stream, whole=False)


def _check_alike(dst: object, dst_view: View, src: object, src_view: View) -> None:
    (dst_shape, dst_type), (src_shape, src_type) = contents(dst, dst_view), contents(src, src_view)
    if isinstance(dst_type, Datatype) or isinstance(src_type, Datatype):
        written, read = (
            signature_of(
                t if isinstance(t, Datatype) else from_numpy(value_type(t)), math.prod(shape)
            )
            for shape, t in ((dst_shape, dst_type), (src_shape, src_type))
        )
        if written.length != read.length:
            raise ValueError(f"cannot copy {read.length:,} values to {written.length:,}")
        if written != read:
            raise TypeError(
                f"cannot copy {src_type!s:.200} to {dst_type!s:.200}: they hold different "
                "sequences of scalars, and a copy never casts"
            )
    elif dst_shape != src_shape:
        raise ValueError(f"cannot copy shape {src_shape} to shape {dst_shape}")
    elif dst_type != src_type and value_type(dst_type) != value_type(src_type):
        raise TypeError(
            f"cannot copy {src_type} to {dst_type}: a copy never casts without dunnage.cast"
        )


def _overlap(target: Transfer, source: Transfer) -> bool:
    """Whether any destination shares a byte with any source."""
    writes, reads = (
        [(layout, view.address) for layout, view in zip(side.message.layouts, side.views)]  # noqa: B905
        for side in (target, source)
    )
    if len(writes) == 1:
        (written, at), (read, other) = writes[0], reads[0]
        if written.bounds[1] + at <= read.bounds[0] + other:
            return False
        if read.bounds[1] + other <= written.bounds[0] + at:
            return False
    origin = writes[0][1] if writes else 0
    key = (target.message, source.message, *[at - origin for _, at in writes + reads])
    overlap: bool | None = recall(key)
    if overlap is None:
        overlap = sets_meet(writes, reads)
        remember(key, overlap, target.message.moves + source.message.moves)
    return overlap


def _direct_batch(target: Transfer, source: Transfer) -> Batch | None:
    writes, reads = target.message.layouts, source.message.layouts
    # In a tuple, so that having no batch can be remembered too.
    known: tuple[Batch | None] | None = recall((reads, writes))
    if known is None:
        moves: list[Move] = []
        for number, (read, written) in enumerate(zip(reads, writes, strict=True)):
            paired = pair_layouts(read, written)
            if paired is None:
                known = (None,)
                break
            moves += (move.between(len(writes) + number, number) for move in paired)
        known = known or (Batch(moves),)
        remember((reads, writes), known, target.message.moves + source.message.moves)
    return known[0]


class CopyPlan:
    """Copies that are checked and compiled once, and run together: `CopyPlan((dst, src), ...)`.

    Each follows the rules of `copy`, and all sources are read as they were before the run. Where
    two destinations overlap, the later one wins.

    Raises:
        TypeError, ValueError: if a pair does not match.

    >>> u = np.array([0, 1, 2, 0])
    >>> dn.CopyPlan((u[:1], u[2:3]), (u[3:], u[1:2])).run()
    >>> u.tolist()
    [2, 1, 2, 1]
    """

    def __init__(self, *pairs: tuple[Selectable, Selectable]) -> None:
        for entry in pairs:
            if not isinstance(entry, (tuple, list)) or len(entry) != 2:
                raise TypeError(f"a CopyPlan takes (dst, src) pairs, not {type(entry).__name__}")
        self._bind(Copies([dst for dst, _ in pairs], [src for _, src in pairs]))

    def _bind(self, copies: Copies) -> None:
        written = range(len(copies.target.views))
        binding = Binding(copies.batch, [], written, copies.views) if copies.batch else None
        fixed = [forbid_resize(view) for view in copies.views]
        self._state = (copies, binding, Watch(copies.views), fixed)

    @property
    def nbytes(self) -> int:
        """The bytes that a run copies."""
        return self._state[0].source.message.nbytes

    def run(self, stream: StreamLike = None) -> None:
        """Run all the copies. With a GPU's `stream` they are only queued."""
        copies, binding, watch, _ = self._state
        if watch.changed() or (copies.names and copies.renamed()):
            self._bind(Copies(copies.target.selections, copies.source.selections, copies))
            copies, binding, _, _ = self._state
        if binding is None:
            copies.run(stream)
        else:
            binding.run((), (None, b"", None), stream)

    def __repr__(self) -> str:
        return f"<CopyPlan of {len(self._state[0].views) // 2} pair(s), {self.nbytes:,} bytes>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a CopyPlan holds addresses, so it cannot be pickled or copied")
