"""From recorded statements to a few kernels, and the buffers that they need."""

from .maps import Map, rolled
from .plans import Plan, plan_for
from .statements import Base, Call, Operand, Statement

__all__ = ["Base", "Call", "Map", "Operand", "Plan", "Statement", "plan_for", "rolled"]
