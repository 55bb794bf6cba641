"""Plain messages between MPI ranks. Importing this does not start MPI."""

from ..memory import publish
from .datatypes import from_mpi as from_mpi, to_mpi as to_mpi
from .messages import Request, irecv, isend, recv, send, sendrecv

# Only these are public. The other names are for the packages above.
__all__ = ["Request", "irecv", "isend", "recv", "send", "sendrecv"]

publish(__name__)
