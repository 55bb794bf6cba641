"""A batch as one call on the CPU, shared among threads if it is large."""

import array
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

from ...kernel import (
    COUNTERS_ADDRESS,
    KERNELS,
    Int,
    Kernel,
    Pointer,
    State,
    Value,
    builtin,
    cache_bytes,
    count,
    get_num_threads,
    host_kernel,
    i64,
)
from ...layout import Move, lazy
from . import table
from .choice import Choice, choose, fused_rows
from .kernels import LINE

# Work is counted in bytes moved. A small item counts as its stride, up to a cache line.
# This much work takes about as long as waking a sleeping thread.
THREAD_WORK = 2 << 20
_WORK_PER_THREAD = 1 << 19
# A move with less work goes whole to one thread.
_SHARED_WORK = 1 << 17
# Below this much work, releasing the GIL costs more than other threads gain.
_UNLOCK_WORK = 1 << 18
_BLOCKS_PER_THREAD = 4
# The least work in a round, and in each move's share of one.
_ROUND_WORK, _SHARE_WORK = 1 << 20, 1 << 13


class HostProgram:
    """Normalised moves, ready to run on any arrays in host memory."""

    def __init__(
        self, moves: Sequence[Move], total_bytes: int = 0, streamed: Container[int] = ()
    ) -> None:
        # Output that does not fit in the cache beside its source would only evict other data.
        streaming = max(total_bytes, sum(move.nbytes for move in moves)) > cache_bytes() // 4
        choices = [
            choice
            for move in fused_rows(moves)
            for choice in choose(move, streaming or move.dst_slot in streamed)
        ]
        work, words = sum(map(_work, moves)), array.array("q", [len(choices)])
        for choice in choices:
            words.extend(_record(choice))
        words.append(any(choice.streams for choice in choices))
        # The moves and the choices own what the table points to.
        self._load(
            host_kernel(table.run_moves), words, work, _rounds(moves, work), (moves, choices)
        )

    def _load(
        self, kernel: Any, table: "array.array[int]", work: int, rounds: int, keep: object
    ) -> None:
        """The kernel takes the table, and the slots' addresses, as `run_moves` does."""
        self.kernel, self.work, self.rounds = kernel, work, rounds
        self.table_address = table.buffer_info()[0]
        own = (kernel.address, self.table_address, rounds, work >= _UNLOCK_WORK, COUNTERS_ADDRESS)
        words = array.array("q", own)
        self.state = State(words.buffer_info()[0])
        self.state.keep = (words, table, keep)

    @lazy
    def run(self) -> Callable[[bytes], object]:
        """Runs the moves, with slot i at the i-th of some 64-bit addresses."""
        if self.work < THREAD_WORK:
            return builtin(run_at, self.state)
        return partial(_share, self.kernel, self.state, self.table_address, self.work, self.rounds)


def _share(kernel: Any, keep: State, table: int, work: int, rounds: int, addresses: bytes) -> None:
    slots = array.array("q", addresses)
    slots.append(0)
    threads = min(get_num_threads(), work // _WORK_PER_THREAD)
    blocks = rounds if threads == 1 else max(rounds, threads * _BLOCKS_PER_THREAD)
    kernel.run(blocks, table, slots[0], slots.buffer_info()[0] + 8, threads=threads)


def run_alone(k: Kernel, state: Pointer, first: Value, others: Value) -> None:
    """Run a program on this thread, for compiled code that Python has called."""
    kernel, moves, rounds, unlock = (state[n] for n in range(4))
    count(k, state[4], KERNELS)
    arguments, saved = k.stack(i64, 3), k.variable(0)
    arguments[0], arguments[1], arguments[2] = moves, first, others
    with k.when(unlock != 0):
        saved.value = k.call("PyEval_SaveThread")
    for turn in k.range(0, rounds):
        k.call(kernel, arguments, turn, rounds)
    with k.when(unlock != 0):
        k.call("PyEval_RestoreThread", saved.value)


def run_at(k: Kernel, bound: Int, addresses: Int) -> Value:
    # Reading words[0] is safe even for empty bytes, whose final NUL is padded to a word.
    words = k.pointer(k.call("PyBytes_AsString", addresses), i64)
    run_alone(k, k.pointer(k.call("PyLong_AsVoidPtr", bound), i64), words[0], (words + 1).address)
    return k.call("PyBool_FromLong", k.constant(1))


def _rounds(moves: Sequence[Move], work: int) -> int:
    """In how many rounds to run the moves, each round doing a share of every move.

    Moves that interleave in memory then reuse each other's cache lines before those are evicted.
    """
    rounds = work // max(_ROUND_WORK, len(moves) * _SHARE_WORK)
    if rounds < 2 or len(moves) < 2:
        return 1
    apart = [move for move in moves if move.src_slot != move.dst_slot]
    interleaved = _sources_meet(apart) and _sources_meet([move.reversed() for move in apart])
    return min(rounds, 1 << 20) if interleaved else 1


def _sources_meet(moves: Sequence[Move]) -> bool:
    ends: dict[int, int] = {}
    for slot, (low, high) in sorted((move.src_slot, move.src_bounds()) for move in moves):
        if low < ends.get(slot, low):
            return True
        ends[slot] = high
    return False


def _work(move: Move) -> int:
    size = sum(run.src_size for run in move.item)
    pace = max(move.levels[-1].src.pace(), move.levels[-1].dst.pace()) if move.levels else 0
    return move.items * max(size, int(min(pace, LINE)))


def _record(choice: Choice) -> list[int]:
    move = choice.move
    levels = [*move.levels[::-1], *[table.ONCE] * (table.LEAST_DEPTH - len(move.levels))]
    split, grain = -1, 1
    if max(_work(move), choice.tiles.nbytes if choice.tiles else 0) >= _SHARED_WORK:
        grains = [*choice.grains, *[1] * (len(levels) - 2)]
        # The outermost level with enough turns for many threads, or else the one with most.
        split = max(range(len(levels)), key=lambda n: (min(levels[n].turns // grains[n], 64), n))
        grain = grains[split]
    words = [word for level in levels for word in table.level_words(level)]
    header = [table.HEADER + len(words), choice.kernel, move.src_slot, move.dst_slot]
    header += [move.src_offset, move.dst_offset, len(levels), split, grain, move.item[0].src_size]
    return [*header, 0, choice.tiles.address if choice.tiles else 0, *words]
