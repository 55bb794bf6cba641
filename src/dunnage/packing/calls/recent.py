"""A bounded memory of recent batches, so that a familiar call plans nothing."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

from ...layout import Move
from ...memory import clear_pools

K = TypeVar("K")
T = TypeVar("T")

# Counted in bytes, roughly. Indices are what can make an entry large.
_BUDGET = 64 << 20
_ENTRY_BYTES, _MOVE_BYTES = 64 << 10, 4 << 10

_entries: dict[Hashable, Any] = {}
_used = 0

recall = _entries.get


def remember(key: Hashable, value: T, moves: Sequence[Move]) -> T:
    """Keep `value`, which holds `moves`. Starting afresh when full needs no lock."""
    global _used
    tables = {table for move in moves for table in move.tables()}
    size = _ENTRY_BYTES + _MOVE_BYTES * len(moves) + sum(t.count * t.width for t in tables)
    if size <= _BUDGET:
        if _used + size > _BUDGET:
            _forget()
        _used += size
        _entries[key] = value
    return value


def _forget() -> None:
    global _used
    _entries.clear()
    _used = 0


def put_bounded(entries: dict[K, T], key: K, value: T, most: int) -> None:
    """For an object's own cache, which must go when it does, and so cannot be an lru_cache."""
    if len(entries) >= most:
        entries.clear()
    entries[key] = value


def release_memory() -> None:
    """Wait for the GPUs, and give back the memory that Dunnage keeps only for reuse.

    Arrays and plans stay valid. The next unplanned call of each shape is planned anew.

    >>> dn.release_memory()
    """
    _forget()
    clear_pools()
