"""Selections, moves, plans and conversions."""

from .copies import CopyPlan
from .functions import asarray, copy, pack, take, unpack
from .plan import Plan
from .recent import release_memory

__all__ = ["CopyPlan", "Plan", "asarray", "copy", "pack", "release_memory", "take", "unpack"]
