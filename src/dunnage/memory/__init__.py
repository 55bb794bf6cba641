"""Devices, streams, pools, and the arrays of other libraries."""

from .arrays import DeviceArray, empty, wrap
from .buffers import bytes_in, device_view, host_view, new_bytes
from .cuda import CudaGpu
from .devices import Device, clear_pools, is_pinned, parse_device, pinning_gpu, real_gpus
from .dtypes import dtype_name, is_native, named_dtype
from .errors import DeviceError
from .foreign import fix_in_place, view_of
from .gpu import LEGACY_STREAM, Gpu, Launch
from .numpy_struct import NumpyStruct
from .ordering import follow_demands, follow_libraries
from .pools import Block
from .sharing import SharedBytes
from .sim import SimGpu
from .streams import Stream, StreamLike, stream_gpu, stream_handle
from .views import Dtype, Library, View, libraries_of

__all__ = [
    "LEGACY_STREAM",
    "Block",
    "CudaGpu",
    "Device",
    "DeviceArray",
    "DeviceError",
    "Dtype",
    "Gpu",
    "Launch",
    "Library",
    "NumpyStruct",
    "SharedBytes",
    "SimGpu",
    "Stream",
    "StreamLike",
    "View",
    "bytes_in",
    "clear_pools",
    "device_view",
    "dtype_name",
    "empty",
    "fix_in_place",
    "follow_demands",
    "follow_libraries",
    "host_view",
    "is_native",
    "is_pinned",
    "libraries_of",
    "named_dtype",
    "new_bytes",
    "parse_device",
    "pinning_gpu",
    "real_gpus",
    "stream_gpu",
    "stream_handle",
    "view_of",
    "wrap",
]
