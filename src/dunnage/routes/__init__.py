"""Routes, halos and domains: who gets what, and the one engine that runs it."""

from .blocks import block_halo
from .boundaries import Boundary
from .domain import Domain
from .fields import Field
from .halo import Halo
from .patterns.axes import Axis, low_and_high
from .patterns.topology import as_flag, even_edges, per_axis, squarest
from .plans import ExchangePlan
from .route import Route
from .running.engine import PeerError
from .running.runner import Pending
from .slabs import Load, Loads, Repeats, Slabs, Turns

__all__ = [
    "Axis",
    "Boundary",
    "Domain",
    "ExchangePlan",
    "Field",
    "Halo",
    "Load",
    "Loads",
    "PeerError",
    "Pending",
    "Repeats",
    "Route",
    "Slabs",
    "Turns",
    "as_flag",
    "block_halo",
    "even_edges",
    "low_and_high",
    "per_axis",
    "squarest",
]
