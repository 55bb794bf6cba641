"""The selections of one call, checked, and moved to or from their message."""

import math
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ..layout import Datarep, Layout, array_layout, first_meeting, share_a_byte
from ..memory import (
    StreamLike,
    View,
    check_write,
    libraries_of,
    new_bytes,
    view_of,
)
from .calls.batch import Batch, Rounds
from .calls.binding import main_gpu, run_batch
from .calls.cache import recall, remember
from .messages import Message, message_of
from .overflow import OVERFLOW, new_flag
from .selections.base import contents, layout_of, view_under

_BYTE = np.dtype(np.uint8)
_OTHER_SIZES = {"f": (2, 4, 8), "c": (8, 16), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8)}


class Transfer:
    """Some selections, with views of their arrays as they are now, and their message."""

    __slots__ = ("libraries", "message", "selections", "views")

    def __init__(
        self, selections: Sequence[object], datarep: Datarep, like: Message | None = None
    ) -> None:
        self.selections = selections
        self.views: list[View] = []
        layouts, foreign = [], False
        for selection in selections:
            view = view_under(selection)
            self.views.append(view)
            layouts.append(layout_of(selection, view, datarep))
            foreign = foreign or view.library is not None
        key = tuple(layouts)
        self.message = (
            like if like is not None and like.layouts == key else message_of(key, datarep)
        )
        self.libraries = libraries_of(self.views) if foreign else []

    @property
    def _slots(self) -> range:
        return range(1, 1 + len(self.views))

    def new_buffer(self, nbytes: int, stream: StreamLike) -> Any:
        """Room for message bytes, on the first GPU among the selections or else on the host."""
        return new_bytes(nbytes, main_gpu(self.views, None), may_wait=stream is None)

    def check_buffer(self, view: View, nbytes: int | None, name: str) -> int:
        """The size of a buffer for message bytes, if it is one and has that size."""
        size = view.contiguous_bytes()
        if size is None:
            raise ValueError(
                f"{name} must be contiguous in C order, but has shape {view.shape} and strides "
                f"{view.strides}"
            )
        if view.dtype.hasobject:
            raise TypeError(f"{name} must hold bytes or numbers, not {view.dtype}")
        if name == "out" and view.readonly:
            raise ValueError("out is read-only")
        if nbytes is not None and size != nbytes:
            raise ValueError(self.wrong_size(name, size, nbytes))
        return size

    def wrong_size(self, name: str, size: int, nbytes: int) -> str:
        if nbytes != self.message.nbytes:
            return f"{name} holds {size:,} bytes, but the range takes {nbytes:,}"
        text = f"{name} holds {size:,} bytes, but these selections take {nbytes:,}"
        held = [contents(*pair) for pair in zip(self.selections, self.views, strict=True)]
        if len({str(dtype) for _, dtype in held}) != 1:
            return text
        count, dtype = sum(math.prod(shape) for shape, _ in held), held[0][1]
        text += f" ({count:,} x {dtype!s:.200})"
        kind = dtype.kind if isinstance(dtype, np.dtype) else ""
        if name != "out" and count and size / count in _OTHER_SIZES.get(kind, ()):
            text += f". Was it packed as {np.dtype(f'{kind}{size // count}')}?"
        return text

    def check_writable(self) -> None:
        check_write(self.libraries)
        self.message.check(unpacking=True)
        for number, view in enumerate(self.views):
            if view.readonly or (
                isinstance(view.array, np.ndarray) and not view.array.flags.writeable
            ):
                raise ValueError(f"{self._name(number)} is read-only, so it cannot be written")
        if (repeating := self.message.first_repeating) is not None:
            raise ValueError(
                f"{self._name(repeating)} names some bytes twice (through a repeated "
                "index, a zero stride or overlapping parts), so it cannot be written"
            )

    def _name(self, number: int) -> str:
        return "the destination" if len(self.views) == 1 else f"selection {number}"

    def meets(self, buffer: View, nbytes: int) -> bool:
        """Whether any selection shares a byte with a contiguous buffer."""
        for view, layout in zip(self.views, self.message.layouts):  # noqa: B905
            distance, (low, high) = buffer.address - view.address, layout.bounds
            if low < distance + nbytes and distance < high:
                key = (layout, distance, nbytes)
                meets = recall(key)
                if meets is None:
                    meets = share_a_byte(layout, _bytes_layout(nbytes), distance)
                    remember(key, meets, layout.moves)
                if meets:
                    return True
        return False

    def rounds(self) -> list[range]:
        """Split the selections into consecutive ranges, within which no two share a byte."""
        if len(self.views) < 2:
            return [range(len(self.views))]
        origin = self.views[0].address
        placed = [(each, v.address - origin) for each, v in zip(self.message.layouts, self.views)]  # noqa: B905
        spans = sorted((at + each.bounds[0], at + each.bounds[1]) for each, at in placed)
        if all(before[1] <= after[0] for before, after in pairwise(spans)):
            return [range(len(placed))]

        def runs(part: range) -> list[range]:
            if len(part) < 2 or first_meeting(placed[part.start : part.stop]) is None:
                return [part]
            return runs(part[: len(part) // 2]) + runs(part[len(part) // 2 :])

        key = ("rounds", *placed)
        return recall(key) or remember(key, runs(range(len(placed))), self.message.moves)

    def in_order(self, batch: Batch, first_slot: int) -> Batch:
        """A batch that writes these selections, such that where two overlap the later one wins."""
        if len(rounds := self.rounds()) == 1:
            return batch
        key = (batch, first_slot, *rounds)
        ordered: Batch | None = recall(key)
        if ordered is None:
            parts = [[m for m in batch.moves if m.dst_slot - first_slot in run] for run in rounds]
            ordered = Rounds([Batch(moves) for moves in parts if moves] or [batch])
            remember(key, ordered, batch.moves)
        return ordered

    def pack(
        self,
        start: int,
        stop: int,
        out: Any,
        stream: StreamLike,
        wait: bool = False,
        name: Hashable = None,
    ) -> Any:
        """Pack the message bytes [start, stop). With `wait`, finish even on a stream.

        With a `name`, the binding is cached for `run_cached`.
        """
        if out is None:
            out = self.new_buffer(stop - start, stream)
            buffer = view_of(out)
        else:
            buffer = view_of(out)
            self.check_buffer(buffer, stop - start, "out")
        self.pack_into(buffer, start, stop, stream, wait, name and (name, (out, *self.selections)))
        return out

    def pack_into(
        self,
        buffer: View,
        start: int,
        stop: int,
        stream: StreamLike,
        wait: bool = False,
        cache_as: Any = None,
    ) -> None:
        """`pack`, into a buffer that is known to be fit for it."""
        if self.meets(buffer, stop - start):
            spare = scratch(stop - start, [buffer, *self.views], stream)
            copy_bytes(buffer, view_of(self.pack(start, stop, spare, stream)), stream)
            return
        batch = self.message.part(start, stop, False)
        if batch.range_check is not None:
            self._check_range(batch.range_check, stream)
            cache_as = None
        run_batch(batch, [buffer, *self.views], [0], stream, wait, cache_as)

    def unpack(
        self, start: int, piece: Any, stream: StreamLike, *, whole: bool, name: Hashable = None
    ) -> None:
        """Unpack message bytes from `start` on."""
        buffer = view_of(piece)
        total = self.message.nbytes
        nbytes = self.check_buffer(
            buffer, total if whole else None, "the message" if whole else "the piece"
        )
        if start + nbytes > total:
            raise ValueError(
                f"a piece of {nbytes:,} bytes at {start:,} ends past the message's {total:,} bytes"
            )
        self.check_writable()
        batch = self.in_order(self.message.part(start, start + nbytes, True), 1)
        if self.meets(buffer, nbytes):
            overlapping, buffer = buffer, view_of(scratch(nbytes, [buffer, *self.views], stream))
            copy_bytes(buffer, overlapping, stream)
            name = None
        cache_as = None if name is None else (name, (piece, *self.selections))
        run_batch(batch, [buffer, *self.views], self._slots, stream, cache_as=cache_as)

    def _check_range(self, check: Batch, stream: StreamLike) -> None:
        gpu = main_gpu(self.views, stream)
        flag = new_flag(self.views, gpu)
        run_batch(check, [flag, *self.views], [], stream, wait=True)
        if flag.as_numpy()[0]:
            raise OverflowError(OVERFLOW)


def scratch(nbytes: int, views: Sequence[View], stream: StreamLike) -> Any:
    """A buffer between two steps of one call, placed so that both can stay on its stream."""
    return new_bytes(nbytes, main_gpu(views, stream), may_wait=stream is None)


def _bytes_layout(nbytes: int | None) -> Layout:
    return array_layout((nbytes,), (1,), _BYTE, "native")


def copy_bytes(dst: View, src: View, stream: StreamLike) -> None:
    """Copy one contiguous buffer to another that does not overlap it."""
    batch = message_of((_bytes_layout(src.contiguous_bytes()),), "native").packing
    run_batch(batch, [dst, src], [0], stream)
