"""Devices, streams, pools, files, and the arrays of other libraries."""

from .allocation import checked_shape, empty, empty_for
from .arrays import DeviceArray, exported_view, rearranged, wrap
from .buffers import bytes_in, device_view, host_view, new_bytes
from .cuda import CudaGpu
from .current_streams import LEGACY_STREAM
from .devices import Device, clear_pools, is_pinned, parse_device, pinning_gpu, real_gpus
from .dtypes import check_castable, dtype_name, from_stored, is_native, named_dtype, to_stored
from .errors import DeviceError, OutOfDeviceMemoryError
from .files import (
    map_array,
    map_bytes,
    npy_dtype,
    npy_header,
    replacing,
    whole_file,
    write_anew,
    write_npy,
)
from .foreign import fix_in_place, view_of
from .gpu import Gpu, Launch
from .interrupts import uninterrupted
from .ordering import Lane, follow_demands, follow_libraries, wait_for
from .pools import Block
from .public_calls import public, publish
from .sharing import SharedBytes
from .sim import SimGpu
from .streams import Stream, StreamLike, stream_gpu, stream_handle
from .structs import NumpyStruct, numpy_words, word_at
from .views import Dtype, Library, View, begin_write, check_write, libraries_of

__all__ = [
    "LEGACY_STREAM",
    "Block",
    "CudaGpu",
    "Device",
    "DeviceArray",
    "DeviceError",
    "Dtype",
    "Gpu",
    "Lane",
    "Launch",
    "Library",
    "NumpyStruct",
    "OutOfDeviceMemoryError",
    "SharedBytes",
    "SimGpu",
    "Stream",
    "StreamLike",
    "View",
    "begin_write",
    "bytes_in",
    "check_castable",
    "check_write",
    "checked_shape",
    "clear_pools",
    "device_view",
    "dtype_name",
    "empty",
    "empty_for",
    "exported_view",
    "fix_in_place",
    "follow_demands",
    "follow_libraries",
    "from_stored",
    "host_view",
    "is_native",
    "is_pinned",
    "libraries_of",
    "map_array",
    "map_bytes",
    "named_dtype",
    "new_bytes",
    "npy_dtype",
    "npy_header",
    "numpy_words",
    "parse_device",
    "pinning_gpu",
    "public",
    "publish",
    "real_gpus",
    "rearranged",
    "replacing",
    "stream_gpu",
    "stream_handle",
    "to_stored",
    "uninterrupted",
    "view_of",
    "wait_for",
    "whole_file",
    "word_at",
    "wrap",
    "write_anew",
    "write_npy",
]
