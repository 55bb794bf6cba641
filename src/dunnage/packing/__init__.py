"""Selections, moves, plans and conversions."""

from .functions import asarray, copy, pack, take, unpack
from .plan import Plan
from .recent import release_memory

__all__ = ["Plan", "asarray", "copy", "pack", "release_memory", "take", "unpack"]
