"""One array over many devices and ranks."""

from .arguments import Devices, Shares, Sliced
from .array import ShardedArray
from .mapping import run_at_once
from .shards import Shard
from .stores.sliced import is_sliced, sliced_slabs

__all__ = [
    "Devices",
    "Shard",
    "ShardedArray",
    "Shares",
    "Sliced",
    "is_sliced",
    "run_at_once",
    "sliced_slabs",
]
