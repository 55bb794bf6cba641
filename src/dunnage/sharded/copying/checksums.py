"""Checking that the ranks were given the same values, where each reads only its own part."""

import mmap
import zlib
from typing import Any

import numpy as np

from ...comm import Group
from ...memory import rearranged
from ...packing import Plan

_PIECE_BYTES = 4 << 20


def check_same(group: Group, array: Any, name: str) -> None:
    """Raise on every rank if their arrays differ. None, or a file's map, is not compared."""
    if group.size == 1:
        return
    with group.together():
        own = {} if array is None or _is_mapped(array) else dict([_checksum(array)])
    # By the arrays' forms, the lowest rank with each checksum.
    found = group.reduce({(*pair,): group.rank for pair in own.items()}, _first_two)
    ranks: dict[object, int] = {}
    for (form, _), rank in found.items():
        if form in ranks:
            raise ValueError(
                f"{name} has other values on rank {rank} than on rank {ranks[form]}, but every "
                "rank must pass the same whole array; from_shards joins the ranks' own parts"
            )
        ranks[form] = rank


def _first_two(first: dict[Any, int], second: dict[Any, int]) -> dict[Any, int]:
    merged: dict[Any, int] = {}
    for key, rank in sorted([*first.items(), *second.items()], key=lambda item: item[1]):
        if sum(other[0] == key[0] for other in merged) < 2:
            merged.setdefault(key, rank)
    return merged


def _is_mapped(array: Any) -> bool:
    while isinstance(array, (np.ndarray, memoryview)):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)


def _checksum(array: Any) -> tuple[object, int]:
    """Of an array's values, whatever their layout. What is broadcast is read once."""
    once = (*(slice(None) if stride else slice(1) for stride in array.strides), ...)
    array = rearranged(array, lambda whole: whole[once])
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
