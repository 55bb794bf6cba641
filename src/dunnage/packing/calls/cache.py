"""The cache of what has been planned, so that a repeated call plans nothing."""

from collections.abc import Hashable, Sequence
from itertools import count
from operator import itemgetter
from typing import Any, TypeVar

from ...layout import Move
from ...memory import clear_pools

T = TypeVar("T")

# In bytes, roughly. Indices are what can make an entry large.
_ENTRY_BYTES, _MOVE_BYTES = 64 << 10, 4 << 10
_clock = count().__next__


class Cache:
    """It has room for about `entries` small values, and drops the least recently used.

    Threads need no lock: at worst they plan something twice.
    """

    __slots__ = ("_budget", "_entries", "_used")

    def __init__(self, entries: int = 64) -> None:
        # Each has the time of its last use, its value, its size and its key.
        self._entries: dict[Hashable, list[Any]] = {}
        self._budget, self._used = entries * _ENTRY_BYTES, 0

    def recall(self, key: Hashable) -> Any:
        """The value, or None."""
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry[0] = _clock()
        return entry[1]

    def remember(self, key: Hashable, value: T, moves: Sequence[Move] = ()) -> T:
        """Keep `value`, which holds `moves`."""
        tables = {table for move in moves for table in move.tables()}
        size = _ENTRY_BYTES + _MOVE_BYTES * len(moves) + sum(t.count * t.width for t in tables)
        if size <= self._budget:
            if self._used + size > self._budget:
                self._evict(self._budget * 3 // 4 - size)
            self._used += size
            self._entries[key] = [_clock(), value, size, key]
        return value

    def _evict(self, room: int) -> None:
        entries = sorted(self._entries.copy().values(), key=itemgetter(0))
        self._used = sum(map(itemgetter(2), entries))
        for _, _, size, key in entries:
            if self._used > room:
                self._used -= size
                self._entries.pop(key, None)

    def clear(self) -> None:
        self._entries.clear()
        self._used = 0


# The process's own. An object has a Cache only for what holds its memory, and must go with it.
recent = Cache(1024)
recall, remember = recent.recall, recent.remember


def release_memory() -> None:
    """Wait for the GPUs, and give back the memory that Dunnage keeps only for reuse.

    Arrays and plans stay valid. The next unplanned call of each shape is planned anew.

    >>> dn.release_memory()
    """
    recent.clear()
    clear_pools()
