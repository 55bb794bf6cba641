"""NCCL: payloads from GPU to GPU, in a node or between nodes."""

import ctypes
import importlib.util
import math
import operator
import os
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ...kernel import Int, Kernel, Pointer, gpu_kernel, i64
from ...memory import DeviceError, Gpu, Launch, View, bytes_in, current_gpu, device_view, host_view
from .. import orphan_requests
from ..deadlocks import OutOfStepError
from ..groups import Group
from ..logs import log
from ..waiting import library_wait, timeout
from .interface import SPOILT, TURNS, Awaited, Queued, StreamTransport

_LIBRARY_NAME, _NCCL_UINT8 = "libnccl.so.2", 1
_CALL_SECONDS, _ENDING_SECONDS = 0.1, 3

# Each is a peer, the buffer to send to it, and the buffer to receive into.
Pairs = Sequence[tuple[int, View | None, View | None]]


class _Id(ctypes.Structure):
    _fields_ = (("text", ctypes.c_ubyte * 128),)


@cache
def library() -> Any:
    """The library of NVIDIA's wheel, or else the system's. Raises DeviceError if there is none."""
    # Beside PyTorch's communicators, NCCL may deadlock unless it orders them as the host does.
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    wheels = importlib.util.find_spec("nvidia")
    folders = wheels.submodule_search_locations or () if wheels else ()
    paths = [path for f in folders if (path := Path(f, "nccl/lib", _LIBRARY_NAME)).exists()]
    try:
        # A process has room for one NCCL, and PyTorch may have brought its own.
        with suppress(OSError):
            return _typed(ctypes.CDLL(_LIBRARY_NAME, os.RTLD_NOLOAD))
        return _typed(ctypes.CDLL(str(paths[0]) if paths else _LIBRARY_NAME))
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


class NcclCommunicator:
    """An NCCL communicator and its stream. Making one is collective."""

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
        """Queue the transfers. The first one with a peer blocks until that peer has connected."""
        nccl = library()
        with self._busy, self.gpu.current():
            if not (handle := self._handle):
                raise DeviceError("NCCL was stopped after a fault")
            _check(nccl.ncclGroupStart())
            try:
                for peer, *boxes in pairs:
                    for function, box in zip((nccl.ncclSend, nccl.ncclRecv), boxes, strict=True):
                        if box is not None and box.shape[0]:
                            place = (box.address, box.shape[0], _NCCL_UINT8)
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
            # This unblocks a thread that waits in NCCL for a peer, without freeing its memory.
            nccl.ncclCommRevoke(handle, 0)
            idle = self._busy.acquire(timeout=10 * _CALL_SECONDS)
        if idle:
            self._busy.release()
        nccl.ncclCommAbort(handle)

    def close(self) -> None:
        if not self.captured and self._end(library().ncclCommDestroy):
            self.gpu.free_stream(self.stream)

    def _end(self, function: Any) -> bool:
        """Abort or destroy the communicator. Returns whether that finished in time.

        It runs on a thread, since either call may block on a peer or on a graph.
        """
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


def start(group: Group, gpu: Gpu | None = None) -> "Shared | None":
    """NCCL on this GPU or on the current one, if all ranks have it. This is collective."""
    if (wire := group.wire) is None:
        return None
    try:
        gpu = gpu or current_gpu()
        known = wire.nccl.get(gpu)
        why = known if isinstance(known, str) and group.transport != "nccl" else why_unusable(gpu)
    except DeviceError as error:
        known, why = None, str(error)
    number = known.number if isinstance(known, Shared) and known.sound else None
    whys, numbers = zip(*group.reduce({(why or "", number)}, operator.or_), strict=True)
    if gpu is None or any(whys):
        log.info("rank %d: NCCL is not used: %s", group.rank, max(whys))
        vars(group)["why_no_nccl"] = max(whys)
        return None
    try:
        if len(numbers) > 1 or number is None:
            wire.nccl[gpu] = Shared(group, gpu)
    except DeviceError as error:
        # All ranks get this error, and none will try again on this wire.
        if group.transport == "nccl" or group.fault is not None:
            raise
        wire.nccl[gpu] = str(error)
        if wire.rank == 0:
            text = f"NCCL did not start, so values take a slower way between GPUs: {error}"
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        return None
    shared: Shared = wire.nccl[gpu]
    shared.serve(group)
    return shared


def check_started(group: Group, shared: "Shared | None", gpu: Gpu) -> None:
    if group.transport == "nccl" and shared is None and not gpu.simulated:
        raise DeviceError(f"the transport is 'nccl', but {vars(group).get('why_no_nccl')}")


