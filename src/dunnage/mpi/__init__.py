"""Messages and halos between MPI ranks. Importing this does not start MPI."""

from .datatypes import from_mpi, to_mpi
from .fields import Field
from .halo import Halo
from .messages import Request, irecv, isend, recv, send
from .report import describe_mpi

__all__ = [
    "Field",
    "Halo",
    "Request",
    "describe_mpi",
    "from_mpi",
    "irecv",
    "isend",
    "recv",
    "send",
    "to_mpi",
]
