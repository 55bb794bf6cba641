"""mpi4py, which is loaded when it is first needed, and what its library can do."""

import ctypes
import importlib
import os
from functools import cache
from typing import Any

from ..memory import View

# MPI 3 counts in 32 bits, so a longer message is one element of a type made of such chunks.
CHUNK_BYTES = 1 << 30


@cache
def mpi() -> Any:
    """The module mpi4py.MPI."""
    try:
        return importlib.import_module("mpi4py.MPI")
    except ImportError as error:
        raise ImportError(
            "this needs mpi4py and an MPI library; install Dunnage with its 'mpi' extra"
        ) from error


def launched_world() -> Any:
    """COMM_WORLD if a launcher has started several ranks, and else None, without starting MPI."""
    sizes = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
    several = any(os.environ.get(name, "1") != "1" for name in sizes)
    return mpi().COMM_WORLD if several or "PMIX_RANK" in os.environ else None


def check_comm(comm: Any) -> None:
    if not isinstance(comm, mpi().Comm):
        raise TypeError(f"comm must be an mpi4py communicator, not {comm!r}")
    if not comm:
        raise ValueError("comm is COMM_NULL: it was freed, or this rank is not part of it")


def with_bytes(function: Any, bytes_: View, *arguments: object) -> Any:
    """Call an MPI function on plain bytes, however many they are."""
    library, nbytes = mpi(), bytes_.shape[0]
    buffer = library.buffer.fromaddress(bytes_.address, nbytes)
    if nbytes <= CHUNK_BYTES:
        return function([buffer, nbytes, library.BYTE], *arguments)
    chunks, rest = divmod(nbytes, CHUNK_BYTES)
    chunk = library.BYTE.Create_contiguous(CHUNK_BYTES)
    whole = library.Datatype.Create_struct(
        [chunks, rest], [0, nbytes - rest], [chunk, library.BYTE]
    )
    try:
        return function([buffer, 1, whole.Commit()], *arguments)
    finally:
        # MPI keeps a freed type for as long as a request needs it.
        whole.Free()
        chunk.Free()


@cache
def is_gpu_aware() -> bool:
    """Whether the library says that it takes pointers to an NVIDIA GPU's memory."""
    if os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1" and "CRAY" in mpi().Get_library_version():
        return True
    query = getattr(ctypes.CDLL(mpi().__file__), "MPIX_Query_cuda_support", None)
    return query is not None and bool(query() == 1)
