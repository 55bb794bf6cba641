"""Checking that the ranks were given the same values, where each reads only its own part."""

import mmap
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from ...comm import Group
from ...memory import rearranged
from ...packing import Plan

_PIECE_BYTES = 4 << 20


def check_same(group: Group, array: Any, name: str, whole: Callable[[], Any] | None = None) -> None:
    """Raise on every rank if their arrays differ. None, or a file's map, is not compared.

    `whole` gives the array in the shape and the type that it is to take, if those are others.
    """
    if group.size == 1:
        return
    compared = array is not None and not _is_mapped(array)

    def first_two(make: Callable[[], Any]) -> list[tuple[Any, int]]:
        """The lowest rank, and the lowest that differs from it, each with its checksum."""
        with group.together():
            own = {_checksum(make()): group.rank} if compared else {}
        return [*group.reduce(own, _first_two).items()]

    found = first_two(lambda: _without_broadcast(array))
    if len(found) > 1 and found[0][0][0] != found[1][0][0]:
        found = first_two(whole or (lambda: array))
    # Shapes or types that differ have an error of their own.
    if len(found) > 1 and found[0][0][0] == found[1][0][0]:
        raise ValueError(
            f"{name} has other values on rank {found[1][1]} than on rank {found[0][1]}, but every "
            "rank must pass the same whole array; from_shards joins the ranks' own parts"
        )


def _first_two(first: dict[Any, int], second: dict[Any, int]) -> dict[Any, int]:
    merged: dict[Any, int] = {}
    for key, rank in sorted([*first.items(), *second.items()], key=lambda item: item[1]):
        merged.setdefault(key, rank)
    return dict([*merged.items()][:2])


def _without_broadcast(array: Any) -> Any:
    """A view in which each broadcast axis has length 1."""
    once = (*(slice(None) if stride else slice(1) for stride in array.strides), ...)
    return rearranged(array, lambda whole: whole[once])


def _is_mapped(array: Any) -> bool:
    while isinstance(array, (np.ndarray, memoryview)):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)


def _checksum(array: Any) -> tuple[object, int]:
    """An array's shape and type, and a checksum of its values that ignores their layout."""
    form, checksum = (array.shape, array.dtype.newbyteorder("=").str), 0
    plain = array.dtype.kind in "biuSU" or array.dtype.char in "efdFD"
    if (
        plain
        and array.dtype.isnative
        and isinstance(array, np.ndarray)
        and array.flags.c_contiguous
    ):
        return form, zlib.crc32(array.reshape(-1).view(np.uint8).data)
    # Long doubles have padding, which only their portable form leaves out.
    plan = Plan(array, datarep="external32" if array.dtype.char in "gG" else "native")
    for start in range(0, plan.nbytes, _PIECE_BYTES):
        piece = np.empty(min(_PIECE_BYTES, plan.nbytes - start), np.uint8)
        checksum = zlib.crc32(plan.pack_range(start, start + len(piece), piece), checksum)
    return form, checksum
