"""TIPSY files: a header, and then float32 records of gas, dark matter and stars."""

import struct
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bodies import Bodies, bodies_in_file

_HEADER, _PADDED = "d5i", 32
# For gas, dark matter and stars: the numbers in a record, and which is the softening length.
_VALUES, _SOFTENING = (12, 9, 11), (9, 7, 9)
# With this many bodies, misread velocities will not all be positive by chance.
_MANY = 16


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


def _likelihood(values: NDArray[Any], counts: list[int]) -> tuple[bool, ...]:
    """A score for how much the numbers look like records. Its first entry says if they can be."""
    ends = np.cumsum(np.multiply(counts, _VALUES))
    kinds = [part.reshape(-1, n) for part, n in zip(np.split(values, ends), _VALUES, strict=False)]
    mass = np.concatenate([rows[:, 0] for rows in kinds])
    lengths = [rows[:, at] for rows, at in zip(kinds, _SOFTENING, strict=True) if len(rows)]
    # Padding that is not zero is mostly a small integer, which is a subnormal float.
    sound = all((each >= 0).all() for each in (mass, kinds[0][:, 7], *lengths))
    sound = sound and not 0 < mass[0] < np.finfo(np.float32).tiny
    alike = all(each.min() == each.max() for each in lengths)
    return sound, bool(mass[1:].any() or len(mass) == 1), alike and bool(lengths[-1][0] > 0), alike


def _starts_with_a_mass(values: NDArray[Any], counts: list[int]) -> bool:
    """Whether the records start at the first value, and not after 4 bytes of padding.

    Read one value off, a potential would be taken for a mass, and a velocity for a softening
    length.
    """
    own, shifted = (_likelihood(each, counts) for each in (values, np.append(values[1:], 0)))
    if own != shifted or not own[0]:
        return own[0] and own > shifted
    return sum(counts) >= _MANY or (own[2] if sum(counts) > 1 else bool(values[0]))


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
        # Old files lack the padding, and so are as long as a padded one that has lost 4 bytes.
        padded = size - needed != _PADDED - 4
        if not padded and count:
            file.seek(_PADDED - 4)
            padded = not _starts_with_a_mass(np.fromfile(file, f"{order}f4"), counts)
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
