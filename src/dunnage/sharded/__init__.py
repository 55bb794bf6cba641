"""One array over many devices and ranks."""

from .arguments import Devices, Shares, Sliced
from .array import ShardedArray
from .mapping import run_at_once
from .shards import Shard

__all__ = ["Devices", "Shard", "ShardedArray", "Shares", "Sliced", "run_at_once"]
