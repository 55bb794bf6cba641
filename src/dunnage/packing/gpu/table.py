"""The table that describes one launch to a GPU, and the kernel code that reads it.

Each move is a record of 64-bit words: the header below, then its levels from the innermost.
Records hold offsets only. The arrays' addresses go with each launch, so a table never changes.

A launch of one move has no table: its record is passed in the arguments. Looking it up in memory
would make every block wait for several dependent loads before it reads any data.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...kernel import Kernel, Pointer, Value, Words, i32, i64, u8, u32, u64
from ...layout import Index, Move

_BLOCKS, _SRC_SLOT, _DST_SLOT, _SRC_OFFSET, _DST_OFFSET, _COUNT, _EXTRA, _HEADER = range(8)
_TURNS, _MAGIC, _SHIFT, _SRC_STRIDE, _DST_STRIDE, _SRC_INDEX, _DST_INDEX = range(7)
_LEVEL_WORDS = 7

# Turns are counted in 32 bits, so that a multiplication and a shift can replace each division.
MOST_TURNS = (1 << 31) - (1 << 16)

_MOST_OWNERS = 8192

# A launch's first words say where its table is: the records, the owners, and their shift.
TABLE_WORDS = 3
# An inline head is padded to a multiple of these bytes, so that few kernels serve all.
_HEAD_ROOM = 384

# For each level from the innermost, the width of each side's index entries, or 0 for a stride.
# Below zero, some moves of the launch have an index of that width there, and some have none.
Pattern = tuple[tuple[int, int], ...]


class Entry(NamedTuple):
    """A move in a table, with its number of blocks and any `extra` tables for its kernel.

    Every thread reads the first `head` bytes of `extra`, so a lone move passes them as arguments.
    """

    move: Move
    blocks: int
    extra: bytes = b""
    head: int = 0


class Table(NamedTuple):
    """The records, and then an owner for each group of 2**shift blocks.

    An owner is the number of the group's record, and the group's first block within that move.
    """

    words: np.typing.NDArray[np.int64]
    owners_offset: int
    shift: int
    blocks: int


def build_table(
    entries: Sequence[Entry],
    depth: int,
    slots: dict[int, int],
    address_of: Callable[[Index | bytes], int],
) -> Table:
    words = [word for entry in entries for word in _record(entry, depth, slots, address_of)]
    counts = np.array([entry.blocks for entry in entries])
    shift = ((int(counts.sum()) - 1) // _MOST_OWNERS).bit_length()
    groups = -(-counts >> shift)
    record = np.repeat(np.arange(len(entries)), groups)
    group = np.arange(len(record)) - np.repeat(np.cumsum(groups) - groups, groups)
    # All moves advance together. Those that interleave in memory, as a halo's faces do, then
    # reuse each other's cache lines before those are evicted.
    order = np.argsort(group / groups[record], kind="stable")
    owners = (record | group << (32 + shift))[order]
    table = np.concatenate([np.array(words, np.int64), owners])
    return Table(table, 8 * len(words), shift, len(owners) << shift)


def inline_words(
    entry: Entry, depth: int, slots: dict[int, int], address_of: Callable[[Index | bytes], int]
) -> list[int]:
    """What a launch of one move passes before the addresses of its source and destination."""
    head = entry.extra[: entry.head] + bytes(-entry.head % _HEAD_ROOM)
    return [*_record(entry, depth, slots, address_of), *memoryview(head).cast("q")]


def _record(
    entry: Entry, depth: int, slots: dict[int, int], address_of: Callable[[Index | bytes], int]
) -> list[int]:
    move, blocks, extra, _ = entry
    words = [blocks, slots[move.src_slot], slots[move.dst_slot]]
    words += [move.src_offset, move.dst_offset, move.items, address_of(extra) if extra else 0]
    for turns, src, dst in reversed(move.levels):
        indices = (0 if step.indices is None else address_of(step.indices) for step in (src, dst))
        words += [turns, *divider(turns), src.stride, dst.stride, *indices]
    return words + [1, *divider(1), 0, 0, 0, 0] * (depth - len(move.levels))


def divider(divisor: int) -> tuple[int, int]:
    """Numbers for which n * magic >> shift is n // divisor, for every n below 2**31."""
    shift = 31 + (divisor - 1).bit_length()
    return -(-(1 << shift) // divisor), shift


def quotient(number: Value, magic: Value, shift: Value) -> Value:
    return ((number.to(u64) * magic.to(u64)) >> shift.to(u64)).to(u32)


class Record:
    """The move that this block works on. `inline` counts the launch's `inline_words`, if any."""

    def __init__(self, k: Kernel, launch: Words, pattern: Pattern, inline: int) -> None:
        size = _HEADER + len(pattern) * _LEVEL_WORDS
        words: Pointer = launch
        if inline:
            self.block, src, dst = k.block, launch[inline], launch[inline + 1]
        else:
            table, owners, shift = (launch[n] for n in range(TABLE_WORDS))
            group = k.block >> shift.to(u32)
            owner = k.pointer(owners, i64)[group]
            words = k.pointer(table, i64) + (owner & 0xFFFF_FFFF) * size
            self.block = (owner >> 32).to(u32) + (k.block - (group << shift.to(u32)))
            k.leave_if(self.block >= words[_BLOCKS].to(u32))
            src, dst = (launch[words[slot] + TABLE_WORDS] for slot in (_SRC_SLOT, _DST_SLOT))
        self._k, self._pattern = k, pattern
        self.count = words[_COUNT].to(u32)
        self.src = k.pointer(src + words[_SRC_OFFSET])
        self.dst = k.pointer(dst + words[_DST_OFFSET])
        self.extra = k.pointer(words[_EXTRA])
        self.head = (launch + size).of(u8) if inline else self.extra
        self._levels = [
            [words[_HEADER + n * _LEVEL_WORDS + field] for field in range(_LEVEL_WORDS)]
            for n in range(len(pattern))
        ]
        # The turns of the innermost level.
        self.row = self._levels[0][_TURNS].to(u32)

    def turns(self, item: Value) -> list[Value]:
        """The turn of each level, from the innermost, at the move's item of this number."""
        turns = []
        for level in self._levels[:-1]:
            outer = quotient(item, level[_MAGIC].to(u32), level[_SHIFT].to(u32))
            turns.append(item - outer * level[_TURNS].to(u32))
            item = outer
        return [*turns, item]

    def locate(self, turns: Sequence[Value]) -> tuple[Pointer, Pointer]:
        """Where the item at these turns is read, and where it is written."""
        ends = [self.src, self.dst]
        for turn, level, widths in zip(turns, self._levels, self._pattern, strict=True):
            for side, width in enumerate(widths):
                entry = turn
                index = self._k.pointer(level[_SRC_INDEX + side], i32 if abs(width) == 4 else i64)
                if width > 0:
                    entry = index[turn]
                elif width:
                    either = self._k.variable(turn.to(i64))
                    with self._k.when(index.address != 0):
                        either.value = index[turn].to(i64)
                    entry = either.value
                ends[side] += entry.to(i64) * level[_SRC_STRIDE + side]
        return ends[0], ends[1]
