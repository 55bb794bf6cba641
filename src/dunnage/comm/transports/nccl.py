"""NCCL: payloads from GPU to GPU, in a node or between nodes."""

import ctypes
import importlib.util
import math
import operator
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ...memory import DeviceError, Gpu, Launch, View, bytes_in, device_view
from ..groups import Group
from ..waiting import library_wait, timeout
from .interface import (
    SPOILT,
    TURNS,
    Awaited,
    Header,
    Offer,
    Outbox,
    Peer,
    Queued,
    StreamTransport,
    Transport,
)

_NAME, _BYTES = "libnccl.so.2", 1
_CALL_SECONDS, _ENDING_SECONDS = 0.1, 3

# Each is a peer, what goes to it, and where its bytes land.
Pairs = Sequence[tuple[int, View | None, View | None]]


class _Id(ctypes.Structure):
    _fields_ = (("text", ctypes.c_ubyte * 128),)


@cache
def library() -> Any:
    """The library of NVIDIA's wheel, or else the system's. Raises DeviceError if there is none."""
    # Each object has a communicator, and NCCL may deadlock unless it orders them as the host does.
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    wheels = importlib.util.find_spec("nvidia")
    folders = wheels.submodule_search_locations or () if wheels else ()
    paths = [path for f in folders if (path := Path(f, "nccl/lib", _NAME)).exists()]
    try:
        # A process has room for one NCCL, and PyTorch may have brought its own.
        with suppress(OSError):
            return _typed(ctypes.CDLL(_NAME, os.RTLD_NOLOAD))
        return _typed(ctypes.CDLL(str(paths[0]) if paths else _NAME))
    except OSError:
        raise DeviceError("NCCL was not found; install Dunnage with its 'nccl' extra") from None


def _typed(nccl: Any) -> Any:
    address, number = ctypes.c_void_p, ctypes.c_int
    for function in (nccl.ncclSend, nccl.ncclRecv):
        function.argtypes = (address, ctypes.c_size_t, number, number, address, address)
    nccl.ncclCommInitRank.argtypes = (address, number, _Id, number)
    nccl.ncclGetErrorString.restype = nccl.ncclGetLastError.restype = ctypes.c_char_p
    return nccl


def _check(status: int) -> None:
    if status:
        texts = (library().ncclGetErrorString(status), library().ncclGetLastError(None))
        raise DeviceError(f"NCCL failed: {b'; '.join(filter(None, texts)).decode()}")


def version() -> str:
    number = ctypes.c_int()
    _check(library().ncclGetVersion(ctypes.byref(number)))
    return f"{number.value // 10000}.{number.value // 100 % 100}.{number.value % 100}"


def why_unusable(gpu: Gpu) -> str | None:
    if gpu.simulated:
        return "NCCL needs a real GPU"
    try:
        library()
    except DeviceError as error:
        return str(error)
    return None


class Communicator:
    """NCCL has no tags, so each object has its own, with a stream. Making it is collective."""

    def __init__(self, group: Group, gpu: Gpu) -> None:
        # At a lower priority, a large kernel would hold the transfers back.
        self.gpu, self.stream = gpu, gpu.new_stream(urgent=True)
        # NCCL cannot be freed while a graph holds it.
        self.captured = False
        # No thread may be in NCCL while another aborts.
        self._busy = threading.RLock()
        self._handle, name = ctypes.c_void_p(), _Id()
        with group.together(), gpu.current():
            _check(library().ncclGetUniqueId(ctypes.byref(name)) if group.rank == 0 else 0)
        first = group.reduce(bytes(name) if group.rank == 0 else b"", operator.add)
        with group.together(), gpu.current(), library_wait("NCCL to start"):
            arguments = (group.size, _Id.from_buffer_copy(first), group.rank)
            _check(library().ncclCommInitRank(ctypes.byref(self._handle), *arguments))

    def transfer(self, pairs: Pairs, stream: int) -> None:
        """Queue the transfers. The first with a peer waits until that has connected."""
        nccl = library()
        with self._busy, self.gpu.current():
            if not (handle := self._handle):
                raise DeviceError("NCCL was stopped after a fault")
            _check(nccl.ncclGroupStart())
            try:
                for peer, *boxes in pairs:
                    for function, box in zip((nccl.ncclSend, nccl.ncclRecv), boxes, strict=True):
                        if box is not None and box.shape[0]:
                            place = (box.address, box.shape[0], _BYTES)
                            _check(function(*place, peer, handle, stream))
            finally:
                _check(nccl.ncclGroupEnd())

    def check(self) -> None:
        """Raise if the network has failed, after which the queued transfers would never end."""
        with self._busy:
            if handle := self._handle:
                state = ctypes.c_int()
                _check(library().ncclCommGetAsyncError(handle, ctypes.byref(state)))
                _check(state.value)

    def abort(self) -> None:
        """End its kernels, which may be waiting for a peer."""
        self._end(self._stop)

    def _stop(self, handle: ctypes.c_void_p) -> None:
        nccl = library()
        idle = self._busy.acquire(timeout=_CALL_SECONDS)
        if not idle and hasattr(nccl, "ncclCommRevoke"):
            # This frees a thread that waits in NCCL for a peer, and keeps what that thread reads.
            nccl.ncclCommRevoke(handle, 0)
            idle = self._busy.acquire(timeout=10 * _CALL_SECONDS)
        if idle:
            self._busy.release()
        nccl.ncclCommAbort(handle)

    def close(self) -> None:
        if not self.captured and self._end(library().ncclCommDestroy):
            self.gpu.free_stream(self.stream)

    def _end(self, function: Any) -> bool:
        """Whether it has ended in time. Either call may wait for a peer or for a graph."""
        handle, self._handle = self._handle, ctypes.c_void_p()
        if not handle:
            return False

        def end() -> None:
            with self.gpu.beside_capture():
                function(handle)

        thread = threading.Thread(target=end, name="dunnage-nccl", daemon=True)
        thread.start()
        thread.join(_ENDING_SECONDS)
        return not thread.is_alive()


