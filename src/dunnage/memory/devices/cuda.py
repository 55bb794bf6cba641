"""NVIDIA GPUs, through the driver's own interface."""

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from ..interrupts import uninterrupted
from .current_streams import current_streams
from .errors import DeviceError, OutOfDeviceMemoryError
from .gpu import WAIT, Event, Flag, Gpu, Launch, capture_error
from .launchers import local_rank

_HOST_MEMORY = 1
_IPC_HANDLE_BYTES = 64
_API_VERSION = 12000
_NOT_READY, _CAPTURE_IMPLICIT = 600, 906
# CUstreamBatchMemOpParams: the operation, an address and a 32-bit value. The rest stays zero.
_MEMORY_OPERATION = struct.Struct("=I4xQI28x")
_AWAIT, _SET, _MOST_OPERATIONS = 1, 2, 255


@cache
def driver() -> Any:
    """The started driver. Raises DeviceError, which says what is missing, if there is none."""
    try:
        from cuda.bindings import driver as cu
    except ImportError:
        raise DeviceError(
            "NVIDIA GPUs need the package cuda-bindings; install Dunnage with its 'cuda' extra"
        ) from None
    try:
        (status,) = cu.cuInit(0)
    except Exception as error:  # Each release of the bindings has its own type for this.
        raise DeviceError("no NVIDIA driver was found, so no GPU can be used") from error
    if status:
        raise DeviceError(f"the NVIDIA driver found no usable GPU ({status.name})")
    return cu


def _checked(result: tuple[Any, ...], doing: str) -> Any:
    status = result[0]
    if status:
        full = status.name == "CUDA_ERROR_OUT_OF_MEMORY"
        raise (OutOfDeviceMemoryError if full else DeviceError)(f"could not {doing}: {status.name}")
    return result[-1]


def gpu_count() -> int:
    return int(_checked(driver().cuDeviceGetCount(), "count the GPUs"))


def local_ordinal() -> int:
    """The ranks of a node take its GPUs in turn."""
    return local_rank() % max(gpu_count(), 1)


def context_ordinal() -> int | None:
    """The number of this thread's current GPU, if it has one."""
    status, device = driver().cuCtxGetDevice()
    return None if status else int(device)


def current_ordinal() -> int:
    """The number of this thread's current GPU, or of this rank's own if it has none."""
    return local_ordinal() if (ordinal := context_ordinal()) is None else ordinal


def _capability(ordinal: int) -> int:
    cu, capability = driver(), 0
    for part in ("MAJOR", "MINOR"):
        name = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}")
        digit = _checked(cu.cuDeviceGetAttribute(name, ordinal), "ask the GPU")
        capability = 10 * capability + int(digit)
    return capability


def describe(ordinal: int) -> str:
    name = _checked(driver().cuDeviceGetName(128, ordinal), "ask the GPU")
    total = _checked(driver().cuDeviceTotalMem(ordinal), "ask the GPU")
    model = name.split(b"\0")[0].decode()
    return f"{model}, {total / 2**30:.0f} GiB, compute capability {_capability(ordinal) / 10}"


