"""One array over many devices and ranks."""

from .arguments import Devices, Shares, Sliced
from .array import ShardedArray
from .copying.parts import slabs
from .mapping import run_at_once
from .placing.device_lists import device_tree, leaves
from .placing.shares import leaf_weights
from .shards import Shard
from .stores.sliced import chunk_slabs, chunks_of, is_a, is_sliced, sliced_slabs

__all__ = [
    "Devices",
    "Shard",
    "ShardedArray",
    "Shares",
    "Sliced",
    "chunk_slabs",
    "chunks_of",
    "device_tree",
    "is_a",
    "is_sliced",
    "leaf_weights",
    "leaves",
    "run_at_once",
    "slabs",
    "sliced_slabs",
]
