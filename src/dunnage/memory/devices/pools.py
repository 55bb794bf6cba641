"""Bounded pools of device and pinned memory.

A block returns to its pool when the last reference to it goes. Queued work holds such a
reference through its ticket, so a block is reused only after that work has finished.

Python raises KeyboardInterrupt only at calls and loops, so each update of a pool's lists and
counters has neither. Ctrl-C can lose a block, but never lists one twice.
"""

import sys
import threading
from collections import defaultdict, deque
from functools import lru_cache
from typing import Any

from .errors import DeviceError, OutOfDeviceMemoryError
from .tickets import Ticket

_SMALLEST = 512
_MOST_IDLE_BLOCKS = 1024
_MOST_PARKED_BLOCKS = 64


class PoolBlock:
    """One allocation."""

    __slots__ = (
        "__weakref__",
        "address",
        "exported",
        "on_hidden_stream",
        "pending",
        "pool",
        "size",
    )

    def __init__(self, pool: "Pool", address: int, size: int) -> None:
        self.pool = pool
        self.address = address
        self.size = size
        # Another library may queue work on an exported block, which no ticket tracks.
        self.exported = False
        # Whether another library may use it on a stream that we cannot find, as JAX does.
        self.on_hidden_stream = False
        self.pending: set[Ticket] = set()

    def __del__(self, finalizing=sys.is_finalizing) -> None:  # type: ignore[no-untyped-def]
        if not finalizing():
            self.pool.give_back(self.address, self.size, self.exported)


class Pool:
    """Keeps up to `limit` bytes of one kind of memory idle for reuse."""

    def __init__(self, gpu: Any, kind: str, limit: int) -> None:
        # The Gpu that owns this pool.
        self.gpu = gpu
        self.kind = kind
        self.limit = limit
        self.idle_bytes = 0
        self.live_bytes = 0
        self._lock = threading.Lock()
        self._returned: deque[tuple[int, int, bool]] = deque()
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        self._idle_blocks = 0
        # Exported blocks, which can be used again only once the GPU has been idle.
        self._parked: list[tuple[int, int]] = []

    def take(self, nbytes: int, *, may_wait: bool = False) -> PoolBlock:
        """A block of at least `nbytes`, which starts at a multiple of 256.

        With `may_wait`, this now and then waits for the GPU, so as to reuse exported blocks.
        """
        self.gpu.check_process()
        size = size_class(nbytes) if nbytes <= self.limit else nbytes
        if size not in self._idle:
            self.gpu.tickets.collect()
        with self._lock:
            if self._returned:
                self._take_back_returned()
            if may_wait and size not in self._idle and self._should_unpark():
                self._unpark()
            address = self._pop(size) if size in self._idle else None
        if address is None:
            address = self._allocate(size)
        with self._lock:
            self.live_bytes += size
        return PoolBlock(self, address, size)

    def _allocate(self, size: int) -> int:
        try:
            return int(self.gpu.allocate(self.kind, size))
        except OutOfDeviceMemoryError:
            if self.gpu.under_capture(anywhere=True):
                raise
            self.gpu.synchronize(None)
            self.gpu.tickets.collect()
            self.clear()
            return int(self.gpu.allocate(self.kind, size))

    def give_back(self, address: int, size: int, exported: bool) -> None:
        if self.gpu.inherited:
            return
        self._returned.append((address, size, exported))
        # The garbage collector may bring us here while this very thread holds the lock.
        if not self._lock.locked():
            try:
                with self._lock:
                    self._take_back_returned()
            except DeviceError:
                pass  # A failed GPU says so at the next call, where it can be caught.

    def clear(self) -> None:
        """Hand all idle memory back to the driver."""
        with self._lock:
            self._take_back_returned()
            self._shrink(0)

    def _take_back_returned(self) -> None:
        while self._returned:
            address, size, exported = self._returned.popleft()
            self.live_bytes -= size
            if size > self.limit:
                # The driver waits for the GPU before it frees memory.
                self.gpu.free(self.kind, address)
                continue
            self.idle_bytes += size
            self._idle_blocks += 1
            if exported:
                self._parked += [(address, size)]
            else:
                self._idle[size] += [address]
        self._shrink(self.limit)

    def _shrink(self, limit: int) -> None:
        while self.idle_bytes > limit or self._idle_blocks > _MOST_IDLE_BLOCKS:
            if self._parked:
                address, size = self._parked[0]
                del self._parked[0]
                self.idle_bytes -= size
                self._idle_blocks -= 1
            else:
                address = self._pop(next(iter(self._idle)))
            self.gpu.free(self.kind, address)

    def _pop(self, size: int) -> int:
        address = self._idle[size][-1]
        del self._idle[size][-1]
        if not self._idle[size]:
            del self._idle[size]
        self.idle_bytes -= size
        self._idle_blocks -= 1
        return address

    def _should_unpark(self) -> bool:
        parked = sum(size for _, size in self._parked)
        many = len(self._parked) >= _MOST_PARKED_BLOCKS or parked > self.limit // 4
        return many and not self.gpu.under_capture(anywhere=True)

    def _unpark(self) -> None:
        # Only an idle GPU is known to be done with exported blocks.
        self.gpu.synchronize(None)
        while self._parked:
            address, size = self._parked[-1]
            del self._parked[-1]
            self._idle[size] += [address]


@lru_cache(maxsize=256)
def size_class(nbytes: int) -> int:
    """`nbytes` rounded up, by an eighth at most, so that similar requests share blocks."""
    step = max(_SMALLEST, 1 << max(nbytes.bit_length() - 4, 0))
    return max(-(-nbytes // step), 1) * step
