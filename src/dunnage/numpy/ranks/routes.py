"""Routes for index arrays: between a list of offsets and the blocks that own those elements."""

import math
from collections.abc import Iterator
from struct import pack
from typing import Any

import numpy as np

from ...memory import Dtype
from ...profiling import profiled
from ..forms import Form, Ints, dense_form
from ..recording.arrays import ndarray, new_array, placed
from ..recording.tapes import Tape
from ..recording.transfers import readable, uploaded
from ..splitting import BlockPlacement, End, Parts, Strided, by_owner, cut_at, edges_of, located
from .blocks import (
    Split,
    bytes_under,
    handle_of,
    named_blocks,
    new_split,
    on_device,
    own_blocks,
    split_as,
)
from .leading import RemoteHandle
from .parts import tapes_of
from .workers import Worker

# A part's two buffers: for the values that it asks for, and for those that are asked of its block.
_ASKING, _OWNING = range(2)


class IndexRoute:
    """A route to the elements of an array at some `offsets`.

    It is for writing values of the type `written`, or for reading if that is None. Each offset
    starts a row of the shape `row`. The route works for any array with the same `placement`.
    """

    def __init__(self, array: ndarray, offsets: Any, row: Ints, written: Dtype | None) -> None:
        self._tape = tape = array._storage.tape
        self._handle, self._row, self.shape = RemoteHandle(), row, offsets.shape + row
        self.placement = handle_of(array).placement
        if not offsets.size:
            return
        # Values are written part by part, so the parts must hold the list in order.
        offsets = offsets if written is None else offsets.reshape(-1)
        listed = split_as(offsets, tape.usual_distribution(offsets.shape) if row else None)
        own = listed.distribution
        self._distribution = cut_at(own.shape + row, edges_of(own), own.owners)
        with tape.lock, tape.leader.turn(), profiled("making a route"):
            held = [listed]
            named, self.placement = named_blocks(held), handle_of(array).placement
            settings = (self.placement, array._offset, array.dtype, math.prod(row), written)
            tape.leader.tell("do", _connect, self._handle.number, tape.parts, named, *settings)

    def read(self, array: ndarray) -> Any:
        form = dense_form(self.shape, array.dtype)
        if not form.size:
            return new_array(form, self._tape)
        result = new_split(self._tape, form, self._distribution)
        self._run(array, result, result.array, None)
        return result.array

    def write(self, array: ndarray, values: Any, ufunc: np.ufunc | None) -> None:
        """The values have the route's shape, and must not share the array's storage."""
        if values.size:
            own = split_as(values.reshape(-1, *self._row), self._distribution)
            self._run(array, own, array, ufunc)

    def _run(self, array: ndarray, values: Split, target: ndarray, ufunc: np.ufunc | None) -> None:
        tape, held = self._tape, [values]
        with tape.lock, tape.leader.turn(), profiled("indexing"):
            named, handle = named_blocks(held), handle_of(array)
            if handle.placement != self.placement:
                raise RuntimeError("another thread has used this array while it was being indexed")
            tape.leader.written.add(target._storage)
            handle_of(target).changed()
            tape.leader.tell("do", _run, self._handle.number, handle.number, named, ufunc)
            tape.leader.keep_pace()


