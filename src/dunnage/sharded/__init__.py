"""One array over many devices and ranks."""

from .array import ShardedArray
from .mapping import run_at_once
from .shards import Shard
from .spelling import device_tree, leaves

__all__ = ["Shard", "ShardedArray", "device_tree", "leaves", "run_at_once"]