@cache
def _pointer_attributes(*names: str) -> list[Any]:
    return [getattr(driver().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in names]


def _query_pointer(address: int, *names: str) -> list[int]:
    result = driver().cuPointerGetAttributes(len(names), _pointer_attributes(*names), address)
    return [int(value) for value in _checked(result, "find out where an array lies")]


def ordinal_at(address: int) -> int | None:
    """The number of the GPU whose memory holds an address, if the driver knows the address."""
    kind, ordinal = _query_pointer(address, "MEMORY_TYPE", "DEVICE_ORDINAL")
    return ordinal if kind else None


def pinned_until(address: int) -> int:
    """Where the pinned memory around a host address ends, or 0 if it is not pinned."""
    kind, start, size = _query_pointer(address, "MEMORY_TYPE", "RANGE_START_ADDR", "RANGE_SIZE")
    # A kernel can use the memory only if the GPU maps it at the same address.
    return start + size if kind == _HOST_MEMORY and start <= address < start + size else 0


class CudaGpu(Gpu):
    """A GPU in its primary context, which CuPy, PyTorch and JAX share."""

    simulated = False

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        self.name, self.ordinal = f"cuda:{ordinal}", ordinal
        self._cu = cu = driver()
        count = gpu_count()
        if ordinal >= count:
            raise DeviceError(f"there is no {self.name}: this process sees {count} GPU(s)")
        self._device = _checked(cu.cuDeviceGet(ordinal), f"open {self.name}")
        self._context = _checked(cu.cuDevicePrimaryCtxRetain(self._device), f"open {self.name}")
        self.context = int(self._context)
        self.capability = _capability(ordinal)
        self._events: list[Event] = []
        self._streams: set[int] = set()
        self._relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._upload_stream = self.new_stream()

    def _call(self, doing: str, function: Callable[..., tuple[Any, ...]], *args: object) -> Any:
        """Call the driver in our context, and leave the caller's current device as it was."""
        if self.inherited:
            self.check_process()
        cu = self._cu
        if int(cu.cuCtxGetCurrent()[1] or 0) == self.context:
            result = function(*args)
        else:
            with uninterrupted(), self.current():
                result = function(*args)
        if result[0]:
            _checked(result, f"{doing} on {self.name}")
        return result[-1]

    @contextmanager
    def current(self) -> Iterator[None]:
        self.check_process()
        _checked(self._cu.cuCtxPushCurrent(self._context), f"use {self.name}")
        try:
            yield
        finally:
            self._cu.cuCtxPopCurrent()

    def claim_thread(self) -> None:
        if not int(self._cu.cuCtxGetCurrent()[1] or 0):
            _checked(self._cu.cuCtxSetCurrent(self._context), f"use {self.name}")

    @contextmanager
    def beside_capture(self) -> Iterator[None]:
        exchange = self._cu.cuThreadExchangeStreamCaptureMode
        before = self._call("relax capture", exchange, self._relaxed)
        try:
            yield
        finally:
            exchange(before)

    def describe(self) -> str:
        return describe(self.ordinal)

    def reaches(self, other: Gpu) -> bool:
        if not isinstance(other, CudaGpu):
            return False
        with self.current():
            (status,) = self._cu.cuCtxEnablePeerAccess(other.context, 0)
        return status.name in ("CUDA_SUCCESS", "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED")

    def allocate(self, kind: str, size: int) -> int:
        cu = self._cu
        doing = f"allocate {size:,} bytes of {kind} memory"
        with self.beside_capture():
            if kind == "pinned":
                flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
                return int(self._call(doing, cu.cuMemHostAlloc, size, flags))
            if kind == "managed":
                flags = cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL.value
                return int(self._call(doing, cu.cuMemAllocManaged, size, flags))
            return int(self._call(doing, cu.cuMemAlloc, size))

    def free(self, kind: str, address: int) -> None:
        function = self._cu.cuMemFreeHost if kind == "pinned" else self._cu.cuMemFree
        with self.beside_capture():
            self._call("free memory", function, address)

    def free_bytes(self) -> int:
        return int(self._call("measure free memory", lambda: self._cu.cuMemGetInfo()[:2]))

    def upload(self, dst: int, src: int, size: int) -> None:
        with uninterrupted(), self.beside_capture():
            self._call("copy", self._cu.cuMemcpyHtoDAsync, dst, src, size, self._upload_stream)
            self.synchronize(self._upload_stream)

    def prepare_copy(self, dst: int, src: int, size: int) -> Launch:
        return self.prepare_call(
            partial(self._call, "copy", self._cu.cuMemcpyAsync, dst, src, size)
        )

    def prepare_call(self, queue: Callable[[int], object]) -> Launch:
        def launch(stream: int, event: int) -> int:
            queue(stream)
            return self._end(stream, event)

        return launch

    def prepare_flags(self, flags: Sequence[Flag]) -> Launch:
        word = ctypes.c_uint64
        function = ctypes.CFUNCTYPE(ctypes.c_int, word, word, ctypes.c_char_p, word)(
            self.entry_point("cuStreamBatchMemOp")
        )
        packed = [_MEMORY_OPERATION.pack(_AWAIT if f.awaited else _SET, *f[:2]) for f in flags]
        batches = [packed[n : n + _MOST_OPERATIONS] for n in range(0, len(flags), _MOST_OPERATIONS)]
        arguments = [(len(batch), b"".join(batch), 0) for batch in batches]

        def queue(stream: int) -> tuple[Any]:
            for each in arguments:
                if status := function(stream, *each):
                    return (self._cu.CUresult(status),)
            return (0,)

        return self.prepare_call(partial(self._call, "signal between streams", queue))

    def _end(self, stream: int, event: int) -> int:
        """Record `event`, or wait if it is WAIT. Returns 1 if it did either, and else 0."""
        if event == WAIT:
            self.synchronize(stream)
        elif not event or self.capturing(stream):
            return 0
        else:
            self._call("record an event", self._cu.cuEventRecord, event, stream)
        return 1

    def submit(self, launches: Sequence[Launch], stream: int, event: Event | None = None) -> bool:
        if self.inherited:
            self.check_process()
        ending = 0 if event is None else int(event)
        if len(launches) == 1:
            outcome = launches[0](stream, ending)
        else:
            outcome = 0
            for launch in launches[:-1]:
                outcome = outcome or launch(stream, 0)
            outcome = outcome or (launches[-1] if launches else self._end)(stream, ending)
        if outcome < 0:
            _checked((self._cu.CUresult(-outcome),), f"run work on {self.name}")
        return bool(outcome)

    def finish(self, launches: Sequence[Launch], stream: int) -> None:
        # A single compiled launch can also wait, in one call that Ctrl-C cannot interrupt.
        if len(launches) == 1 and type(launches[0]) is partial:
            self.submit(launches, stream, WAIT)
        else:
            super().finish(launches, stream)

    def new_stream(self, *, urgent: bool = False) -> int:
        flags = self._cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        with self.beside_capture():
            # The driver clamps the priority to its range.
            create, priority = self._cu.cuStreamCreateWithPriority, -100 * urgent
            stream = int(self._call("create a stream", create, flags, priority))
        self._streams.add(stream)
        return stream

    def free_stream(self, stream: int) -> None:
        self._streams.discard(stream)
        self._call("destroy a stream", self._cu.cuStreamDestroy, stream)

    def new_event(self) -> Event:
        try:
            return self._events.pop()
        except IndexError:
            flags = self._cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
            return self._call("create an event", self._cu.cuEventCreate, flags)

    def release(self, event: Event) -> None:
        self._events.append(event)

    def happened(self, event: Event) -> bool:
        return bool(self._call("finish the queued work", self._query, event))

    def _query(self, event: Event) -> tuple[Any, bool]:
        (status,) = self._call_relaxed(self._cu.cuEventQuery, event)
        return (0, False) if status == _NOT_READY else (status, True)

    def wait(self, event: Event) -> None:
        self._call("finish the queued work", self._call_relaxed, self._cu.cuEventSynchronize, event)

    def follow(self, stream: int, event: Event) -> None:
        self._call("order two streams", self._cu.cuStreamWaitEvent, stream, event, 0)

    def link(self, stream: int, after: int) -> None:
        event = self.new_event()
        self._call("order two streams", self._cu.cuEventRecord, event, after)
        self.follow(stream, event)
        self.release(event)

    def synchronize(self, stream: int | None) -> None:
        if stream is not None:
            self._call("finish the queued work", self._synchronize, stream)
        elif self.under_capture(anywhere=True):
            raise capture_error()
        else:
            self._call("finish the queued work", self._cu.cuCtxSynchronize)

    def _synchronize(self, stream: int) -> Any:
        status, capturing = self._cu.cuStreamIsCapturing(stream)
        if capturing or status == _CAPTURE_IMPLICIT:
            raise capture_error()
        return self._call_relaxed(self._cu.cuStreamSynchronize, stream)

    def _call_relaxed(self, function: Callable[[Any], Any], argument: object) -> Any:
        """Call in relaxed capture mode, so as not to invalidate a capture on another stream."""
        exchange = self._cu.cuThreadExchangeStreamCaptureMode
        _, before = exchange(self._relaxed)
        try:
            return function(argument)
        finally:
            exchange(before)

    def capturing(self, stream: int) -> bool:
        return bool(self._call("use the stream", self._capturing, stream))

    def _capturing(self, stream: int) -> Any:
        answer = self._cu.cuStreamIsCapturing(stream)
        # The default stream is tied to each blocking one, and so to its capture.
        return (0, True) if answer[0] == _CAPTURE_IMPLICIT else answer

    def under_capture(self, *, anywhere: bool = False) -> bool:
        streams = current_streams(self.ordinal)
        return any(map(self.capturing, streams | self._streams if anywhere else streams))

    def uuid(self) -> bytes:
        return bytes(_checked(self._cu.cuDeviceGetUuid(self._device), "ask the GPU").bytes)

    def ipc_handle(self, address: int) -> bytes:
        """What another process needs to map the allocation at this address."""
        handle = self._call("share memory", self._cu.cuIpcGetMemHandle, address)
        return ctypes.string_at(handle.getPtr(), _IPC_HANDLE_BYTES)

    def ipc_open(self, text: bytes) -> int:
        handle = self._cu.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), text, _IPC_HANDLE_BYTES)
        flags = self._cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
        with self.beside_capture():
            return int(self._call("map shared memory", self._cu.cuIpcOpenMemHandle, handle, flags))

    def ipc_close(self, address: int) -> None:
        with self.beside_capture():
            self._call("unmap shared memory", self._cu.cuIpcCloseMemHandle, address)

    def load(self, ptx: bytes, name: str) -> int:
        """The kernel `name` in some PTX, which the driver assembles."""
        with self.beside_capture():
            module = self._call("load a kernel", self._cu.cuModuleLoadData, ptx + b"\0")
            find = self._cu.cuModuleGetFunction
            return int(self._call("load a kernel", find, module, name.encode()))

    def entry_point(self, name: str) -> int:
        """The address of one of the driver's functions, for compiled code to call."""
        result = self._cu.cuGetProcAddress(name.encode(), _API_VERSION, 0)
        return int(_checked(result[:2], f"find {name}"))
