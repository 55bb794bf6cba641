"""The cache of what has been planned, so that a repeated call plans nothing."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

from ...layout import Move
from ...memory import clear_pools

T = TypeVar("T")

# In bytes, roughly. Indices are what can make an entry large.
_ENTRY_BYTES, _MOVE_BYTES = 64 << 10, 4 << 10


class _Generation(dict[Hashable, Any]):
    """The values used recently. A hit in the previous generation moves the value to this one."""

    __slots__ = ("before", "budget", "sizes", "used")

    def __init__(self, budget: int) -> None:
        self.budget, self.used = budget, 0
        self.sizes: dict[Hashable, tuple[Any, int]] = {}
        self.before: dict[Hashable, tuple[Any, int]] = {}

    def __missing__(self, key: Hashable) -> Any:
        entry = self.before.pop(key, None) if self.before else None
        return entry and self.add(key, *entry)

    def add(self, key: Hashable, value: T, size: int) -> T:
        if 2 * (self.used + size) > self.budget:
            self.before, self.sizes, self.used = self.sizes, {}, 0
            self.clear()
        self.used += size
        self[key], self.sizes[key] = value, (value, size)
        return value


class Cache:
    """A cache of about `entries` small values. When full, it drops the least recently used half.

    `recall` gives a key's value or None, and runs no Python code for a recent key. Threads need no
    lock: at worst they plan something twice.
    """

    __slots__ = ("_values", "recall")

    def __init__(self, entries: int = 128) -> None:
        self._values = _Generation(entries * _ENTRY_BYTES)
        self.recall = self._values.__getitem__

    def remember(self, key: Hashable, value: T, moves: Sequence[Move] = (), nbytes: int = 0) -> T:
        """Cache and return `value`. Its size is estimated from its `moves`, plus `nbytes`."""
        size = _ENTRY_BYTES + _MOVE_BYTES * len(moves) + nbytes
        if moves:
            size += sum(t.count * t.width for t in {t for move in moves for t in move.tables()})
        return self._values.add(key, value, size) if size <= self._values.budget else value

    def clear(self) -> None:
        self._values.clear()
        self._values.before, self._values.sizes, self._values.used = {}, {}, 0


# The process-wide cache. An object has its own Cache only for values that hold its memory, and so
# must be freed with it.
recent = Cache(1024)
recall, remember = recent.recall, recent.remember


def release_memory() -> None:
    """Wait for the GPUs, and give back the memory that Dunnage keeps only for reuse.

    Arrays and plans stay valid. The next unplanned call of each shape is planned anew.

    >>> dn.release_memory()
    """
    recent.clear()
    clear_pools()
