"""TIPSY files: a header, and then float32 records of gas, dark matter and stars."""

import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ..bodies import Bodies, bodies_in_file

_HEADER, _PADDED = "d5i", 32
_VALUES = (12, 9, 11)


def _header(start: bytes) -> tuple[str, float, int, list[int]] | None:
    """The byte order, the time, and the counts of all bodies and of each kind."""
    for order in "><" if len(start) >= struct.calcsize(_HEADER) else ():
        time, count, dimensions, *counts = struct.unpack_from(order + _HEADER, start)
        if dimensions == 3:
            return order, time, count, counts
    return None


def is_tipsy(start: bytes, strictly: bool) -> bool:
    header = _header(start)
    return header is not None and (not strictly or header[2] == sum(header[3]))


def read_tipsy(path: Path) -> tuple[Bodies, list[str]]:
    with path.open("rb") as file:
        start, size = file.read(_PADDED), path.stat().st_size
        if (header := _header(start)) is None:
            raise ValueError(
                f"{path} is cut off in its header, or is no TIPSY file of three dimensions"
            )
        order, time, count, counts = header
        if count != sum(counts) or min(counts) < 0:
            raise ValueError(
                f"{path} is a damaged TIPSY file: {count:,} bodies are not the sum of {counts}"
            )
        needed = 4 * sum(n * each for n, each in zip(counts, _VALUES, strict=True))
        # Old files lack the padding. Zeros in its place more likely mean that the end is lost.
        padded = size - needed != _PADDED - 4 or (count > 0 and start[-4:] == bytes(4))
        if padded and size != _PADDED + needed:
            fault = "it is cut off" if size < _PADDED + needed else "its records are not float32"
            raise ValueError(
                f"{path} has {size:,} bytes, but the {count:,} bodies of its TIPSY header take "
                f"{_PADDED + needed:,}; {fault}, or the count is wrong"
            )
        file.seek(size - needed)
        kinds = zip(counts, _VALUES, strict=True)
        rows = np.concatenate(
            [np.fromfile(file, f"{order}f4", n * each).reshape(n, each)[:, :7] for n, each in kinds]
        )
    fields = SimpleNamespace(
        mass=rows[:, 0], position=rows[:, 1:4], velocity=rows[:, 4:], time=time
    )
    return bodies_in_file(fields, path), []
