"""Streams: Dunnage's own, and the handles of other libraries'."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from . import cuda
from .current_streams import LEGACY_STREAM
from .errors import DeviceError
from .gpu import Gpu
from .registry import open_gpu, open_gpus, parse_device
from .sim import SimGpu

_LOWEST_ADDRESS = 4096


class Stream:
    """A queue of GPU work, for programs that have none from CuPy or PyTorch.

    Args:
        device: a GPU, such as "cuda:0" or "sim:0".

    Raises:
        ValueError: for the host.
        DeviceError: if the GPU is missing.

    >>> stream, u = dn.Stream("sim:0"), dn.empty(2, "i4", "sim:0")
    >>> dn.copy(u, np.array([1, 2], "i4"), stream)
    >>> stream.synchronize()
    """

    def __init__(self, device: str = "cuda:0") -> None:
        gpu = parse_device(device).gpu
        if gpu is None:
            raise ValueError(f"a stream belongs to a GPU, and {device!r} is none")
        self._gpu = gpu
        self._handle = gpu.new_stream()
        weakref.finalize(self, _free, gpu, self._handle).atexit = False

    @property
    def device(self) -> str:
        """The GPU that it belongs to."""
        return self._gpu.name

    @property
    def handle(self) -> int:
        """The driver's handle, as CuPy's and PyTorch's ExternalStream take it."""
        return self._handle

    def synchronize(self) -> None:
        """Wait for the work queued so far."""
        self._gpu.synchronize(self._handle)
        self._gpu.tickets.collect()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle

    def __repr__(self) -> str:
        return f"Stream({self.device!r})"


class SupportsCudaStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


class TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


class CupyStream(Protocol):
    @property
    def ptr(self) -> int: ...


StreamLike: TypeAlias = Stream | SupportsCudaStream | TorchStream | CupyStream | int | None


def _free(gpu: Gpu, handle: int) -> None:
    if not gpu.inherited:
        gpu.free_stream(handle)


def stream_handle(stream: Any, gpu: Gpu | None = None) -> int:
    """The driver's handle of any library's stream. With `gpu`, one that can be used there."""
    if type(stream) is Stream:
        if gpu is not None and gpu is not stream._gpu:
            raise ValueError(f"the stream belongs to {stream.device}, but the arrays to {gpu.name}")
        return stream._handle
    # PyTorch's own attribute is quicker than its protocol.
    handle: Any = getattr(stream, "cuda_stream", None)
    if type(handle) is int and _LOWEST_ADDRESS <= handle < 1 << 64:
        return handle
    if handle is None:
        protocol = getattr(stream, "__cuda_stream__", None)
        if protocol is not None:
            handle = (protocol() if callable(protocol) else protocol)[1]
        elif type(stream).__name__ in ("CUstream", "cudaStream_t"):
            handle = int(stream)
        else:
            handle = getattr(stream, "ptr", stream)
    try:
        if isinstance(handle, bool):
            raise TypeError
        handle = operator.index(handle)
    except TypeError:
        raise TypeError(
            "stream must be a stream of Dunnage, CuPy or PyTorch, an object with "
            f"__cuda_stream__, or an integer handle, not {stream!r}"
        ) from None
    # Beyond the two default streams a handle is an address, which the driver follows blindly.
    real = gpu is not None and not gpu.simulated
    if not 0 <= handle < 1 << 64 or (real and 2 < handle < _LOWEST_ADDRESS):
        raise ValueError(f"{handle} is not the handle of a stream")
    return handle or LEGACY_STREAM


def stream_gpu(stream: StreamLike, gpus: Sequence[Gpu]) -> Gpu | None:
    """The GPU of a stream that was passed with arrays on no GPU, or on several."""
    if type(stream) is Stream:
        return stream._gpu
    handle = stream_handle(stream)
    if gpus and gpus[0].simulated:
        return gpus[0]
    # PyTorch's and CuPy's streams know their GPU. Any other is taken to be the current one's.
    device = getattr(stream, "device", None)
    ordinal = getattr(stream, "device_id", getattr(device, "index", None))
    try:
        return open_gpu(
            ordinal if type(ordinal) is int and ordinal >= 0 else cuda.current_ordinal()
        )
    except DeviceError:
        return next(
            (g for g in open_gpus() if isinstance(g, SimGpu) and g.has_stream(handle)), None
        )
