"""What Dunnage has to do with mpi4py. Importing this does not start MPI."""

from .datatypes import from_mpi, to_mpi

__all__ = ["from_mpi", "to_mpi"]