class Shared:
    """The communicator that all groups on a wire share. A fault in one group stops them all."""

    def __init__(self, group: Group, gpu: Gpu) -> None:
        self.communicator, self.gpu = NcclCommunicator(group, gpu), gpu
        self.number, self.sound = group.number, True
        self._groups: weakref.WeakSet[Group] = weakref.WeakSet()
        weakref.finalize(self, orphan_requests.later, self.communicator.close).atexit = False

    def serve(self, group: Group) -> None:
        if group not in self._groups:
            self._groups.add(group)
            group.on_fault.append(self._stop)
            group.probes.append(self.communicator.check)

    def _stop(self) -> None:
        if self.sound:
            self.sound = False
            self.communicator.abort()
            for group in list(self._groups):
                cause = RuntimeError("NCCL was stopped after a fault of another object")
                group.abandon(cause, tell=bool(group.wire and group.wire.threaded))

    def trade(self, group: Group, pairs: Pairs) -> None:
        """Transfer, and wait on the host."""
        communicator, gpu = self.communicator, self.gpu
        communicator.transfer(pairs, communicator.stream)
        gpu.urge(done := gpu.record(communicator.stream))
        group.poll(partial(gpu.happened, done), lambda: [peer for peer, _, _ in pairs])
        gpu.release(done)


def check_labels(k: Kernel, table: Pointer, count: Int, label: Int, wrong: Pointer) -> None:
    """Set `wrong` if any inbox has another label. The table has the labels' addresses."""
    for n in k.parallel(count):
        with k.when(k.pointer(table.of(i64)[n], i64)[0] != label):
            wrong.of(i64)[0] = 1


class StreamNccl(StreamTransport):
    """The transfers run on the communicator's stream, beside what the caller queues meanwhile.

    NCCL has no tags, so a label behind each payload shows whether it was meant for this plan.
    """

    name = "nccl"

    def __init__(
        self, group: Group, shared: Shared, sent: Mapping[int, int], received: Mapping[int, int]
    ) -> None:
        self._communicator, gpu = shared.communicator, shared.gpu
        label = np.array([group.number << 24 ^ group.steps])

        def box(nbytes: int) -> View:
            view = device_view((nbytes + 7 & -8) + 8, gpu)
            gpu.upload(view.bounds()[1] - 8, label.ctypes.data, 8)
            return view

        with group.together():
            self._pairs = [(peer, box(sent[peer]), box(received[peer])) for peer in sent]
            ends = np.array([0, *(inbox.bounds()[1] - 8 for _, _, inbox in self._pairs)])
            self._table, self._wrong = device_view(ends.nbytes, gpu), host_view(8, [], gpu)
            gpu.upload(self._table.address, ends.ctypes.data, ends.nbytes)
            self._flag = self._wrong.as_numpy().view(np.int64)
            self._flag[0], arguments = 0, (self._table.address + 8, len(sent), int(label[0]))
            self._check = gpu_kernel(check_labels, gpu, 32).prepare(
                1, *arguments, self._wrong.address
            )
        self.outboxes = {p: [bytes_in(out, 0, sent[p])] * TURNS for p, out, _ in self._pairs}
        self.inboxes = {p: [bytes_in(box, 0, received[p])] * TURNS for p, _, box in self._pairs}
        # An abort leaves stale values in an inbox, so with a timeout each run first fills it with
        # NaN.
        self._spoiling: list[Launch] = []
        if timeout() < math.inf and (most := max((received[peer] for peer in sent), default=0)):
            junk, self._junk = np.full(most, SPOILT, np.uint8), device_view(most, gpu)
            gpu.upload(self._junk.address, junk.ctypes.data, most)
            self._spoiling = [
                gpu.prepare_copy(boxes[0].address, self._junk.address, received[peer])
                for peer, boxes in self.inboxes.items()
                if received[peer]
            ]
        # Connect now, so that no run has to wait for that.
        shared.trade(group, self._pairs)

    def check(self) -> None:
        if self._flag[0]:
            raise OutOfStepError("the ranks have run plans that use NCCL in different orders")

    def _fork(self, stream: int) -> None:
        communicator = self._communicator
        communicator.gpu.link(communicator.stream, stream)
        if self._spoiling:
            communicator.gpu.submit(self._spoiling, communicator.stream)
        communicator.transfer(self._pairs, communicator.stream)
        communicator.gpu.submit([self._check], communicator.stream)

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
