"""The types in Dunnage's signatures, for annotating your own functions.

- `Address`: a (host, port) pair, "host:port", "[::1]:port", or a port on loopback.
- `Array`: any library's array, on any device: what has DLPack, a buffer or an array interface.
- `ArrayT`: the same, where a result is of the argument's library.
- `BodiesLike`: anything with a `mass`, a `position` and a `velocity`, as `Bodies` has.
- `BodySet`: a pair kernel's bodies: a mapping of arrays, an array of records, or `BodiesLike`.
- `Boundary`: one rule, or for each axis a rule or a (low, high) pair.
- `Box`: slices of a global array, or None for nothing.
- `Comm`: a `Communicator`, one of mpi4py, a torch.distributed process group, or None for one rank.
- `Constant`: a pair function's keyword: a number, a vector, or a plain value to branch on.
- `Devices`: a device, text such as "cpu=1,cuda:0=3", or a list of devices that may be nested.
- `DtypeLike`: what NumPy takes as a type, or one of PyTorch's.
- `FieldLike`: an array, or a `Field` of one.
- `Index`: the key of a `ShardedArray` or a `DeviceArray`.
- `Ints`: a list or an array of integers.
- `Json`: a frame's `meta`: numbers, text and None, and lists and dicts of them.
- `Lengths`: for each axis a length, or a (low, high) pair.
- `PairValue`: a scalar or a vector within a pair function, or a plain number or array.
- `Selectable`: an array, or a `Selection`.
- `Selection`: what `take`, `cast` and `typed` return. It has no public members.
- `Shares`: a number for each shard, or a sequence of those for each split axis.
- `Sliced`: an array with a shape that is reached by slicing alone, as h5py's and zarr's are.
- `StreamLike`: a stream of Dunnage, CuPy or PyTorch, any with `__cuda_stream__`, a handle, or None.
- `Width`: one number of ghosts, or for each axis a number or a (low, high) pair.
- `Elements`: a mesh's rows of point ids, which may be ragged, or several blocks of such rows.

A result is `Any` only where a value decides its type, as a device's name does for `empty`.
"""

import importlib
from typing import TYPE_CHECKING

from .comm import Comm
from .memory import Array, ArrayT, DtypeLike, Index, Ints, StreamLike
from .packing import Selectable, Selection
from .routes import Boundary, Box, Elements, FieldLike, Lengths, Width
from .sharded import Devices, Shares, Sliced

if TYPE_CHECKING:
    from .pairs import BodiesLike, BodySet, Constant, PairValue
    from .udp import Address, Json

__all__ = [
    "Address",
    "Array",
    "ArrayT",
    "BodiesLike",
    "BodySet",
    "Boundary",
    "Box",
    "Comm",
    "Constant",
    "Devices",
    "DtypeLike",
    "Elements",
    "FieldLike",
    "Index",
    "Ints",
    "Json",
    "Lengths",
    "PairValue",
    "Selectable",
    "Selection",
    "Shares",
    "Sliced",
    "StreamLike",
    "Width",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Load the packages that most programs never use only when their types are asked for."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = ".udp" if name in ("Address", "Json") else ".pairs"
        return getattr(importlib.import_module(home, __package__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
