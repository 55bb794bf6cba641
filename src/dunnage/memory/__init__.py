"""Devices, streams, pools, and the arrays of other libraries."""

from .arrays.allocation import checked_shape, empty, empty_for
from .arrays.array_module import array_module
from .arrays.autograd import refuse_tracing, refuse_tracked, use_tensors
from .arrays.buffers import bytes_in, device_view, host_view, new_bytes
from .arrays.device_array import (
    DeviceArray,
    PooledLibrary,
    exported_view,
    rearranged,
    value_dtype,
    wrap,
)
from .arrays.dtypes import (
    check_castable,
    dtype_name,
    from_stored,
    is_native,
    named_dtype,
    to_stored,
)
from .arrays.empty_like import ArrayFactory, array_makers, maker_like
from .arrays.foreign import forbid_resize, view_of, view_readers
from .arrays.ordering import follow_demands, follow_libraries, wait_for
from .arrays.protocols import Array, ArrayT, DtypeLike, Index, Ints
from .arrays.pytorch import TorchLibrary
from .arrays.shared_bytes import SharedBytes
from .arrays.structs import INLINE_AXES, NumpyStruct, all_words, numpy_words, torch_struct, word_at
from .arrays.views import Dtype, Library, View, begin_write, c_strides, check_write, libraries_of
from .devices.arenas import Arena, Buffer, buffer_size
from .devices.cuda import CudaGpu
from .devices.current_streams import LEGACY_STREAM, torch_stream
from .devices.errors import DeviceError, OutOfDeviceMemoryError
from .devices.gpu import WAIT, Event, Flag, Gpu, Launch
from .devices.host_pool import new_host_array
from .devices.launchers import LAUNCHERS, TORCHRUN, job_rank, local_size, number_in
from .devices.pools import PoolBlock
from .devices.registry import (
    clear_pools,
    current_gpu,
    describe_gpus,
    is_pinned,
    open_gpu,
    parse_device,
    pinning_gpu,
    real_gpus,
)
from .devices.sim import SimGpu
from .devices.streams import Stream, StreamLike, stream_gpu, stream_handle
from .devices.tickets import Ticket
from .interrupts import heed_interrupt, is_interrupt, pass_interrupt, uninterrupted
from .public_calls import (
    current_call,
    hide_from_compiler,
    part_of,
    public,
    public_functions,
    publish,
    refusing,
    unsupported,
    users_frame,
)
from .torch_internals import never_compile, torch_parts

__all__ = [
    "INLINE_AXES",
    "LAUNCHERS",
    "LEGACY_STREAM",
    "TORCHRUN",
    "WAIT",
    "Arena",
    "Array",
    "ArrayFactory",
    "ArrayT",
    "Buffer",
    "CudaGpu",
    "DeviceArray",
    "DeviceError",
    "Dtype",
    "DtypeLike",
    "Event",
    "Flag",
    "Gpu",
    "Index",
    "Ints",
    "Launch",
    "Library",
    "NumpyStruct",
    "OutOfDeviceMemoryError",
    "PoolBlock",
    "PooledLibrary",
    "SharedBytes",
    "SimGpu",
    "Stream",
    "StreamLike",
    "Ticket",
    "TorchLibrary",
    "View",
    "all_words",
    "array_makers",
    "array_module",
    "begin_write",
    "buffer_size",
    "bytes_in",
    "c_strides",
    "check_castable",
    "check_write",
    "checked_shape",
    "clear_pools",
    "current_call",
    "current_gpu",
    "describe_gpus",
    "device_view",
    "dtype_name",
    "empty",
    "empty_for",
    "exported_view",
    "follow_demands",
    "follow_libraries",
    "forbid_resize",
    "from_stored",
    "heed_interrupt",
    "hide_from_compiler",
    "host_view",
    "is_interrupt",
    "is_native",
    "is_pinned",
    "job_rank",
    "libraries_of",
    "local_size",
    "maker_like",
    "named_dtype",
    "never_compile",
    "new_bytes",
    "new_host_array",
    "number_in",
    "numpy_words",
    "open_gpu",
    "parse_device",
    "part_of",
    "pass_interrupt",
    "pinning_gpu",
    "public",
    "public_functions",
    "publish",
    "real_gpus",
    "rearranged",
    "refuse_tracing",
    "refuse_tracked",
    "refusing",
    "stream_gpu",
    "stream_handle",
    "to_stored",
    "torch_parts",
    "torch_stream",
    "torch_struct",
    "uninterrupted",
    "unsupported",
    "use_tensors",
    "users_frame",
    "value_dtype",
    "view_of",
    "view_readers",
    "wait_for",
    "word_at",
    "wrap",
]
