"""Messages and halos between MPI ranks. Importing this does not start MPI."""

from ..memory import publish
from .blocks import block_halo as block_halo
from .courier import Courier as Courier, Load as Load
from .datatypes import from_mpi as from_mpi, to_mpi as to_mpi
from .fields import Field as Field
from .grids import as_flag as as_flag, low_and_high as low_and_high
from .halo import Halo as Halo
from .library import launched_world as launched_world
from .messages import Request, irecv, isend, recv, send
from .ranks import Ranks as Ranks
from .report import describe_mpi as describe_mpi

# Only these are public. The other names are for the packages above.
__all__ = ["Request", "irecv", "isend", "recv", "send"]

publish(__name__)
