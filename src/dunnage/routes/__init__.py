"""Routes and halos: who gets what, and the one engine that runs it."""

from .blocks import block_halo
from .fields import Field
from .halo import Halo
from .patterns.grids import as_flag, low_and_high
from .plans import ExchangePlan
from .route import Route
from .running.runner import Pending
from .slabs import Load, Slabs

__all__ = [
    "ExchangePlan",
    "Field",
    "Halo",
    "Load",
    "Pending",
    "Route",
    "Slabs",
    "as_flag",
    "block_halo",
    "low_and_high",
]
