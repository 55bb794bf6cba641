"""A node: the ranks of a communicator that have mapped each other's memory, once for all objects.

Each rank has one growing file. It starts with the headers of all lanes, and blocks for payloads
follow. A lane is free again once no rank uses it, which the ranks learn whenever they open a group.
"""

import array
import hashlib
import mmap
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..memory import SharedBytes

LANES, LANE_BYTES = 4096, 384
_IDLE_BYTES = 64 << 20


def this_node() -> int:
    """A number that the ranks of one node share."""
    return int.from_bytes(hashlib.sha256(os.fsencode(os.uname().nodename)).digest()[:7])


class Node:
    """Making one is collective, and `gather` must be an all-gather. It may have one member."""

    def __init__(self, rank: int, gather: Callable[[Any], list[Any]]) -> None:
        files: dict[int, SharedBytes] = {}
        with suppress(OSError):
            files[rank] = SharedBytes.create(LANES * LANE_BYTES, None)
        own = (this_node(), files[rank].handle if files else None, os.getpid())
        names, handles, self.pids, cores = zip(
            *gather((*own, os.sched_getaffinity(0))), strict=True
        )
        near = [n for n, name in enumerate(names) if name == own[0] and handles[n] and files]
        with suppress(OSError):
            files |= {n: SharedBytes.open(handles[n], None) for n in near if n != rank}
        mapped = gather(len(files) == len(near))
        self.ranks = [n for n in near if mapped[n] and mapped[rank]] or [rank]
        # Each member's index, by its rank.
        self.members = {rank: n for n, rank in enumerate(self.ranks)}
        self.own, self.whole = self.members[rank], len(self.ranks) == len(names)
        # With fewer cores than ranks, a rank that spins may keep its peer from running.
        self.crowded = len(set().union(*(cores[n] for n in self.ranks))) < len(self.ranks)
        self.files = [files[n] for n in self.ranks if n in files]
        # For compiled code: the address and the size of each member's mapping.
        self.windows = array.array("q", [n for f in self.files for n in (f.view.address, f.size)])
        self._end, self._idle_bytes = LANES * LANE_BYTES, 0
        self._idle: defaultdict[int, list[tuple[int, bool]]] = defaultdict(list)
        self.lock = threading.RLock()
        self._taken = 0
        # Lanes that this rank has left. The garbage collector may add to it at any time.
        self.left: list[int] = []
        # Callbacks by lane: for when this rank has left it, and for when all ranks have.
        self.when_left: defaultdict[int, list[Callable[[], object]]] = defaultdict(list)
        self.when_free: defaultdict[int, list[Callable[[Node], object]]] = defaultdict(list)

    def map_up_to(self, member: int, end: int) -> int:
        """Map a member's file at least up to `end`, and return its address."""
        with self.lock:
            if (file := self.files[member]).size < end:
                file.grow(1 << (end - 1).bit_length())
                self.windows[2 * member] = file.view.address
                self.windows[2 * member + 1] = file.size
            return file.view.address

    def take_block(self, nbytes: int) -> tuple[int, int]:
        """Allocate whole pages in this rank's file. Returns their start and their size."""
        grain = max(mmap.PAGESIZE, 1 << max(nbytes.bit_length() - 3, 0))
        size = -(-nbytes // grain) * grain
        with self.lock:
            start, has_pages = self._idle[size].pop() if self._idle[size] else (self._end, False)
            self._end, self._idle_bytes = (
                max(self._end, start + size),
                self._idle_bytes - size * has_pages,
            )
            try:
                if not has_pages:
                    self.files[self.own].reserve(start, size)
                    self.map_up_to(self.own, start + size)
            except OSError as error:
                raise MemoryError(f"no {size:,} bytes of shared memory: {error}") from None
        return start, size

    def free_block(self, start: int, size: int) -> None:
        with self.lock:
            if kept := self._idle_bytes + size <= _IDLE_BYTES:
                self._idle_bytes += size
            else:
                self.files[self.own].discard(start, size)
            self._idle[size].insert(len(self._idle[size]) * kept, (start, kept))

    def taken_lanes(self) -> int:
        """A bit for each lane that this rank uses."""
        while self.left:
            for action in self.when_left.pop(lane := self.left.pop(), ()):
                action()
            self._taken &= ~(1 << lane)
        return self._taken

    def note_taken(self, anywhere: int) -> None:
        """Free the blocks of the lanes that no rank uses. `anywhere` has a bit for each in use."""
        for lane in [lane for lane in list(self.when_free) if not anywhere >> lane & 1]:
            for action in self.when_free.pop(lane):
                action(self)

    def take_lane(self, anywhere: int) -> int | None:
        """Take the first lane that is free on all ranks, if there is one."""
        lane = (~anywhere & (anywhere + 1)).bit_length() - 1
        if lane >= LANES:
            return None
        self._taken |= 1 << lane
        return lane
