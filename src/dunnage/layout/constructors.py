"""MPI's type constructors. They follow the standard where its libraries do not."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .datatype import Datatype, Recipe, check_type, define
from .index import Integers
from .integers import integer, integer_list, within_63_bits
from .typemaps import Blocks, Loops

_MOST_AXES = 32


def contiguous(count: int, oldtype: Datatype) -> Datatype:
    """`count` elements, one after another.

    >>> dn.types.contiguous(3, dn.types.INT).size
    12
    """
    count, oldtype = integer(count, "count", 0), check_type(oldtype, "oldtype")
    return define(Recipe(contiguous, (count, oldtype)), Loops(oldtype, [(count, oldtype.extent)]))


def vector(count: int, blocklength: int, stride: int, oldtype: Datatype) -> Datatype:
    """`count` blocks of `blocklength` elements, which start `stride` elements apart.

    >>> dn.types.vector(2, 1, 3, dn.types.INT).extent
    16
    """
    return _vector(
        vector, count, blocklength, stride, oldtype, check_type(oldtype, "oldtype").extent
    )


def hvector(count: int, blocklength: int, stride: int, oldtype: Datatype) -> Datatype:
    """Like `vector`, with the stride in bytes.

    >>> dn.types.hvector(2, 1, 12, dn.types.INT).extent
    16
    """
    return _vector(hvector, count, blocklength, stride, check_type(oldtype, "oldtype"), 1)


def _vector(
    constructor: Any, count: int, length: int, stride: int, oldtype: Datatype, unit: int
) -> Datatype:
    count, length = integer(count, "count", 0), integer(length, "blocklength", 0)
    stride = integer(stride, "stride")
    loops = [(count, stride * unit), (length, oldtype.extent)]
    return define(Recipe(constructor, (count, length, stride, oldtype)), Loops(oldtype, loops))


def indexed(blocklengths: ArrayLike, displacements: ArrayLike, oldtype: Datatype) -> Datatype:
    """Blocks of these lengths at these displacements, both counted in elements.

    >>> dn.pack(dn.typed(b"abcd", dn.types.indexed([1, 2], [3, 0], dn.types.BYTE))).tobytes()
    b'dab'
    """
    lengths = integer_list(blocklengths, "blocklengths", 0)
    return _indexed(indexed, lengths, displacements, oldtype, check_type(oldtype, "oldtype").extent)


def hindexed(blocklengths: ArrayLike, displacements: ArrayLike, oldtype: Datatype) -> Datatype:
    """Like `indexed`, with the displacements in bytes.

    >>> dn.types.hindexed([1, 2], [16, 4], dn.types.INT).lb
    4
    """
    lengths = integer_list(blocklengths, "blocklengths", 0)
    return _indexed(hindexed, lengths, displacements, check_type(oldtype, "oldtype"), 1)


def indexed_block(blocklength: int, displacements: ArrayLike, oldtype: Datatype) -> Datatype:
    """Like `indexed`, with one length for all blocks.

    >>> dn.types.indexed_block(2, [0, 5], dn.types.INT).extent
    28
    """
    length, unit = integer(blocklength, "blocklength", 0), check_type(oldtype, "oldtype").extent
    return _indexed(indexed_block, length, displacements, oldtype, unit)


def hindexed_block(blocklength: int, displacements: ArrayLike, oldtype: Datatype) -> Datatype:
    """Like `hindexed`, with one length for all blocks.

    >>> dn.types.hindexed_block(2, [0, 20], dn.types.INT).extent
    28
    """
    length = integer(blocklength, "blocklength", 0)
    return _indexed(hindexed_block, length, displacements, check_type(oldtype, "oldtype"), 1)


def _indexed(
    constructor: Any, given: Integers | int, displacements: ArrayLike, oldtype: Datatype, unit: int
) -> Datatype:
    places = offsets = integer_list(displacements, "displacements")
    lengths = np.broadcast_to(np.int64(given), places.shape) if isinstance(given, int) else given
    _check_lengths(blocklengths=lengths, displacements=places)
    if unit != 1 and len(places):
        for end in (places.min(), places.max()):
            within_63_bits(int(end) * unit, "a displacement in bytes")
        offsets = places * unit
    return define(
        Recipe(constructor, (given, places, oldtype)), Blocks(lengths, offsets, [oldtype])
    )


def struct(
    blocklengths: ArrayLike, displacements: ArrayLike, types: Iterable[Datatype]
) -> Datatype:
    """Blocks of different types, at displacements in bytes.

    Raises:
        ValueError: if the three lists differ in length.

    >>> dn.types.struct([1, 3], [0, 8], [dn.types.INT, dn.types.DOUBLE]).size
    28
    """
    lengths = integer_list(blocklengths, "blocklengths", 0)
    offsets = integer_list(displacements, "displacements")
    members = tuple(check_type(member, "each of types") for member in _entries(types, "types"))
    _check_lengths(blocklengths=lengths, displacements=offsets, types=members)
    numbers: dict[Datatype, int] = {}
    kinds = np.array([numbers.setdefault(member, len(numbers)) for member in members], np.int64)
    blocks = Blocks(lengths, offsets, list(numbers), None if len(numbers) == 1 else kinds)
    return define(Recipe(struct, (lengths, offsets, members)), blocks)


def resized(oldtype: Datatype, lb: int, extent: int) -> Datatype:
    """The same values with other bounds. Types built from it carry these bounds along.

    >>> dn.pack(dn.typed(b"abcd", dn.types.resized(dn.types.BYTE, 0, 2), 2)).tobytes()
    b'ac'
    """
    oldtype, lb, extent = (
        check_type(oldtype, "oldtype"),
        integer(lb, "lb"),
        integer(extent, "extent"),
    )
    return define(Recipe(resized, (oldtype, lb, extent)), Loops(oldtype, []), (lb, lb + extent))


def subarray(
    sizes: ArrayLike, subsizes: ArrayLike, starts: ArrayLike, oldtype: Datatype, order: str = "C"
) -> Datatype:
    """A box of `subsizes` at `starts`, in an array of `sizes`. Its extent is the whole array's.

    Raises:
        ValueError: if the box leaves the array, or `order` is not "C" or "F".

    >>> box = dn.types.subarray([2, 3], [2, 1], [0, 2], dn.types.BYTE)
    >>> dn.pack(dn.typed(b"abcdef", box)).tobytes()
    b'cf'
    """
    whole, box = _per_axis(sizes, "sizes", 1), _per_axis(subsizes, "subsizes", 1)
    corner = _per_axis(starts, "starts", 0)
    _check_lengths(sizes=whole, subsizes=box, starts=corner)
    if any(start + count > size for size, count, start in zip(whole, box, corner, strict=True)):
        raise ValueError(f"a box of {box} at {corner} reaches outside an array of {whole}")
    stride, offset = check_type(oldtype, "oldtype").extent, 0
    loops: list[tuple[int, int]] = []
    for axis in _fastest_first(len(whole), order):
        loops.insert(0, (box[axis], stride))
        offset += corner[axis] * stride
        stride *= whole[axis]
    recipe = Recipe(subarray, (whole, box, corner, oldtype, order))
    return define(recipe, Loops(oldtype, loops, offset), (0, stride))


def darray(
    size: int,
    rank: int,
    gsizes: ArrayLike,
    distribs: Sequence[str],
    dargs: Sequence[int | None],
    psizes: ArrayLike,
    oldtype: Datatype,
    order: str = "C",
) -> Datatype:
    """One rank's part of an array that is dealt out, axis by axis, over a grid of `psizes` ranks.

    Args:
        size, rank: the number of ranks, and the one whose part this is.
        gsizes: the shape of the whole array.
        distribs: "block", "cyclic" or "none" for each axis.
        dargs: the length of a block along each axis, or None for MPI's default.
        psizes: the ranks along each axis, numbered row-major.
        oldtype: the type of an element.
        order: "C" or "F".

    Raises:
        ValueError: if the grid has not `size` ranks, or the blocks do not cover an axis.

    >>> odd = dn.types.darray(2, 1, [6], ["cyclic"], [None], [2], dn.types.BYTE)
    >>> dn.pack(dn.typed(b"abcdef", odd)).tobytes()
    b'bdf'
    """
    size, rank = integer(size, "size", 1), integer(rank, "rank", 0)
    whole, grid = _per_axis(gsizes, "gsizes", 1), _per_axis(psizes, "psizes", 1)
    ways = _entries(distribs, "distribs")
    blocks = tuple(
        d if d is None else integer(d, "a darg (None for the default)", 0)
        for d in _entries(dargs, "dargs")
    )
    _check_lengths(gsizes=whole, distribs=ways, dargs=blocks, psizes=grid)
    if rank >= size or math.prod(grid) != size:
        raise ValueError(f"rank {rank} of {size} does not fit a process grid of {grid}")
    part = check_type(oldtype, "oldtype")
    for axis in _fastest_first(len(whole), order):
        place = rank // math.prod(grid[axis + 1 :]) % grid[axis]
        block = _block_length(ways[axis], blocks[axis], whole[axis], grid[axis])
        part = _blocks_of_rank(part, whole[axis], block, place, grid[axis])
    recipe = Recipe(darray, (size, rank, whole, ways, blocks, grid, oldtype, order))
    return define(recipe, part._map, (0, part.extent))


def _block_length(way: object, darg: int | None, size: int, ranks: int) -> int:
    if not isinstance(way, str) or way not in ("block", "cyclic", "none"):
        raise ValueError(f"a distribution is 'block', 'cyclic' or 'none', not {way!r}")
    if darg == 0 and way != "none":
        raise ValueError("a darg must be at least 1, or None for the default")
    if way == "cyclic":
        return darg or 1
    if way == "none":
        return size
    if darg is not None and darg * ranks < size:
        raise ValueError(f"{ranks} block(s) of {darg} do not cover an axis of {size}")
    return darg or -(-size // ranks)


def _blocks_of_rank(element: Datatype, size: int, block: int, place: int, ranks: int) -> Datatype:
    """The blocks of one axis that fall to the rank at `place`. The last may be cut short."""
    extent, first, cycle = element.extent, place * block, ranks * block
    whole, rest = divmod(max(size - first, 0), cycle)
    whole, rest = (whole + 1, 0) if rest >= block else (whole, rest)
    recipe, bounds = Recipe("one axis of a darray"), (0, size * extent)
    blocks = define(
        recipe, Loops(element, [(whole, cycle * extent), (block, extent)], first * extent), bounds
    )
    if not rest:
        return blocks
    offsets = np.array([0, (first + whole * cycle) * extent])
    return define(
        recipe, Blocks(np.array([1, rest]), offsets, [blocks, element], np.arange(2)), bounds
    )


def _entries(values: Any, name: str) -> tuple[Any, ...]:
    if isinstance(values, str) or not np.iterable(values):
        raise TypeError(f"{name} must be a list, not {values!r}")
    return tuple(values)


def _per_axis(values: ArrayLike, name: str, least: int) -> tuple[int, ...]:
    entries = integer_list(values, name, least)
    if not 1 <= len(entries) <= _MOST_AXES:
        raise ValueError(f"{name} must have from 1 to {_MOST_AXES} entries, not {len(entries)}")
    return tuple(entries.tolist())


def _fastest_first(axes: int, order: object) -> range:
    if not isinstance(order, str) or order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")
    return range(axes) if order == "F" else range(axes)[::-1]


def _check_lengths(**lists: Any) -> None:
    if len({len(entries) for entries in lists.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(entries)}" for name, entries in lists.items())
        raise ValueError(f"the lists must be equally long, but {lengths}")
