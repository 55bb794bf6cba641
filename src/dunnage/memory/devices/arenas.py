"""Memory for arrays that one queue of work uses in order, so that it can be reused at once."""

import itertools
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from .gpu import Gpu

# _ALLOWANCE bytes may always lie idle. Buffers over _LARGE are taken back as soon as they are
# dropped.
_ALLOWANCE, _LARGE = 64 << 20, 4 << 20
_RECENT_DEMANDS = 16
_PAGE, _LINE = 4096, 64

_arenas: "list[Arena]" = []
_allocation_numbers = itertools.count()


class Buffer:
    """Some bytes, and whatever keeps them allocated."""

    __slots__ = ("__weakref__", "address", "keep", "size")

    def __init__(self, address: int, size: int, keep: Any) -> None:
        self.address, self.size, self.keep = address, size, keep


class _Receipt(weakref.ref[Buffer]):
    """A weak reference to a buffer that keeps the memory alive, so that it can be reused."""

    __slots__ = ("address", "keep", "size", "trigger")

    address: int
    size: int
    keep: Any
    trigger: object


class Arena:
    """A cache of buffers. On a GPU, one may be reused with work queued, as all use one stream.

    Beyond a fixed allowance, it keeps only the idle buffers that a loop is about to ask for again.
    Before it allocates, it frees as much, so its total never exceeds the peak in use.
    """

    def __init__(self, gpu: Gpu | None) -> None:
        self.gpu = gpu
        self._idle: dict[int, list[tuple[int, Any]]] = {}
        self._idle_bytes = 0
        # By address: the small buffers in use, and the large ones.
        self._in_use: tuple[dict[int, _Receipt], ...] = ({}, {})
        self._others: set[weakref.ref[Buffer]] = set()
        # Appending runs no Python code, so the weakref callback cannot swallow a KeyboardInterrupt.
        self._returned: deque[_Receipt] = deque()
        self._demands: deque[int] = deque(maxlen=_RECENT_DEMANDS)
        # Reentrant, since the garbage collector may return a buffer while this thread holds it.
        self._lock = threading.RLock()
        _arenas.append(self)

    def take(self, sizes: Sequence[int], *, repeated: bool = False) -> list[Buffer]:
        """New buffers. A `repeated` demand is likely to come again."""
        with self._lock:
            self._take_back()
            self._demands.append(sum(sizes) if repeated else 0)
            found = list(map(self._reused, sizes))
            if None not in found:
                return found  # type: ignore[return-value]
            self.make_room(sum(size for size, old in zip(sizes, found, strict=True) if not old))
            return [old or self._allocated(size) for size, old in zip(sizes, found, strict=True)]

    def untouched_zeros(self, size: int) -> Buffer | None:
        """For a large array on the host: pages that take no room until they are written.

        None if filling an idle buffer is the quicker way.
        """
        with self._lock:
            if self.gpu is not None or size < _ALLOWANCE or self._idle.get(size):
                return None
            self.make_room(size)
            return self._allocated(size, np.zeros)

    def _reused(self, size: int) -> Buffer | None:
        idle = self._idle.get(size)
        if not idle:
            return None
        # With no call between the test and these lines, the garbage collector cannot run there.
        address, keep = idle[-1]
        del idle[-1]
        self._idle_bytes -= size
        return self._buffer(address, size, keep)

    def _buffer(self, address: int, size: int, keep: Any) -> Buffer:
        buffer = Buffer(address, size, keep)
        # A large buffer is taken back as soon as the program drops it. Callbacks run newest first,
        # so the receipt has been queued by then.
        trigger = weakref.ref(buffer, self._take_back) if size > _LARGE else None
        receipt = self._in_use[size > _LARGE][address] = _Receipt(buffer, self._returned.append)
        receipt.address, receipt.size, receipt.keep, receipt.trigger = address, size, keep, trigger
        return buffer

    def _allocated(self, size: int, new: Any = np.empty) -> Buffer:
        if self.gpu is None:
            # Arrays that start at the same place in a page would compete for the same cache sets.
            keep = new(size + _PAGE, np.uint8)
            start = keep.ctypes.data
            return self._buffer(
                start + (next(_allocation_numbers) * 9 * _LINE - start) % _PAGE, size, keep
            )
        try:
            block = self.gpu.pool.take(size, may_wait=True)
        except MemoryError:
            self.clear()
            if (cupy := sys.modules.get("cupy")) is not None:
                cupy.get_default_memory_pool().free_all_blocks()
            block = self.gpu.pool.take(size, may_wait=True)
        # The pool then waits for the GPU before anything else gets this block.
        block.exported = True
        return self._buffer(block.address, size, block)

    def _take_back(self, _: object = None) -> None:
        with self._lock:
            while self._returned:
                receipt = self._returned.popleft()
                self._in_use[receipt.size > _LARGE].pop(receipt.address, None)
                self._idle.setdefault(receipt.size, []).append((receipt.address, receipt.keep))
                self._idle_bytes += receipt.size
                receipt.keep = None
            if self._idle_bytes > _ALLOWANCE:
                # A loop that has dropped all its large arrays has most likely ended.
                going_on = bool(self._in_use[True]) or any(each() for each in [*self._others])
                self._shrink(_ALLOWANCE + sum(self._demands) * going_on)

    def count_in(self, buffer: Buffer) -> None:
        """Track a buffer allocated elsewhere. While it lives, a loop may still be running."""
        if buffer.size > _LARGE:
            with self._lock:
                self._others = {each for each in self._others if each() is not None}
                self._others.add(weakref.ref(buffer, self._take_back))

    def make_room(self, size: int) -> None:
        """Free idle buffers, beyond the allowance, before `size` bytes are allocated."""
        with self._lock:
            self._take_back()
            self._shrink(max(_ALLOWANCE, self._idle_bytes - size))

    def _shrink(self, limit: int) -> None:
        while self._idle_bytes > limit and self._idle:
            size = next(iter(self._idle))
            if idle := self._idle[size]:
                self._idle_bytes -= size
                idle.pop()
            else:
                del self._idle[size]

    def clear(self) -> None:
        with self._lock:
            self._take_back()
            self._idle, self._idle_bytes = {}, 0


def buffer_size(nbytes: int) -> int:
    """Rounded up by 3% at most, so that similar arrays share buffers."""
    step = max(256, 1 << max(nbytes.bit_length() - 6, 0))
    return max(-(-nbytes // step), 1) * step


def clear_arenas() -> None:
    for arena in _arenas:
        arena.clear()


def _new_locks() -> None:
    for arena in _arenas:
        arena._lock = threading.RLock()


os.register_at_fork(after_in_child=_new_locks)
