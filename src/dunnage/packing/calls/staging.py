"""Moves whose ends no one processor can reach, pipelined through buffers that both can."""

import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...layout import Move, cut_to_size, normalise, through_buffer
from ...memory import Gpu
from ..cpu.program import HostProgram
from ..gpu.program import GpuProgram, Place

_BUFFERS = 3
_LEAST_CHUNK, _MOST_CHUNK = 1 << 20, 16 << 20
# Each move starts on a line of its own in a buffer.
_ALIGNMENT = 64
_BUFFER = Place(None, True, 0)


class _Leg(NamedTuple):
    """One chunk's copy into a buffer, or out of it.

    Slot 0 is the buffer. For each further slot, `ends` has the call's slot and an offset in it.
    """

    program: HostProgram | GpuProgram
    ends: list[tuple[int, int]]

    def start(self, buffer: int, addresses: Sequence[int], streams: dict[Gpu, int]) -> Any:
        """Run the leg, or queue it and return an event."""
        words = [buffer, *(addresses[slot] + offset for slot, offset in self.ends)]
        slots = array.array("q", words).tobytes()
        if isinstance(self.program, HostProgram):
            self.program.run(slots)
            return None
        gpu = self.program.gpu
        return gpu.record(streams[gpu], self.program.launches_at(slots))


class Pipeline:
    """Moves between two processors' memories. One fills a buffer as the other drains the last."""

    def __init__(
        self, moves: Sequence[Move], src: Gpu | None, dst: Gpu | None, places: Sequence[Place]
    ) -> None:
        assert not any(move.item[0].combines for move in moves), "a buffer has nothing to add to"
        self._src, self._dst, self._places = src, dst, places
        self._total = sum(move.nbytes for move in moves)
        self._chunk_bytes = min(
            max(_LEAST_CHUNK, 1 << (self._total // 16).bit_length()), _MOST_CHUNK
        )
        self._programs: dict[object, HostProgram | GpuProgram] = {}
        if src is None:
            # A buffer follows the host side's order, which leaves any transposing to the GPU.
            moves = [normalise(move.reversed()).reversed() for move in moves]
        self._chunks = [
            (self._leg(inward, src, False), self._leg(outward, dst, True))
            for inward, outward in self._cut(moves)
        ]

    def _cut(self, moves: Sequence[Move]) -> Iterator[tuple[list[Move], list[Move]]]:
        inward: list[Move] = []
        outward: list[Move] = []
        used = 0
        for piece in (piece for move in moves for piece in cut_to_size(move, self._chunk_bytes)):
            if used + piece.nbytes > self._chunk_bytes:
                yield inward, outward
                inward, outward, used = [], [], 0
            first, second = through_buffer(piece, 0, used)
            inward.append(first)
            outward.append(second.reversed())
            used += -(-piece.nbytes // _ALIGNMENT) * _ALIGNMENT
        yield inward, outward

    def _leg(self, moves: list[Move], gpu: Gpu | None, outward: bool) -> _Leg:
        # With their offsets moved into their addresses, most chunks can share one program.
        ends = [(move.src_slot, move.src_offset) for move in moves]
        moves = [move._replace(src_offset=0, src_slot=n + 1) for n, move in enumerate(moves)]
        places = [_BUFFER]
        for slot, offset in ends:
            places.append(Place(gpu, False, (self._places[slot].low_bits + offset) & 15))
        key = (outward, *moves, *places)
        if key not in self._programs:
            moves = [normalise(move.reversed() if outward else move) for move in moves]
            if gpu is None:
                self._programs[key] = HostProgram(moves, self._total)
            else:
                self._programs[key] = GpuProgram(moves, gpu, places)
        return _Leg(self._programs[key], ends)

    def run(self, addresses: Sequence[int], streams: dict[Gpu, int]) -> None:
        """Run the moves to their end."""
        gpus = [gpu for gpu in (self._src, self._dst) if gpu is not None]
        if self._src and self._dst and self._src.reaches(self._dst):
            # A peer copy. Other libraries' memory may be of a kind that a peer cannot address.
            pool = self._dst.pool
        else:
            pool = min(gpus, key=lambda gpu: gpu.simulated).pinned_pool
        size = self._chunk_bytes
        if len(self._chunks) == 1:
            size = min(size, self._total + _ALIGNMENT * len(self._chunks[0][0].ends))
        buffers = [pool.take(size) for _ in self._chunks[:_BUFFERS]]
        filled: list[Any] = [None] * len(buffers)
        drained: list[Any] = [None] * len(buffers)
        try:
            # A GPU fills buffers ahead of the one being drained. The host fills synchronously.
            lead = 0 if self._src is None else len(buffers) - 1
            for turn in range(len(self._chunks) + lead):
                if turn < len(self._chunks):
                    n = turn % len(buffers)
                    _finish(self._dst, drained, n)
                    filled[n] = self._chunks[turn][0].start(buffers[n].address, addresses, streams)
                if turn >= lead:
                    n = (turn - lead) % len(buffers)
                    _finish(self._src, filled, n)
                    leg = self._chunks[turn - lead][1]
                    drained[n] = leg.start(buffers[n].address, addresses, streams)
        finally:
            # Even after an error, the buffers must not go back to the pool while in use.
            for gpu in gpus:
                gpu.synchronize(streams[gpu])
            for n in range(len(buffers)):
                _finish(self._src, filled, n)
                _finish(self._dst, drained, n)


def _finish(gpu: Gpu | None, events: list[Any], n: int) -> None:
    event, events[n] = events[n], None
    if gpu is not None and event is not None:
        gpu.wait(event)
        gpu.release(event)
