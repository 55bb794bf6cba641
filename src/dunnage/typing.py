"""The types in Dunnage's signatures, for annotating your own functions.

- `Array`: any library's array, on any device: what has DLPack, a buffer or an array interface.
- `ArrayT`: the same, where a result is of the argument's library.
- `Boundary`: one rule, or for each axis a rule or a (low, high) pair.
- `Box`: slices of a global array, or None for nothing.
- `Comm`: a `Communicator`, one of mpi4py, a torch.distributed process group, or None for one rank.
- `Devices`: a device, text such as "cpu=1,cuda:0=3", or a list of devices that may be nested.
- `DtypeLike`: what NumPy takes as a type, or one of PyTorch's.
- `FieldLike`: an array, or a `Field` of one.
- `Index`: the key of a `ShardedArray` or a `DeviceArray`.
- `Ints`: a list or an array of integers.
- `Lengths`: for each axis a length, or a (low, high) pair.
- `Selectable`: an array, or a `Selection`.
- `Selection`: what `take`, `cast` and `typed` return. It has no public members.
- `Shares`: a number for each shard, or a sequence of those for each split axis.
- `Sliced`: an array with a shape that is reached by slicing alone, as h5py's and zarr's are.
- `StreamLike`: a stream of Dunnage, CuPy or PyTorch, any with `__cuda_stream__`, a handle, or None.
- `Width`: one number of ghosts, or for each axis a number or a (low, high) pair.

A result is `Any` only where a value decides its type, as a device's name does for `empty`.
"""

from .comm import Comm
from .memory import Array, ArrayT, DtypeLike, Index, Ints, StreamLike
from .packing import Selectable, Selection
from .routes import Boundary, Box, FieldLike, Lengths, Width
from .sharded import Devices, Shares, Sliced

__all__ = [
    "Array",
    "ArrayT",
    "Boundary",
    "Box",
    "Comm",
    "Devices",
    "DtypeLike",
    "FieldLike",
    "Index",
    "Ints",
    "Lengths",
    "Selectable",
    "Selection",
    "Shares",
    "Sliced",
    "StreamLike",
    "Width",
]
