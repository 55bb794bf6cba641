"""The table that describes a batch to the CPU, and the kernel that walks it.

Each move is a record of 64-bit words: the header below, then its levels from the innermost.
The record's own kernel runs the two innermost levels, and `run_moves` runs the rest.
"""

from typing import NamedTuple

from ...kernel import Int, Kernel, Pointer, Value, i32, i64
from ...layout import Level, Step

# WORDS is the record's length, and SIZE the bytes that the first run of its item reads.
# SPLIT is the level that threads share, in multiples of GRAIN turns; -1 leaves the move whole.
WORDS, KERNEL, SRC_SLOT, DST_SLOT, SRC_OFFSET, DST_OFFSET, DEPTH, SPLIT, GRAIN, SIZE = range(10)
# FIRST is the turn at which a thread's share starts, and PLAN the address of any further words.
FIRST, PLAN, HEADER = range(10, 13)

# A level is its turns, then for each side a stride, an index's address and its entries' width.
_SRC, _DST, _LEVEL_WORDS = 1, 4, 7

# A move with fewer levels is padded with ones of a single turn.
LEAST_DEPTH = 3
ONCE = Level(1, Step(0), Step(0))
# A move has fewer than 2**63 items, and every level except padding has two turns or more.
_MOST_DEPTH = 64 + LEAST_DEPTH


def level_words(level: Level) -> list[int]:
    return [level.turns, *_step_words(level.src), *_step_words(level.dst)]


def _step_words(step: Step) -> tuple[int, int, int]:
    if step.indices is None:
        return step.stride, 0, 0
    return step.stride, step.indices.table.address + step.indices.start * step.width, step.width


class TracedStep(NamedTuple):
    """One side of a level, as a kernel reads it from a record."""

    k: Kernel
    stride: Value
    indices: Pointer
    width: Value

    def offset(self, turn: Value, width: int | None = None) -> Value:
        """Where a turn lies. A kernel that knows the index's width gives it, and saves a test."""
        if width is None:
            entry = self.k.variable(turn)
            with self.k.when(self.width != 0):
                for narrow in self.k.cases(self.width == 4):
                    entry.value = self.indices.of(i32 if narrow else i64)[turn].to(i64)
            return entry.value * self.stride
        if width:
            turn = self.indices.of(i32 if width == 4 else i64)[turn].to(i64)
        return turn * self.stride


class TracedLevel(NamedTuple):
    """A level, as a kernel reads it from a record."""

    turns: Value
    src: TracedStep
    dst: TracedStep


def read_level(k: Kernel, record: Pointer, number: Value | int) -> TracedLevel:
    words = record.of(i64) + (HEADER + number * _LEVEL_WORDS)
    src, dst = (
        TracedStep(k, words[at], k.pointer(words[at + 1]), words[at + 2]) for at in (_SRC, _DST)
    )
    return TracedLevel(words[0], src, dst)


def run_moves(k: Kernel, table: Pointer, first: Int, others: Pointer) -> None:
    """Run this block's share of every move. Slot 0 is at `first`, and the rest at `others`."""
    table = table.of(i64)
    block, blocks = k.block.to(i64), k.blocks.to(i64)
    share = k.stack(i64, HEADER + _MOST_DEPTH * _LEVEL_WORDS)
    position, owner = k.variable(1), k.variable(0)
    for _ in k.range(0, table[0]):
        record = table + position.value
        position.value += record[WORDS]
        chosen, mine = k.variable(record.address), k.variable(k.constant(0) == 0)
        with k.when(blocks > 1):
            for whole in k.cases(record[SPLIT] < 0):
                if whole:
                    mine.value = owner.value == block
                    owner.value = (owner.value + 1 == blocks).select(0, owner.value + 1)
                else:
                    mine.value = _take_share(k, record, share, block, blocks)
                    chosen.value = share.address
        with k.when(mine.value):
            record = k.pointer(chosen.value, i64)
            src, dst = (
                (record[slot] == 0).select(first, others.of(i64)[(record[slot] - 1).maximum(0)])
                + record[offset]
                for slot, offset in ((SRC_SLOT, SRC_OFFSET), (DST_SLOT, DST_OFFSET))
            )
            _run_planes(k, record, src, dst)
    # The table's last word says whether any kernel used streaming stores.
    with k.when(table[position.value] != 0):
        k.fence()


def _take_share(k: Kernel, record: Pointer, share: Pointer, block: Value, blocks: Value) -> Value:
    """Copy a record with one level narrowed to this block's turns. Says whether there are any."""
    for word in k.range(0, record[WORDS]):
        share[word] = record[word]
    level, grain = share + (HEADER + record[SPLIT] * _LEVEL_WORDS), record[GRAIN]
    grains = level[0] // grain
    start = grains * block // blocks * grain
    stop = (block + 1 == blocks).select(level[0], grains * (block + 1) // blocks * grain)
    level[0], share[FIRST] = stop - start, (record[SPLIT] == 0).select(start, 0)
    for side, offset in ((_SRC, SRC_OFFSET), (_DST, DST_OFFSET)):
        share[offset] += (level[side + 2] == 0).select(start * level[side], 0)
        level[side + 1] += start * level[side + 2]
    return stop > start


def _run_planes(k: Kernel, record: Pointer, src: Value, dst: Value) -> None:
    third, volumes = read_level(k, record, 2), k.variable(1)
    for number in k.range(LEAST_DEPTH, record[DEPTH]):
        volumes.value *= read_level(k, record, number).turns
    for volume in k.range(0, volumes.value):
        rest, src_at, dst_at = k.variable(volume), k.variable(src), k.variable(dst)
        for number in k.range(LEAST_DEPTH, record[DEPTH]):
            level = read_level(k, record, number)
            turn = rest.value % level.turns
            rest.value //= level.turns
            src_at.value += level.src.offset(turn)
            dst_at.value += level.dst.offset(turn)
        for turn in k.range(0, third.turns):
            plane = (src_at.value + third.src.offset(turn), dst_at.value + third.dst.offset(turn))
            k.call(record[KERNEL], record, *plane)
