"""Messages and halos between MPI ranks. Importing this does not start MPI."""

from .blocks import block_halo
from .courier import Courier, Load
from .datatypes import from_mpi, to_mpi
from .fields import Field
from .grids import as_flag, low_and_high
from .halo import Halo
from .library import launched_world
from .messages import Request, irecv, isend, recv, send
from .ranks import Ranks
from .report import describe_mpi

__all__ = [
    "Courier",
    "Field",
    "Halo",
    "Load",
    "Ranks",
    "Request",
    "as_flag",
    "block_halo",
    "describe_mpi",
    "from_mpi",
    "irecv",
    "isend",
    "launched_world",
    "low_and_high",
    "recv",
    "send",
    "to_mpi",
]
