"""Move any part of an array between host, GPU, MPI ranks and lossy networks."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import mpi, types, typing
from .comm import OutOfStepError
from .kernel import get_num_threads, set_num_threads
from .memory import (
    DeviceArray,
    DeviceError,
    OutOfDeviceMemoryError,
    Stream,
    array_module,
    empty,
    publish as _publish,
)
from .packing import (
    CopyPlan,
    Plan,
    absolute,
    address,
    asarray,
    cast,
    copy,
    pack,
    release_memory,
    take,
    typed,
    unpack,
)
from .profiling import GatherWarning, Profile, profile, profile_whole_run as _profile_whole_run
from .routes import (
    Communicator,
    Domain,
    ExchangePlan,
    Field,
    Halo,
    PeerError,
    Pending,
    Route,
    world,
)
from .sharded import Shard, ShardedArray

if TYPE_CHECKING:
    from . import fec, nbody, udp

__version__ = "0.2.0"

__all__ = [
    "Communicator",
    "CopyPlan",
    "DeviceArray",
    "DeviceError",
    "Domain",
    "ExchangePlan",
    "Field",
    "GatherWarning",
    "Halo",
    "OutOfDeviceMemoryError",
    "OutOfStepError",
    "PeerError",
    "Pending",
    "Plan",
    "Profile",
    "Route",
    "Shard",
    "ShardedArray",
    "Stream",
    "absolute",
    "address",
    "array_module",
    "asarray",
    "cast",
    "copy",
    "empty",
    "fec",
    "get_num_threads",
    "mpi",
    "nbody",
    "pack",
    "profile",
    "release_memory",
    "set_num_threads",
    "take",
    "typed",
    "types",
    "typing",
    "udp",
    "unpack",
    "world",
]

_publish(__name__)
_profile_whole_run()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        """Load the packages that most programs never use only when they are asked for."""
        if name not in ("fec", "nbody", "udp"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
