"""A frame whose packets are arriving, and its repair."""

import struct
import threading
import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..fec import LENGTH_BYTES, ReedSolomon, Unrecoverable, generated, new_block, run_on_host, solve
from ..kernel import host_callable
from .frames import MOST_HEADER_BYTES, FrameHeader, Item, read_header
from .packets import PACKET_COLUMNS, PLAIN_CODE, RTP_CLOCK, deposit
from .video import TILED_SEED, TILES, joined

MOST_INACTIVE = 2048

# After _FREE_TRIES failures on one block, each try is followed by a pause _REST times as long.
_FREE_TRIES, _REST = 16, 20
_BOOKKEEPING = 2048
# The most that Python's objects take for a byte of a header's text.
_PARSED = 40

Bytes = NDArray[np.uint8]


class FrameCoding(NamedTuple):
    """What all packets of a frame say about it. A raw frame says that it has 0 blocks."""

    blocks: int
    block_bytes: int
    code: int
    seed: int

    @property
    def k(self) -> int:
        return self.code >> 19 & 0x1FFF

    @property
    def m(self) -> int:
        return self.code >> 6 & 0x1FFF

    @property
    def is_plain(self) -> bool:
        """Whether it is video without a code. The seed and the code then hold its description."""
        return not self.blocks and self.code & 0xFFFF_FFFF == PLAIN_CODE

    @property
    def count(self) -> int:  # type: ignore[override]
        """The number of blocks, or of tiles if they are known to form one picture."""
        return self.blocks or (TILES if self.seed == TILED_SEED and not self.is_plain else 1)

    @property
    def symbol_bytes(self) -> int:
        return self.block_bytes // (self.k + self.m)

    def least_bytes(self) -> int:
        """No frame in blocks of this size is smaller, whatever its header and padding."""
        return self.count * self.k * (self.symbol_bytes - 8) * 15 // 16 - MOST_HEADER_BYTES

    def memory(self) -> int:
        return self.count * (self.block_bytes * 9 // 8 + 5 * (self.k + self.m) + _BOOKKEEPING)


class SpareBlocks:
    """A pool of blocks of the latest size, since page faults are slower than the network."""

    def __init__(self) -> None:
        self._blocks: list[Bytes] = []
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> Bytes:
        with self._lock:
            fits = self._blocks and len(self._blocks[0]) == nbytes
            return self._blocks.pop() if fits else new_block(nbytes, "cpu")

    def give(self, blocks: list[Bytes]) -> None:
        with self._lock:
            if blocks and self._blocks and len(self._blocks[0]) != len(blocks[0]):
                self._blocks.clear()
            self._blocks += blocks

    def shrink(self, nbytes: int) -> None:
        with self._lock:
            if self._blocks:
                del self._blocks[nbytes // (len(self._blocks[0]) + _BOOKKEEPING) :]


class _Block:
    def __init__(self, coding: FrameCoding, data: Bytes) -> None:
        self.data = data
        self.lost = np.ones(coding.k + coding.m, bool)
        self.counts = np.zeros(2 + coding.k + coding.m, np.uint32)
        self.bits = np.zeros(coding.block_bytes // 64 + 1, np.uint64)
        tables = (table.ctypes.data for table in (self.lost, self.counts, self.bits))
        self.arguments = (self.data.ctypes.data, coding.symbol_bytes, coding.k, *tables)
        self.enough, self.tries, self.rests_until = coding.k, 0, 0.0


class WholeFrame(NamedTuple):
    """A frame's header, and its values in pieces."""

    header: FrameHeader
    pieces: list[Bytes]
    sender: tuple[str, int]
    memory: int
    blocks: list[Bytes]


class PartialFrame:
    def __init__(
        self, coding: FrameCoding, number: int, stamp: int, tile: int, spares: SpareBlocks
    ) -> None:
        self._spares = spares
        self.coding, self.number, self.stamp, self.tile = coding, number, stamp, tile
        self.heard, self.repaired = 0.0, False
        self._open: dict[int, _Block] = {}
        self._done: dict[int, Bytes] = {}

    def deposit(self, number: int, rows: int, first: int, end: int) -> None:
        """Take in the packets `first` to `end` of the table at `rows`, for block `number`."""
        if number not in self._done:
            block = self._open.get(number)
            if block is None:
                data = self._spares.take(self.coding.block_bytes)
                block = self._open[number] = _Block(self.coding, data)
            first_row = rows + 8 * PACKET_COLUMNS * first
            host_callable(deposit, brief=True)(*block.arguments, first_row, end - first)

    def is_whole(self, last_chance: bool = False) -> bool:
        """Repair the blocks that can be repaired, and return whether all are now complete."""
        for number, block in list(self._open.items()):
            if block.counts[1] == self.coding.k or (
                block.counts[0] >= block.enough and self._repair(block, last_chance)
            ):
                self._done[number] = self._open.pop(number).data
        return len(self._done) == self.coding.count

    def _repair(self, block: _Block, last_chance: bool) -> bool:
        coding, start = self.coding, time.monotonic()
        if not coding.code & 63:
            ReedSolomon(coding.k, coding.m).repair(
                block.arguments[0], coding.symbol_bytes, block.lost
            )
            self.repaired = True
            return True
        if start < block.rests_until and not last_chance:
            return False
        matrix = generated(coding.k, coding.m, coding.code & 63, coding.seed)
        try:
            with solve(matrix, block.lost, MOST_INACTIVE) as schedule:
                run_on_host(schedule, block.arguments[0], coding.symbol_bytes)
        except Unrecoverable as error:
            block.enough, block.tries = int(block.counts[0]) + error.missing, block.tries + 1
            if block.tries > _FREE_TRIES:
                block.rests_until = start + _REST * (time.monotonic() - start)
            return False
        self.repaired = True
        return True

    def blocks(self) -> list[Bytes]:
        return [*self._done.values(), *(block.data for block in self._open.values())]

    def opened(self, sender: tuple[str, int], most_bytes: int) -> WholeFrame:
        """The contents of a whole frame. Raises ValueError if they are invalid, or too large."""
        coding, payloads, byte = self.coding, [], np.dtype(np.uint8)
        for _, block in sorted(self._done.items()):
            if coding.is_plain:
                words = (self.tile << 22, 0, len(block), coding.seed, coding.code >> 32)
                payloads += [np.frombuffer(struct.pack(">3Iqi", *words), byte), block]
                continue
            length = int(block[:LENGTH_BYTES].view(np.int32)[0])
            if not 0 <= length <= coding.k * coding.symbol_bytes - LENGTH_BYTES:
                raise ValueError("a block's length lies beyond it")
            payloads.append(block[LENGTH_BYTES:][:length])
        if coding.blocks:
            header = read_header(first_bytes(payloads, MOST_HEADER_BYTES))
        else:
            payloads = joined(payloads) if coding.count > 1 else payloads
            items = [Item((sum(map(len, payloads)),), byte, byte)]
            header = FrameHeader(self.number, self.stamp / RTP_CLOCK, items, 0)
        if header.start + header.nbytes > sum(map(len, payloads)):
            raise ValueError("the frame is shorter than its header says")
        if max(header.nbytes, header.array_bytes) > most_bytes:
            raise ValueError("the array is too large")
        pieces = byte_range(payloads, header.start, header.start + header.nbytes)
        if not coding.blocks and coding.count > 1:
            self._spares.give(self.blocks())
            return WholeFrame(header, pieces, sender, coding.memory(), [])
        return WholeFrame(
            header, pieces, sender, coding.memory() + _PARSED * header.start, self.blocks()
        )


def byte_range(pieces: list[Bytes], start: int, stop: int) -> list[Bytes]:
    """The bytes [start, stop) of pieces that follow one another."""
    parts = []
    for piece in pieces:
        if start < len(piece) and stop > max(start, 0):
            parts.append(piece[max(start, 0) : stop])
        start, stop = start - len(piece), stop - len(piece)
    return parts


def first_bytes(pieces: list[Bytes], count: int) -> bytes:
    return b"".join(part.data for part in byte_range(pieces, 0, count))
