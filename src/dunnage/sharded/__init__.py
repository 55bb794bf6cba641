"""One array over many devices and ranks."""

from .array import ShardedArray
from .mapping import heed_interrupt, run_at_once
from .shards import Shard

__all__ = ["Shard", "ShardedArray", "heed_interrupt", "run_at_once"]
