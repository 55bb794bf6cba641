"""This process's place among the ranks of its job and of its node, as its launcher tells it."""

import os
from typing import NamedTuple


class Launcher(NamedTuple):
    """The variables that a launcher sets. An empty name stands for one that it lacks."""

    rank: str
    size: str
    local_rank: str
    local_size: str


# The order matters: a launcher may be started by one later in the list, and inherit its variables.
LAUNCHERS = (
    TORCHRUN := Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    Launcher(*(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    Launcher(*(f"MV2_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    # MPICH and Intel MPI, and the same with -pmi-port.
    Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    Launcher("PMI_ID", "", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # Cray's.
    Launcher("PALS_RANKID", "", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    Launcher("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", ""),
    Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
    Launcher("PMIX_RANK", "", "", ""),
)


def number_in(variable: str) -> int | None:
    # Slurm writes a list such as "4(x2),3", which starts with its greatest number.
    value = os.environ.get(variable, "").split(",")[0].split("(")[0] if variable else ""
    return int(value) if value.isdecimal() else None


def _first(field: str) -> int | None:
    numbers = (number_in(getattr(launcher, field)) for launcher in LAUNCHERS)
    return next((number for number in numbers if number is not None), None)


def job_rank() -> int:
    return _first("rank") or 0


def local_size() -> int:
    return _first("local_size") or 1


def local_rank() -> int:
    return _first("local_rank") or 0
