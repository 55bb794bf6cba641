"""Loading mpi4py, when it is first needed."""

import importlib
from typing import Any


def mpi() -> Any:
    """The module mpi4py.MPI."""
    try:
        return importlib.import_module("mpi4py.MPI")
    except ImportError as error:
        raise ImportError(
            "this needs mpi4py and an MPI library; install Dunnage with its 'mpi' extra"
        ) from error
