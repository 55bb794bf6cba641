"""Kernels for setting routes up: sorting points by rank, and finding ids among others."""

from typing import NamedTuple

import numpy as np

from ...kernel import Int, Kernel, Pointer, Value, host_kernel, i64, u64
from ...layout import Integers

_GOLDEN = 0x9E3779B97F4A7C15
# A slot of the hash table holds an id, and then one of these or the index of its match.
_EMPTY, _UNMATCHED = -2, -1
_AHEAD = 16


def _hash(key: Value) -> Value:
    mixed = key.to(u64) * _GOLDEN
    return (mixed ^ (mixed >> 32)) * _GOLDEN


def sort_by_rank(
    k: Kernel,
    keys: Pointer,
    count: Int,
    shift: Int,
    size: Int,
    ends: Pointer,
    order: Pointer,
    ordered: Pointer,
    *,
    hashed: bool,
) -> None:
    """A counting sort. `ends` starts as zeros: one for rank -1, and then one for each rank."""
    keys, ends, order, ordered = (each.of(i64) for each in (keys, ends, order, ordered))

    def end_for(key: Value) -> Pointer:
        rank = ((_hash(key >> shift) >> 32) * size.to(u64) >> 32).to(i64) if hashed else key
        return ends + (rank + 1)

    for n in k.range(0, count):
        end_for(keys[n])[0] += 1
    total = k.variable(0)
    for rank in k.range(0, size + 1):
        ends[rank], total.value = total.value, total.value + ends[rank]
    for n in k.range(0, count):
        key = keys[n]
        end = end_for(key)
        at = end[0]
        order[at], end[0] = n, at + 1
        if hashed:
            ordered[at] = key


def _sorted(
    keys: Integers, size: int, shift: int | None
) -> tuple[Integers, Integers, dict[int, int]]:
    keys, ends = np.ascontiguousarray(keys, np.int64), np.zeros(size + 1, np.int64)
    order, ordered = np.empty_like(keys), np.empty(0 if shift is None else len(keys), np.int64)
    places = (each.ctypes.data for each in (ends, order, ordered))
    kernel = host_kernel(sort_by_rank, hashed=shift is not None)
    kernel.run(1, keys.ctypes.data, len(keys), shift or 0, size, *places)
    counts = np.diff(ends)
    ranks = np.flatnonzero(counts)
    return order[ends[0] :], ordered, dict(zip(ranks.tolist(), counts[ranks].tolist(), strict=True))


def by_rank(ranks: Integers, size: int) -> tuple[Integers, dict[int, int]]:
    """The stable order that sorts by rank and leaves -1 out, and each rank's count."""
    order, _, counts = _sorted(ranks, size, None)
    return order, counts


def by_home(ids: Integers, size: int, shift: int) -> tuple[Integers, Integers, dict[int, int]]:
    """`by_rank`, with the sorted ids. A hash gives each block of 2**shift ids its rank."""
    return _sorted(ids, size, shift)


def match_ids(
    k: Kernel,
    had: Pointer,
    had_count: Int,
    wanted: Pointer,
    wanted_count: Int,
    table: Pointer,
    bits: Int,
    entries: Pointer,
    notes: Pointer,
) -> None:
    """A hash join. The table holds the wanted ids, which are usually the fewer."""
    had, wanted, table, entries, notes = (p.of(i64) for p in (had, wanted, table, entries, notes))

    def start(key: Value) -> Value:
        return (_hash(key) >> (64 - bits).to(u64)).to(i64)

    def slot_of(ids: Pointer, n: Value, count: Value) -> Value:
        (table + 2 * start(ids[(n + _AHEAD).minimum(count - 1)])).prefetch()
        slot = k.variable(start(ids[n]))
        with k.loop() as loop:
            loop.leave_if((table[2 * slot.value + 1] == _EMPTY) | (table[2 * slot.value] == ids[n]))
            slot.value = (slot.value + 1) & ((k.constant(1) << bits) - 1)
        return 2 * slot.value

    for n in k.range(0, wanted_count):
        entries[n] = slot = slot_of(wanted, n, wanted_count)
        notes[0] |= (table[slot + 1] != _EMPTY).to(i64)
        table[slot], table[slot + 1] = wanted[n], _UNMATCHED
    for n in k.range(0, had_count):
        slot = slot_of(had, n, had_count)
        with k.when(table[slot + 1] != _EMPTY):
            with k.when(table[slot + 1] != _UNMATCHED):
                notes[1] = n + 1
            table[slot + 1] = n
    for n in k.range(0, wanted_count):
        entries[n] = table[entries[n] + 1]


class Matches(NamedTuple):
    # For each wanted id, its place among those had, or -1.
    entries: Integers
    wanted_twice: bool
    # The place of a wanted id that is had twice.
    had_twice: int | None


def match(had: Integers, wanted: Integers) -> Matches:
    # Most lookups miss, and a miss ends sooner in an emptier table.
    bits = max(2 * len(wanted), min(8 * len(wanted), len(had) // 2), 1).bit_length()
    table, notes = np.full(2 << bits, _EMPTY, np.int64), np.zeros(2, np.int64)
    entries = np.empty_like(wanted)
    lists = (had.ctypes.data, len(had), wanted.ctypes.data, len(wanted))
    places = (table.ctypes.data, bits, entries.ctypes.data, notes.ctypes.data)
    host_kernel(match_ids).run(1, *lists, *places)
    return Matches(entries, bool(notes[0]), int(notes[1]) - 1 if notes[1] else None)


def sift_ids(
    k: Kernel, ids: Pointer, count: Int, seen: Pointer, bits: Int, suspects: Pointer, found: Pointer
) -> None:
    """A Bloom filter. An id's bits share one word, so that it costs one miss of the cache."""
    ids, seen, suspects = ids.of(i64), seen.of(u64), suspects.of(i64)

    def word_of(key: Value) -> Pointer:
        return seen + (_hash(key) >> (64 - bits).to(u64)).to(i64)

    total, one = k.variable(0), k.constant(1).to(u64)
    for n in k.range(0, count):
        word_of(ids[(n + _AHEAD).minimum(count - 1)]).prefetch()
        key = ids[n]
        word, mixed = word_of(key), _hash(key)
        mask = (one << (mixed >> 20 & 63)) | (one << (mixed >> 26 & 63))
        with k.when(word[0] & mask == mask):
            suspects[total.value] = key
            total.value += 1
        word[0] |= mask
    found.of(i64)[0] = total.value


def suspected_repeats(ids: Integers) -> Integers:
    """Every id that occurs twice, and about one in a hundred of the others as false positives."""
    bits = max(len(ids) // 8, 1).bit_length()
    seen, found = np.zeros(1 << bits, np.uint64), np.zeros(1, np.int64)
    suspects = np.empty_like(ids)
    places = (seen.ctypes.data, bits, suspects.ctypes.data, found.ctypes.data)
    host_kernel(sift_ids).run(1, ids.ctypes.data, len(ids), *places)
    return suspects[: found[0]].copy()
