"""The ranks that a launcher has started, and whether MPI agrees with it."""

import os
import sys
from typing import Any, NamedTuple

from ..memory import LAUNCHERS, TORCHRUN, number_in
from .transports import mpi, torch_distributed
from .waiting import library_wait

_hidden = False


class _Launch(NamedTuple):
    # Whether there may be other ranks, and any environment variable that proves it.
    maybe_several: bool = False
    proof: str = ""


def _under_torchrun() -> bool:
    return "MASTER_ADDR" in os.environ and (number_in(TORCHRUN.size) or 1) > 1


def _mpi_launch() -> _Launch:
    """What the innermost launcher says. Some do not say how many ranks there are."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return _Launch()
    maybe = False
    for launcher in LAUNCHERS[1:]:
        if (size := number_in(launcher.size)) is not None:
            return _Launch(size > 1, f"{launcher.size}={size}" * (size > 1))
        # Slurm also gives a rank to a batch script, which is not a parallel launch.
        if launcher.size or (rank := number_in(launcher.rank)) is None:
            continue
        if rank:
            return _Launch(True, f"{launcher.rank}={rank}")
        if (local := number_in(launcher.local_size) or 1) > 1:
            return _Launch(True, f"{launcher.local_size}={local}")
        if launcher.rank == "PMI_ID":
            return _Launch(True)
        maybe = True
    return _Launch(maybe)


def under_mpi_launcher() -> bool:
    return _mpi_launch().maybe_several


def check_mpi_world(comm: Any) -> None:
    """An MPI that does not understand its launcher makes each process a world of its own."""
    if comm == mpi.mpi().COMM_WORLD and comm.Get_size() == 1 and (proof := _mpi_launch().proof):
        vendor, version = mpi.mpi().get_vendor()
        raise RuntimeError(
            f"the launcher has started several ranks ({proof}), but MPI_COMM_WORLD has one, so "
            f"each would solve the whole problem. mpi4py uses {vendor} "
            f"{'.'.join(map(str, version))}: start the job with that MPI's own mpiexec, or with "
            "srun and an --mpi= that it supports. If the tasks are independent, pass comm=None"
        )


def hide_other_ranks() -> None:
    """From now on this process, and any that it starts, acts as if it were the whole job."""
    global _hidden
    _hidden = True
    mpi.hide_world()
    numbers = (name for launcher in LAUNCHERS for name in (launcher.rank, launcher.size))
    for name in (*numbers, "TORCHELASTIC_RUN_ID"):
        os.environ.pop(name, None)


def is_launched() -> bool:
    """Whether a launcher has started several ranks, of which this is one."""
    return _under_torchrun() or bool(_mpi_launch().proof)


def unused_ranks() -> bool:
    """Whether a launcher has started several ranks, and this one has not looked for the others."""
    return is_launched() and not ("mpi4py.MPI" in sys.modules or torch_distributed.has_started())


def launched_comm() -> Any:
    """The library's own object for all the ranks that a launcher has started, or None."""
    if _hidden:
        return None
    if _under_torchrun():
        return torch_distributed.world()
    launch, world = _mpi_launch(), mpi.running_world()
    if world is not None and world.Get_size() > 1:
        return world
    if launch.maybe_several:
        try:
            with library_wait("the other ranks to start MPI"):
                world = mpi.mpi().COMM_WORLD
        except ImportError:
            # Without proof this is rank 0. If there are other ranks, they have proof and raise.
            if launch.proof:
                raise
            return None
        check_mpi_world(world)
        return world
    group = torch_distributed.running_world()
    return group if group is not None and group.size() > 1 else None
