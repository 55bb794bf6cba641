"""The simulated GPU's memory and streams.

Work waits in its stream until something needs it done, and fresh memory holds junk. So a
missing wait gives wrong bytes on every run, where a real GPU would give them on some.
"""

import ctypes
import itertools
import mmap
import os
import threading
import time
from bisect import bisect_right, insort
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from ..interrupts import uninterrupted
from .current_streams import LEGACY_STREAM
from .errors import OutOfDeviceMemoryError
from .gpu import Event, Flag, Gpu, Launch, capture_error

Work = Callable[[], object]

_CAPACITY = 16 << 30
_JUNK, _JUNK_BYTES = 0xA5, 1 << 24
_PAUSE = 1e-4

_handles = itertools.count(0x5150_0000)
_lock = threading.RLock()
_starts: list[int] = []
_mappings: dict[int, tuple[mmap.mmap, str, "SimGpu"]] = {}


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_new_lock)


def locate(address: int) -> "tuple[str, SimGpu] | None":
    """The kind and the GPU of the simulated memory at an address."""
    if not _starts:
        return None
    with _lock:
        at = bisect_right(_starts, address)
        if not at:
            return None
        memory, kind, gpu = _mappings[_starts[at - 1]]
        return (kind, gpu) if address < _starts[at - 1] + len(memory) else None


@dataclass
class _Queue:
    work: deque[Work] = field(default_factory=deque)
    queued: int = 0
    done: int = 0
    background_until: int = 0
    graph: list[Work] | None = None

    def advance(self, until: int) -> bool:
        """Run the work up to `until`. Returns False if some work returned False, to be retried."""
        # As in a real driver's call, no signal handler runs here. It might use this very stream.
        with uninterrupted(deferring=True), _lock:
            while self.done < until:
                self.done += 1
                if (work := self.work.popleft())() is False:
                    self.done -= 1
                    self.work.appendleft(work)
                    return False
        return True

    def run(self, until: int) -> None:
        while not self.advance(until):
            time.sleep(_PAUSE)

    def run_in_background(self, until: int) -> None:
        """Run the work up to `until` on a thread, since another process is waiting for it."""
        with uninterrupted(deferring=True), _lock:
            idle, self.background_until = (
                not self.background_until,
                max(self.background_until, until),
            )
            if idle and until:
                threading.Thread(target=self._catch_up, name="dunnage-sim", daemon=True).start()

    def _catch_up(self) -> None:
        while True:
            self.run(self.background_until)
            with _lock:
                if self.done >= self.background_until:
                    self.background_until = 0
                    return


class SharedWork(partial[object]):
    """Work that another process may be waiting for."""


def _use_flag(flag: Flag) -> bool:
    word = ctypes.c_uint32.from_address(flag.address)
    if not flag.awaited:
        word.value = flag.value
    return not flag.awaited or word.value >= flag.value


@dataclass
class _Event:
    queue: _Queue
    position: int


