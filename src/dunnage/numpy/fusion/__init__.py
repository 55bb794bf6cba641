"""From recorded statements to a few kernels, and the buffers that they need."""

from .buffers import Buffers
from .gpu import GpuTarget
from .host import HostTarget, checked_jumps
from .loops import FusedLoop, TooLargeError
from .maps import Access, Line, Map, StorageView, item_size, overlap, rolled
from .plans import Fusion, FusionPlan, Program, plan_for, target_for
from .statements import Base, ElementCall, Operand, Statement

__all__ = [
    "Access",
    "Base",
    "Buffers",
    "ElementCall",
    "FusedLoop",
    "Fusion",
    "FusionPlan",
    "GpuTarget",
    "HostTarget",
    "Line",
    "Map",
    "Operand",
    "Program",
    "Statement",
    "StorageView",
    "TooLargeError",
    "checked_jumps",
    "item_size",
    "overlap",
    "plan_for",
    "rolled",
    "target_for",
]
