"""Routes, halos and domains: who gets what, and the one engine that runs it."""

from .boundaries import Boundary
from .closing import Closing
from .collectives.sums import check_unwrapped
from .communicator import Communicator, levels_of, world
from .domain import Domain, Lengths
from .fields import Field, FieldLike
from .framework_arguments import field_parts, handle_of
from .halo import Halo
from .halo_constructors import Elements, Width
from .kept_ghosts import KeptGhosts
from .operators.handles import Handle
from .operators.operator import Operator, OperatorRequest, dense_view, operator_numbered
from .operators.settings import linear_part, read_settings, settings_text
from .patterns.axes import Axis, low_and_high
from .patterns.redistribution import Pieces, Redistribution, in_slabs
from .patterns.regions import Pattern, Points, Regions
from .patterns.topology import as_flag, even_edges, least_halo, per_axis, squarest
from .plans import ExchangePlan
from .route import Box, Route
from .running.listed import listed_exchange
from .running.prepared import PreparedExchange, headers_only, load
from .running.runner import PeerError, Pending, Runner
from .running.schedule import EARLY, LATE, Operation

__all__ = [
    "EARLY",
    "LATE",
    "Axis",
    "Boundary",
    "Box",
    "Closing",
    "Communicator",
    "Domain",
    "Elements",
    "ExchangePlan",
    "Field",
    "FieldLike",
    "Halo",
    "Handle",
    "KeptGhosts",
    "Lengths",
    "Operation",
    "Operator",
    "OperatorRequest",
    "Pattern",
    "PeerError",
    "Pending",
    "Pieces",
    "Points",
    "PreparedExchange",
    "Redistribution",
    "Regions",
    "Route",
    "Runner",
    "Width",
    "as_flag",
    "check_unwrapped",
    "dense_view",
    "even_edges",
    "field_parts",
    "handle_of",
    "headers_only",
    "in_slabs",
    "least_halo",
    "levels_of",
    "linear_part",
    "listed_exchange",
    "load",
    "low_and_high",
    "operator_numbered",
    "per_axis",
    "read_settings",
    "settings_text",
    "squarest",
    "world",
]