class SimGpu(Gpu):
    """A GPU made of host memory. Any integer is a stream, and none waits for another."""

    simulated = True

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        self.name, self.ordinal = f"sim:{ordinal}", ordinal
        self.capacity = _CAPACITY
        self.used = 0
        self.launches = 0
        self._queues: defaultdict[int, _Queue] = defaultdict(_Queue)

    def describe(self) -> str:
        return "simulated GPU"

    def uuid(self) -> bytes:
        return b"simulated %d" % self.ordinal

    def reaches(self, other: Gpu) -> bool:
        return other.simulated

    def allocate(self, kind: str, size: int) -> int:
        self.check_process()
        with uninterrupted(deferring=True), _lock:
            refusal = f"could not allocate {size:,} bytes of {kind} memory on {self.name}"
            if kind != "pinned" and size > self.free_bytes():
                raise OutOfDeviceMemoryError(f"{refusal}: {self.free_bytes():,} are free")
            try:
                memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            except (OSError, OverflowError) as error:
                raise OutOfDeviceMemoryError(f"{refusal}: {error}") from None
            address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            ctypes.memset(address, _JUNK, min(size, _JUNK_BYTES))
            _mappings[address] = (memory, kind, self)
            insort(_starts, address)
            self.used += size if kind != "pinned" else 0
        return address

    def free(self, kind: str, address: int) -> None:
        with uninterrupted(deferring=True), _lock:
            for queue in list(self._queues.values()):
                # Work that waits for another process keeps its own memory alive.
                queue.advance(queue.queued)
            _starts.remove(address)
            memory, _, _ = _mappings.pop(address)
            self.used -= len(memory) if kind != "pinned" else 0

    def free_bytes(self) -> int:
        return self.capacity - self.used

    def enqueue(self, stream: int, work: Work) -> None:
        self.check_process()
        with uninterrupted(deferring=True), _lock:
            queue = self._queues[stream]
            if queue.graph is not None:
                queue.graph.append(work)
            else:
                queue.work.append(work)
                queue.queued += 1
                if type(work) is SharedWork:
                    queue.run_in_background(queue.queued)

    def upload(self, dst: int, src: int, size: int) -> None:
        ctypes.memmove(dst, src, size)

    def prepare_copy(self, dst: int, src: int, size: int) -> Launch:
        return lambda stream, event: self.enqueue(stream, lambda: ctypes.memmove(dst, src, size))

    def prepare_call(self, queue: Callable[[int], object]) -> Launch:
        return lambda stream, event: queue(stream)

    def prepare_flags(self, flags: Sequence[Flag]) -> Launch:
        def launch(stream: int, event: int) -> None:
            for flag in flags:
                self.enqueue(stream, SharedWork(_use_flag, flag))

        return launch

    def submit(self, launches: Sequence[Launch], stream: int, event: Event | None = None) -> bool:
        self.check_process()
        for launch in launches:
            launch(stream, 0)
        queue = self._queues[stream]
        if event is None or queue.graph is not None:
            return False
        event.queue, event.position = queue, queue.queued
        return True

    def new_stream(self, *, urgent: bool = False) -> int:
        stream = next(_handles)
        self._queues[stream] = _Queue()
        return stream

    def has_stream(self, stream: int) -> bool:
        return stream != LEGACY_STREAM and stream in self._queues

    def free_stream(self, stream: int) -> None:
        queue = self._queues.get(stream)
        if queue is not None and not queue.work:
            del self._queues[stream]

    def new_event(self) -> Event:
        return _Event(_Queue(), 0)

    def release(self, event: Event) -> None:
        pass

    def happened(self, event: Event) -> bool:
        with _lock:
            return bool(event.queue.done >= event.position)

    def urge(self, event: Event) -> None:
        event.queue.run_in_background(event.position)

    def wait(self, event: Event) -> None:
        event.queue.run(event.position)

    def follow(self, stream: int, event: Event) -> None:
        queue, position = event.queue, event.position
        self.enqueue(stream, lambda: queue.advance(position))

    def synchronize(self, stream: int | None) -> None:
        self.check_process()
        for queue in list(self._queues.values()) if stream is None else [self._queues[stream]]:
            if queue.graph is not None:
                raise capture_error()
            queue.run(queue.queued)

    def capturing(self, stream: int) -> bool:
        return self._queues[stream].graph is not None

    def under_capture(self, *, anywhere: bool = False) -> bool:
        return any(queue.graph is not None for queue in list(self._queues.values()))

    def link(self, stream: int, after: int) -> None:
        event = self.new_event()
        if self.submit((), after, event):
            self.follow(stream, event)
        elif self._queues[stream].graph is None:
            self._queues[stream].graph = self._queues[after].graph

    @contextmanager
    def capture(self, stream: int) -> Iterator[list[Work]]:
        """Collect the stream's work in a list, as a graph does. `enqueue` replays it."""
        graph: list[Work] = []
        self._queues[stream].graph = graph
        try:
            yield graph
        finally:
            for queue in list(self._queues.values()):
                if queue.graph is graph:
                    queue.graph = None
