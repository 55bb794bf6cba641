"""This process's place among the ranks of its node, as its launcher tells it."""

import os

# From torchrun, Open MPI, MPICH and Intel MPI, MVAPICH, Cray's launcher, and Slurm.
_VARIABLES = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)


def local_rank() -> int:
    values = (os.environ.get(name, "") for name in _VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), 0)
