"""One array over many devices and ranks."""

from .array import ShardedArray
from .mapping import run_at_once
from .shards import Shard
from .storage import Ranks

__all__ = ["Ranks", "Shard", "ShardedArray", "run_at_once"]
