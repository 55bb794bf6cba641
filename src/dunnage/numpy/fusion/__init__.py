"""From recorded statements to a few kernels, and the buffers that they need."""

from .buffers import Buffers
from .gpu import GpuTarget
from .host import HostTarget, checked_jumps
from .loops import Loop, TooLargeError
from .maps import Access, Line, Map, View, item_size, overlap, rolled
from .plans import Fusion, Plan, Program, plan_for, target_for
from .statements import Base, Call, Operand, Statement

__all__ = [
    "Access",
    "Base",
    "Buffers",
    "Call",
    "Fusion",
    "GpuTarget",
    "HostTarget",
    "Line",
    "Loop",
    "Map",
    "Operand",
    "Plan",
    "Program",
    "Statement",
    "TooLargeError",
    "View",
    "checked_jumps",
    "item_size",
    "overlap",
    "plan_for",
    "rolled",
    "target_for",
]
