"""A batch as launches on one GPU, with its tables and indices in that GPU's memory."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernel import MOST_WORDS, GpuLaunchable, Grid, bind_grids, gpu_kernel
from ...layout import BYTE, Index, IndexTable, Move
from ...memory import Gpu, Launch, PoolBlock
from .choice import LaunchKind, choose
from .table import MOST_TURNS, TABLE_WORDS, Entry, build_table, inline_words

# Addresses travel as launch arguments. Room for more of them makes a launch slower.
_MOST_SLOTS = MOST_WORDS - TABLE_WORDS
_SLOT_ROOMS = (13, 141, _MOST_SLOTS)

# From this size on, a copy engine beats a kernel at using the link to the host.
_ENGINE_BYTES = 1 << 20

_uploaded: weakref.WeakKeyDictionary[IndexTable, dict[Gpu, PoolBlock]] = weakref.WeakKeyDictionary()


class Place(NamedTuple):
    """What a call must know about the array in a slot."""

    gpu: Gpu | None
    pinned: bool
    low_bits: int


class GpuProgram:
    """Normalised moves, ready to run on arrays that lie and are aligned as `places` says."""

    def __init__(self, moves: Sequence[Move], gpu: Gpu, places: Sequence[Place]) -> None:
        self.gpu = gpu
        self.blocks: list[PoolBlock] = []
        self._tables: dict[bytes, PoolBlock] = {}
        self.copies = [move for move in moves if _suits_a_copy_engine(move, places)]
        rest = [move for move in moves if not _suits_a_copy_engine(move, places)]
        self.grids = [
            self._launch(kind, entries, slots)
            for kind, all_entries in choose(rest, [place.low_bits for place in places]).items()
            for entries, slots in _launch_groups(all_entries)
        ]
        self._at = bind_grids(gpu, self.grids)

    def launches_at(self, addresses: bytes) -> list[Launch]:
        """What to queue to run the moves, with slot i at the i-th of the 64-bit `addresses`."""
        launches = [self._at(addresses)]
        for move in self.copies:
            words = memoryview(addresses).cast("q")
            src, dst = (
                words[move.src_slot] + move.src_offset,
                words[move.dst_slot] + move.dst_offset,
            )
            launches.append(self.gpu.prepare_copy(dst, src, move.nbytes))
        return launches

    def _launch(self, kind: LaunchKind, entries: list[Entry], slots: dict[int, int]) -> Grid:
        depth = max(1, *(len(entry.move.levels) for entry in entries))
        if depth > 4:
            depth = 1 << (depth - 1).bit_length()
        pattern = kind.indexed + ((0, 0),) * (depth - len(kind.indexed))
        structure = dict(kind.structure, pattern=pattern)

        def compiled(words: int, inline: int) -> GpuLaunchable:
            return gpu_kernel(
                kind.function, self.gpu, kind.threads, words, inline=inline, **structure
            )

        if len(entries) == 1:
            (entry,) = entries
            words = inline_words(entry, depth, slots, self._address_of)
            kernel = compiled(len(words) + 2, inline=len(words))
            ends = (entry.move.src_slot, entry.move.dst_slot)
            return Grid(kernel, entry.blocks, tuple(words), ends)
        room = next(room for room in _SLOT_ROOMS if room >= len(slots))
        kernel = compiled(TABLE_WORDS + room, inline=0)
        table = build_table(entries, depth, slots, self._address_of)
        block = self._upload(table.words)
        self.blocks.append(block)
        arguments = (block.address, block.address + table.owners_offset, table.shift)
        return Grid(kernel, table.blocks, arguments, tuple(slots))

    def _address_of(self, index: Index | bytes) -> int:
        if isinstance(index, bytes):
            if index not in self._tables:
                self._tables[index] = self._upload(np.frombuffer(index, np.uint8))
            return self._tables[index].address
        table = index.table
        if table.home is not None and table.home[0] is self.gpu:
            _, address, block = table.home
        else:
            copies = _uploaded.setdefault(table, {})
            block = copies[self.gpu] = copies.get(self.gpu) or self._upload(table.values)
            address = block.address
        self.blocks.append(block)
        return address + index.start * table.width

    def _upload(self, values: NDArray[Any]) -> PoolBlock:
        block = self.gpu.pool.take(values.nbytes)
        self.gpu.upload(block.address, values.__array_interface__["data"][0], values.nbytes)
        return block


def in_sequence(gpu: Gpu, programs: Sequence[GpuProgram]) -> Callable[[bytes], list[Launch]]:
    """`launches_at` for several programs in order. They share one Launch where they can."""
    if any(program.copies for program in programs):
        return lambda addresses: [each for p in programs for each in p.launches_at(addresses)]
    at = bind_grids(gpu, [grid for program in programs for grid in program.grids])
    return lambda addresses: [at(addresses)]


def _suits_a_copy_engine(move: Move, places: Sequence[Place]) -> bool:
    run = move.item[0]
    return (
        not move.levels
        and len(move.item) == 1
        and run.src == run.dst == BYTE
        and run.length >= _ENGINE_BYTES
        and places[move.src_slot].pinned != places[move.dst_slot].pinned
    )


def _launch_groups(entries: list[Entry]) -> Iterator[tuple[list[Entry], dict[int, int]]]:
    """The entries in as few groups as the limits of a launch allow, each with its own slots."""
    group: list[Entry] = []
    slots: dict[int, int] = {}
    blocks = 0
    for entry in entries:
        if len(slots) + 2 > _MOST_SLOTS or (group and blocks + entry.blocks > MOST_TURNS // 2):
            yield group, slots
            group, slots, blocks = [], {}, 0
        group.append(entry)
        blocks += entry.blocks
        for slot in (entry.move.src_slot, entry.move.dst_slot):
            slots.setdefault(slot, len(slots))
    yield group, slots