class _Connected:
    """One rank's side of a route.

    `orders` has the permutation that sorts each part's list by owner, or for reading its inverse.
    `places` has the rows of each part's block that are asked for.
    """

    def __init__(
        self,
        worker: Worker,
        parts: Parts,
        named: Any,
        placement: BlockPlacement,
        start: int,
        dtype: Dtype,
        width: int,
        written: Dtype | None,
    ) -> None:
        self.width = width
        self.parts, self.dtype, self.placement = parts, dtype, placement
        self.writing = writing = written is not None
        self.carried = dtype if written is None else written
        self.tapes, size = tapes_of(parts, worker.rank), self.carried.itemsize * width
        self.orders, notes, asked = {}, dict[int, list[Any]](), []
        for part, tape, _, (block,) in own_blocks(worker, parts, named):
            owners, offsets = located(readable(block).ravel() + start, placement)
            lists, at = list(by_owner(owners)), 0
            for owner, chosen in lists:
                note = (part, owner, at, offsets[chosen] // (dtype.itemsize * width))
                notes.setdefault(parts.rank_of(owner), []).append(note)
                asked.append((part, owner, at, len(chosen)))
                at += len(chosen)
            order = np.concatenate([chosen for _, chosen in lists])
            if not writing:
                order[order.copy()] = np.arange(len(order))
            self.orders[part] = uploaded(order, tape)
        heard = {worker.rank: notes.pop(worker.rank, []), **worker.peers.tell(notes)}
        # The parts' order is the list's order, so the last value written to a place wins.
        wanted = sorted((note for own in heard.values() for note in own), key=lambda note: note[:2])
        starts, counts = {}, dict.fromkeys(self.tapes, 0)
        for part, owner, _, places in wanted:
            starts[part, owner], counts[owner] = counts[owner], counts[owner] + len(places)
        self.places = {
            owner: uploaded(
                np.concatenate([n[3] for n in wanted if n[1] == owner]), self.tapes[owner]
            )
            for owner, count in counts.items()
            if count
        }
        transfers = []
        for part, owner, at, count in sorted({*asked, *((*n[:3], len(n[3])) for n in wanted)}):
            ends = tuple(
                End(who, side, Strided(first * size, (count,), (size,), size))
                for who, side, first in (
                    (part, _ASKING, at),
                    (owner, _OWNING, starts.get((part, owner), 0)),
                )
            )
            transfers.append(ends if writing else ends[::-1])
        (self.exchange,) = worker.peers.exchanges([transfers], parts)  # type: ignore[list-item]
        self.counts = {
            (n, side): len((self.orders, self.places)[side][n]) for n, side in self.exchange.slots
        }
        gpus = [self.tapes[part].gpu for part, _ in self.counts]
        self.exchange.bind(gpus, [count * size for count in self.counts.values()], shared=False)

    def _rows(self, count: int, dtype: Dtype) -> Form:
        return dense_form((count, self.width)[: 1 + (self.width > 1)], dtype)

    def _whole_blocks(self, buffers: Any) -> Iterator[tuple[int, Tape, Any]]:
        for part in self.places:
            tape, nbytes = self.tapes[part], self.placement.nbytes(part)
            form = self._rows(nbytes // self.dtype.itemsize // self.width, self.dtype)
            yield part, tape, placed(bytes_under(buffers[part], nbytes, tape), form)

    def run(self, worker: Worker, number: int, named: Any, ufunc: np.ufunc | None) -> None:
        lists = [(n, tape, own[0]) for n, tape, _, own in own_blocks(worker, self.parts, named)]
        sides = [(_OWNING, self.places, list(self._whole_blocks(worker.objects[number])))]
        sides.insert(not self.writing, (_ASKING, self.orders, lists))
        buffers: dict[Any, Any] = {
            (part, side): new_array(self._rows(count, self.carried), self.tapes[part])
            for (part, side), count in self.counts.items()
        }
        side, indices, blocks = sides[0]
        for part, tape, block in blocks:
            with on_device(tape):
                rows = block.reshape(-1, *buffers[part, side].shape[1:])
                rows.take(indices[part], 0, buffers[part, side], "clip")
        for buffer in buffers.values():
            buffer._storage.tape.settle(buffer._storage)
        addresses = [buffer._storage.memory.address for buffer in buffers.values()]
        self.exchange.run(pack(f"{len(addresses)}q", *addresses))
        side, indices, blocks = sides[1]
        for part, tape, block in blocks:
            with on_device(tape):
                if not self.writing:
                    rows = block.reshape(buffers[part, side].shape, copy=False)
                    buffers[part, side].take(indices[part], 0, rows, "clip")
                elif ufunc is None:
                    block[indices[part]] = buffers[part, side]
                else:
                    ufunc.at(block, indices[part], buffers[part, side])


def _connect(worker: Worker, number: int, *arguments: Any) -> None:
    worker.objects[number] = _Connected(worker, *arguments)


def _run(worker: Worker, route: int, *arguments: Any) -> None:
    worker.objects[route].run(worker, *arguments)
