"""Move any part of an array between host, GPU, MPI ranks and lossy networks."""

from . import fec, mpi, nbody, types, udp
from .kernel import get_num_threads, set_num_threads
from .memory import DeviceArray, DeviceError, Stream, empty
from .mpi import Field, Halo
from .packing import (
    CopyPlan,
    Plan,
    absolute,
    address,
    asarray,
    copy,
    pack,
    release_memory,
    take,
    typed,
    unpack,
)
from .sharded import Shard, ShardedArray

__version__ = "0.1.0"

__all__ = [
    "CopyPlan",
    "DeviceArray",
    "DeviceError",
    "Field",
    "Halo",
    "Plan",
    "Shard",
    "ShardedArray",
    "Stream",
    "absolute",
    "address",
    "asarray",
    "copy",
    "empty",
    "fec",
    "get_num_threads",
    "mpi",
    "nbody",
    "pack",
    "release_memory",
    "set_num_threads",
    "take",
    "typed",
    "types",
    "udp",
    "unpack",
]
