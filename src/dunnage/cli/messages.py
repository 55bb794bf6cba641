"""The commands `pack` and `unpack`. Both work slab by slab, so a file may be larger than RAM."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from typer import Argument, Option

from .. import packing
from ..files import map_array, map_bytes, npy_header, whole_file
from ..layout import check_datarep, dtype_layout
from ..memory import Dtype, from_stored, named_dtype, parse_device
from .options import parse_dtype, parse_select, parse_shape
from .progress import byte_progress

_SLAB_BYTES = 64 << 20

Output = Annotated[str, Option("--output", "-o", metavar="FILE", help="The file to write, or -.")]
Select = Annotated[str, Option(help="The part of each array, as in ':, 2:4'.")]
DatarepOption = Annotated[str, Option(help="native, or MPI's portable external32.")]


def pack(
    fields: Annotated[list[Path], Argument(metavar="FIELD.npy", help="The arrays.")],
    output: Output,
    select: Select = "...",
    datarep: DatarepOption = "native",
    device: Annotated[str, Option(help="Where to reorder and convert, as in cuda:0.")] = "cpu",
    cast: Annotated[
        str | None, Option(metavar="TYPE", help="The message's type, as in f2 or bfloat16.")
    ] = None,
) -> None:
    """Pack part of some .npy arrays into one message."""
    representation, on_gpu = check_datarep(datarep), parse_device(device).gpu is not None
    views = selected(fields, select)
    views = [view.view(from_stored(view.dtype)) if cast else view for view in views]

    def seen(array: Any) -> Any:
        return array if cast is None else packing.cast(array, _cast_type(cast))

    sizes = [dtype_layout(seen(view).dtype, representation).nbytes for view in views]
    total = sum(view.size * size for view, size in zip(views, sizes, strict=True))
    with whole_file(output) as file, byte_progress("Packing", total) as advance:
        for view, size in zip(views, sizes, strict=True):
            for slab in _slabs(view):
                message = np.empty(slab.size * size, np.uint8)
                packing.pack(
                    seen(_upload(slab, device) if on_gpu else slab), out=message, datarep=datarep
                )
                advance(file.write(message.data))


def _cast_type(name: str) -> Dtype:
    try:
        dtype = named_dtype(name)
    except (TypeError, ValueError, SyntaxError):
        raise ValueError(
            f"--cast {name!r:.60} is no type; write f2, float32 or bfloat16, say"
        ) from None
    if not dtype.isnative:
        raise ValueError(f"--cast {name} names a byte order, but that is for --datarep to choose")
    return dtype


def selected(fields: Iterable[Path], select: str) -> list[NDArray[Any]]:
    """The part of each file's array that --select names."""
    key, views = parse_select(select), []
    for path in fields:
        array = map_array(path)
        try:
            views.append(array[key])
        except (IndexError, ValueError) as error:
            raise ValueError(
                f"--select does not fit {path}, of shape {array.shape}: {error}"
            ) from None
    return views


def _slabs(view: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Parts of a view that follow one another in C order."""
    if view.nbytes <= _SLAB_BYTES or not view.ndim:
        yield view
        return
    rows = _SLAB_BYTES // (view.nbytes // len(view))
    for start in range(0, len(view), max(rows, 1)):
        yield from _slabs(view[start : start + rows] if rows else view[start, ...])


def _upload(slab: NDArray[Any], device: str) -> Any:
    if slab.ndim > 1 and abs(slab.strides[0]) < abs(slab.strides[-1]):
        # Upload a Fortran array in its own order, and let the GPU transpose it.
        return packing.asarray(slab.T, device).T
    return packing.asarray(slab, device)


def unpack(
    message: Annotated[Path, Argument(metavar="MESSAGE", help="The packed bytes.")],
    output: Output,
    dtype: Annotated[
        str, Option(help="The type, as in f8, or a record, as in id:i4,x:3f8 or id:LONG,x:3DOUBLE.")
    ],
    shape: Annotated[
        str, Option(help="The shape, as in 10,2. A size of -1 takes the rest.")
    ] = "-1",
    datarep: DatarepOption = "native",
    offset: Annotated[
        int | None, Option(min=0, help="The byte at which the message starts. More may follow it.")
    ] = None,
) -> None:
    """Unpack a message, or part of a file that MPI-IO wrote, into a .npy array."""
    (element, datatype), representation = parse_dtype(dtype), check_datarep(datarep)
    size = (
        datatype.packed_size(datarep) if datatype else dtype_layout(element, representation).nbytes
    )
    if not size:
        raise ValueError(f"--dtype {dtype} holds no values")
    data, sizes = _message_in(message, offset, parse_shape(shape), size, dtype)
    count = math.prod(sizes)
    slab = np.zeros(min(count, max(1, _SLAB_BYTES // element.itemsize)), element)
    with whole_file(output) as file, byte_progress("Unpacking", len(data)) as advance:
        file.write(npy_header(sizes + element.shape, element.base))
        for start in range(0, count, max(len(slab), 1)):
            values = slab[: count - start]
            piece = data[start * size : (start + len(values)) * size]
            selection = packing.typed(values, datatype, len(values)) if datatype else values
            packing.unpack(piece, selection, datarep=datarep)
            file.write(values.reshape(-1).view(np.uint8).data)
            advance(len(piece))


def _message_in(
    path: Path, offset: int | None, shape: tuple[int, ...], size: int, dtype: str
) -> tuple[NDArray[np.uint8], tuple[int, ...]]:
    """The bytes of an array in a file, and its shape with any -1 worked out."""
    data = map_bytes(path)
    if offset is not None and offset > len(data):
        raise ValueError(f"--offset {offset} is past the end of {path}, at {len(data):,} bytes")
    data = data[offset:]
    holds = f"{path} holds {len(data):,} bytes" + (f" from byte {offset:,} on" if offset else "")
    needed = math.prod(n for n in shape if n != -1) * size
    if -1 in shape:
        if not needed or len(data) % needed:
            raise ValueError(
                f"{holds}, which is no multiple of the {needed:,} that shape {shape} of {dtype} "
                "takes for each step of its -1"
            )
        return data, tuple(len(data) // needed if n == -1 else n for n in shape)
    if len(data) < needed or (len(data) > needed and offset is None):
        hint = "; with --offset 0 the rest is left unread" if len(data) > needed else ""
        raise ValueError(f"{holds}, but shape {shape} of {dtype} takes {needed:,}{hint}")
    return data[:needed], shape