class Nccl(Transport):
    """Sizes that differ would spoil NCCL. So once a size has been offered, each later exchange
    moves just so many bytes, whatever it has to say.
    """

    name = "nccl"

    def __init__(self, peer: Peer, communicator: Communicator | None) -> None:
        super().__init__(peer)
        self._gpu = communicator.gpu if communicator else None
        self.outgoing: View | None = None
        self.incoming: View | None = None

    @property
    def refusal(self) -> str:
        return "it does not run on this GPU" * (self._gpu is None or self._gpu is not self.peer.gpu)

    def outbox(self, nbytes: int, gpu: Gpu | None, parity: int) -> Outbox | None:
        if self.outgoing is None or gpu is not self._gpu or nbytes > self.outgoing.shape[0]:
            return None
        return Outbox(bytes_in(self.outgoing, 0, nbytes))

    def offer(self, nbytes: int, gpu: Gpu | None) -> Offer | None:
        if gpu is None or gpu is not self._gpu:
            return None
        return Offer(nbytes.to_bytes(8), partial(self._send_from, device_view(nbytes, gpu)))

    def _send_from(self, buffer: View) -> None:
        # The exchange under way still reads the old buffer.
        self._replaced, self.outgoing = self.outgoing, buffer
        self.peer.changes += 1

    def accept(self, handle: bytes) -> None:
        assert self._gpu is not None
        self.incoming = device_view(int.from_bytes(handle[:8]), self._gpu)
        self.peer.changes += 1

    def inbox(self, header: Header, gpu: Gpu | None) -> View:
        assert self.incoming is not None
        return bytes_in(self.incoming, 0, header.nbytes)


class StreamNccl(StreamTransport):
    """The transfers run on the communicator's stream, beside what the caller queues meanwhile."""

    name = "nccl"

    def __init__(
        self,
        group: Group,
        communicator: Communicator,
        sent: Mapping[int, int],
        received: Mapping[int, int],
    ) -> None:
        self._communicator, gpu = communicator, communicator.gpu
        with group.together():
            self._pairs = [
                (peer, device_view(sent[peer], gpu), device_view(received[peer], gpu))
                for peer in sent
            ]
        self.outboxes = {peer: [outbox] * TURNS for peer, outbox, _ in self._pairs}
        self.inboxes = {peer: [inbox] * TURNS for peer, _, inbox in self._pairs}
        # An abort leaves an inbox as it was, so under a timeout each run first spoils it.
        self._spoiling: list[Launch] = []
        if timeout() < math.inf and (most := max((received[peer] for peer in sent), default=0)):
            junk, self._junk = np.full(most, SPOILT, np.uint8), device_view(most, gpu)
            gpu.upload(self._junk.address, junk.ctypes.data, most)
            self._spoiling = [
                gpu.prepare_copy(inbox.address, self._junk.address, inbox.shape[0])
                for _, _, inbox in self._pairs
                if inbox.shape[0]
            ]
        # Connect now, so that no run has to wait for that.
        with group.together():
            communicator.transfer(self._pairs, communicator.stream)
            connected = gpu.record(communicator.stream)
        gpu.urge(connected)
        group.poll(partial(gpu.happened, connected), sent.keys)
        gpu.release(connected)

    def _fork(self, stream: int) -> None:
        communicator = self._communicator
        communicator.gpu.link(communicator.stream, stream)
        if self._spoiling:
            communicator.gpu.submit(self._spoiling, communicator.stream)
        communicator.transfer(self._pairs, communicator.stream)

    def after_packing(self, turn: int) -> Queued:
        return [self._communicator.gpu.prepare_call(self._fork)] if self._pairs else []

    def before_unpacking(self, turn: int) -> Queued:
        gpu = self._communicator.gpu
        join = gpu.prepare_call(partial(gpu.link, after=self._communicator.stream))
        return [Awaited(list(self.inboxes), join)] if self._pairs else []

    def release(self) -> None:
        self._communicator.abort()

    def note_capture(self) -> None:
        self._communicator.captured = True
