"""Routes between a list of places and the blocks that have them, for index arrays."""

from collections.abc import Iterator
from struct import pack
from typing import Any

import numpy as np

from ...layout import Distribution
from ...memory import Dtype
from ...profiling import profiled
from ..forms import dense_form
from ..recording.arrays import ndarray, new_array, placed
from ..recording.tapes import Tape
from ..recording.transfers import readable, uploaded
from ..splitting import End, Parts, Placement, Strided, by_owner, located
from .blocks import Split, bytes_under, handle_of, named_blocks, on_device, own_blocks
from .leading import Handle
from .parts import tapes_of
from .workers import Worker

# A part's two buffers: for the values of its own list, and for those of its block's places.
_ASKING, _OWNING = range(2)


class IndexRoute:
    """To an array's places at some `offsets`: for reading, or for values of the type `written`.

    It serves any array that lies as that one does.
    """

    def __init__(self, array: ndarray, offsets: Split, written: Dtype | None) -> None:
        self._tape = tape = array._storage.tape
        self._handle, self._writing = Handle(), written is not None
        self.distribution: Distribution = offsets.distribution
        with tape.lock, tape.leader.turn(), profiled("making a route"):
            named, placement = named_blocks([offsets]), handle_of(array).placement
            settings = (placement, array._offset, array.dtype, written)
            tape.leader.tell("do", _connect, self._handle.number, tape.parts, named, *settings)

    def run(self, array: ndarray, values: Split, ufunc: np.ufunc | None = None) -> None:
        """Fill the values, or write them. Those to be filled are dense."""
        tape = self._tape
        with tape.lock, tape.leader.turn(), profiled("indexing"):
            named, handle = named_blocks([values], not self._writing), handle_of(array)
            tape.leader.written.add((array if self._writing else values.array)._storage)
            if self._writing:
                handle.changed()
            tape.leader.tell("do", _run, self._handle.number, handle.number, named, ufunc)
            tape.leader.keep_pace()


class _Connected:
    """A rank's side. `orders` sorts each part's list by owner, and `places` are asked of it."""

    def __init__(
        self,
        worker: Worker,
        parts: Parts,
        named: Any,
        placement: Placement,
        start: int,
        dtype: Dtype,
        written: Dtype | None,
    ) -> None:
        self.parts, self.dtype, self.placement = parts, dtype, placement
        self.writing = writing = written is not None
        self.carried = dtype if written is None else written
        self.tapes, size = tapes_of(parts, worker.rank), self.carried.itemsize
        self.orders, notes, asked = {}, dict[int, list[Any]](), []
        for part, tape, _, (block,) in own_blocks(worker, parts, named):
            owners, offsets = located(readable(block).ravel() + start, placement)
            lists, at = list(by_owner(owners)), 0
            for owner, chosen in lists:
                note = (part, owner, at, offsets[chosen] // dtype.itemsize)
                notes.setdefault(parts.rank_of(owner), []).append(note)
                asked.append((part, owner, at, len(chosen)))
                at += len(chosen)
            order = np.concatenate([chosen for _, chosen in lists])
            if not writing:
                order[order.copy()] = np.arange(len(order))
            self.orders[part] = uploaded(order, tape)
        heard = {worker.rank: notes.pop(worker.rank, []), **worker.peers.tell(notes)}
        # In the order of the parts, which is that of the list, so the last value for a place stays.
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

    def _whole_blocks(self, buffers: Any) -> Iterator[tuple[int, Tape, Any]]:
        for part in self.places:
            tape, nbytes = self.tapes[part], self.placement.nbytes(part)
            form = dense_form((nbytes // self.dtype.itemsize,), self.dtype)
            yield part, tape, placed(bytes_under(buffers[part], nbytes, tape), form)

    def run(self, worker: Worker, number: int, named: Any, ufunc: np.ufunc | None) -> None:
        lists = [(n, tape, own[0]) for n, tape, _, own in own_blocks(worker, self.parts, named)]
        sides = [(_OWNING, self.places, list(self._whole_blocks(worker.objects[number])))]
        sides.insert(not self.writing, (_ASKING, self.orders, lists))
        buffers: dict[Any, Any] = {
            (part, side): new_array(dense_form((count,), self.carried), self.tapes[part])
            for (part, side), count in self.counts.items()
        }
        side, indices, blocks = sides[0]
        for part, tape, block in blocks:
            with on_device(tape):
                block.take(indices[part], None, buffers[part, side], "clip")
        for buffer in buffers.values():
            buffer._storage.tape.settle(buffer._storage)
        addresses = [buffer._storage.memory.address for buffer in buffers.values()]
        self.exchange.run(pack(f"{len(addresses)}q", *addresses))
        side, indices, blocks = sides[1]
        for part, tape, block in blocks:
            with on_device(tape):
                if not self.writing:
                    buffers[part, side].take(
                        indices[part], None, block.reshape(-1, copy=False), "clip"
                    )
                elif ufunc is None:
                    block[indices[part]] = buffers[part, side]
                else:
                    ufunc.at(block, indices[part], buffers[part, side])


def _connect(worker: Worker, number: int, *arguments: Any) -> None:
    worker.objects[number] = _Connected(worker, *arguments)


def _run(worker: Worker, route: int, *arguments: Any) -> None:
    worker.objects[route].run(worker, *arguments)
