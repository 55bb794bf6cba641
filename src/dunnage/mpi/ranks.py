"""Collective steps, for MPI's ranks or for one process alone."""

import array
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from ..layout import Integers
from ..memory import DeviceError, OutOfDeviceMemoryError
from .library import check_comm, mpi

_SHARED_ERRORS = (
    OutOfDeviceMemoryError,
    DeviceError,
    FileNotFoundError,
    OSError,
    TypeError,
    IndexError,
    MemoryError,
    OverflowError,
    ValueError,
    RuntimeError,
)
_ALONE = nullcontext()


class Ranks:
    def __init__(self, comm: Any) -> None:
        self.comm = comm
        self.rank, self.size = 0, 1
        if comm is not None:
            check_comm(comm)
            if comm.Is_inter():
                raise ValueError("comm must be an intracommunicator")
            self.rank, self.size = comm.Get_rank(), comm.Get_size()

    def together(self) -> AbstractContextManager[None]:
        """If the body raises on any rank, raise on all. The body itself must not communicate."""
        return _ALONE if self.size == 1 else self._together()

    @contextmanager
    def _together(self) -> Iterator[None]:
        failure: Exception | None = None
        try:
            yield
        except Exception as error:
            failure = error
        failed = array.array("i", [self.size if failure is None else self.rank])
        self.comm.Allreduce(mpi().IN_PLACE, failed, mpi().MIN)
        first = failed[0]
        if first < self.size:
            kind = next((n for n, e in enumerate(_SHARED_ERRORS) if isinstance(failure, e)), -1)
            text = str(failure) if kind >= 0 else repr(failure)
            kind, text = self.comm.bcast((kind, text), first)
            if failure is not None and type(failure) not in _SHARED_ERRORS:
                raise failure
            raise _SHARED_ERRORS[kind](f"on rank {first}: {text}") from failure

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, which must be small."""
        return [value] if self.size == 1 else list(self.comm.allgather(value))

    def agree(self, **settings: object) -> None:
        """Raise ValueError unless all ranks have the same settings."""
        everyone = self.gather(settings)
        for rank, theirs in enumerate(everyone[1:], 1):
            for name, first in everyone[0].items():
                if theirs.get(name) != first:
                    raise ValueError(
                        f"{name} is {first} on rank 0, but {theirs.get(name)} on rank {rank}"
                    )

    def swap_counts(self, counts: Integers) -> Integers:
        theirs = counts.copy()
        if self.size > 1:
            self.comm.Alltoall(counts, theirs)
        return theirs

    def swap(self, values: Integers, counts: Integers, theirs: Integers) -> Integers:
        """Send counts[r] of the values to each rank r in turn, and get theirs[r] from it."""
        if self.size == 1:
            return values
        received = np.empty(int(theirs.sum()), np.int64)
        self.comm.Alltoallv([np.ascontiguousarray(values, np.int64), counts], [received, theirs])
        return received
