"""Copies from selection to selection, with no message in between."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NoReturn

from ..layout import Datatype, Move, from_numpy, pair, sets_meet, signature_of, value_type
from ..memory import StreamLike, View, fix_in_place, libraries_of, uninterrupted
from .batch import Batch
from .calls import BlockingCall, Call, run
from .recent import recall, remember
from .selections import contents
from .transfers import Transfer, scratch
from .watching import Watch

# Selections whose loops do not line up go through a buffer of this size, on a host or a GPU.
_HOST_RELAY, _GPU_RELAY = 1 << 20, 32 << 20


class Copies:
    """Some copies, checked. All sources are read as they were before any copy."""

    def __init__(self, dsts: Sequence[object], srcs: Sequence[object]) -> None:
        self.target, self.source = target, source = (
            Transfer(dsts, "native"),
            Transfer(srcs, "native"),
        )
        for dst, dst_view, src, src_view in zip(dsts, target.views, srcs, source.views):  # noqa: B905
            _check_alike(dst, dst_view, src, src_view)
        target.check_writable()
        self.views = target.views + source.views
        self.overlap = _overlap(target, source)
        self.batch = None if self.overlap else _direct_batch(target, source)

    def run(self, stream: StreamLike) -> None:
        target, source = self.target, self.source
        if self.batch is not None:
            run(self.batch, self.views, target.libraries, source.libraries, stream)
            return
        size = nbytes = source.message.nbytes
        if not self.overlap:
            size = min(size, _GPU_RELAY if any(view.gpu for view in self.views) else _HOST_RELAY)
        relay = scratch(size, self.views, stream)
        with uninterrupted():
            for start in range(0, nbytes, size):
                piece = relay[: min(size, nbytes - start)]
                source.pack(start, start + len(piece), piece, stream)
                target.unpack(start, piece, stream, whole=False)


def copy_familiar(
    key: Hashable,
    views: Sequence[View],
    pairs: Callable[[], Sequence[tuple[object, object]]],
    stream: StreamLike = None,
) -> None:
    """Copy (dst, src) selections of some arrays, which `key` and the arrays' addresses determine.

    They are worked out only the first time. The arrays' libraries are taken to be written.
    """
    key = (key, *[view.address for view in views])
    call: BlockingCall | None = recall(key)
    if call is None:
        listed = pairs()
        copies = Copies([dst for dst, _ in listed], [src for _, src in listed])
        if copies.batch is None or not listed:
            copies.run(stream)
            return
        call = BlockingCall(copies.batch, [view.bare() for view in copies.views])
        remember(key, call, copies.batch.moves)
    call.run(libraries_of(views), stream)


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
        raise TypeError(f"cannot copy {src_type} to {dst_type}: a copy never casts")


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
    known: tuple[Batch | None] | None = recall((reads, writes))
    if known is None:
        moves: list[Move] = []
        for number, (read, written) in enumerate(zip(reads, writes, strict=True)):
            paired = pair(read, written)
            if paired is None:
                known = (None,)
                break
            moves += (move.between(len(writes) + number, number) for move in paired)
        known = known or (Batch(moves),)
        remember((reads, writes), known, target.message.moves + source.message.moves)
    return known[0]


class CopyPlan:
    """Copies that are checked and compiled once, and run together: `CopyPlan((dst, src), ...)`.

    Each follows the rules of `copy`, and all sources are read as they were before the run.
    """

    __module__ = "dunnage"

    def __init__(self, *pairs: tuple[object, object]) -> None:
        for entry in pairs:
            if not isinstance(entry, (tuple, list)) or len(entry) != 2:
                raise TypeError(f"a CopyPlan takes (dst, src) pairs, not {type(entry).__name__}")
        self._bind([dst for dst, _ in pairs], [src for _, src in pairs])

    def _bind(self, dsts: Sequence[object], srcs: Sequence[object]) -> None:
        copies = Copies(dsts, srcs)
        gpus = {view.gpu for view in copies.views}
        gpu = gpus.pop() if len(gpus) == 1 else None
        call = Call(copies.batch, copies.views, gpu, True) if gpu and copies.batch else None
        self._state = (
            copies,
            call,
            Watch(copies.views),
            [fix_in_place(view) for view in copies.views],
        )

    @property
    def nbytes(self) -> int:
        """The bytes that a run copies."""
        return self._state[0].source.message.nbytes

    def run(self, stream: StreamLike = None) -> None:
        """Run all the copies."""
        copies, call, watch, _ = self._state
        if watch.changed():
            self._bind(copies.target.selections, copies.source.selections)
            copies, call, _, _ = self._state
        if call is None:
            copies.run(stream)
        else:
            call.run(copies, copies.target.libraries, copies.source.libraries, stream)

    def __repr__(self) -> str:
        return f"<CopyPlan of {len(self._state[0].views) // 2} pair(s), {self.nbytes:,} bytes>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a CopyPlan holds addresses, so it cannot be pickled or copied")
