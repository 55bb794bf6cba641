"""Writing particle files, with all the digits that reading them back needs."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ...files import whole_file
from ...pairs import BodiesLike
from ..bodies import checked_bodies
from .archives import write_npz
from .spelling import NAMES

_TABLES = {".csv": ",", ".tsv": "\t", ".txt": " ", ".dat": " "}
_ROWS_AT_ONCE = 1 << 16
# Cut short, an exponent of three digits would look like one of two.
_LONG_EXPONENT = re.compile("e(?=[+-][0-9]{3})")


def _format_for(path: str | os.PathLike[str], format: str | None) -> str:
    """The format to write: the one named, or else the one that goes with the file's ending."""
    if format not in (None, "stoa", "table", "npz"):
        raise ValueError(
            f"the formats that can be written are 'stoa', 'table' and 'npz', not {format!r}"
        )
    ending = Path(path).suffix.lower()
    return format or ("npz" if ending == ".npz" else "table" if ending in _TABLES else "stoa")


def write(path: str | os.PathLike[str], bodies: BodiesLike, format: str | None = None) -> None:
    """Write bodies and their time, so that `read` gives them back exactly.

    Args:
        path: .npz gives "npz"; .csv, .tsv, .txt and .dat a "table"; and any other "stoa".
        bodies: a Bodies, or anything with its attributes.
        format: one of those three, to overrule the name.

    Raises:
        TypeError, ValueError: for unsound bodies, or another format.
        OSError: if it cannot be written. After any error, an older file stays as it was.

    >>> dn.nbody.write("a.csv", dn.nbody.plummer(5))
    >>> len(dn.nbody.read("a.csv"))
    5
    """
    format, bodies = _format_for(path, format), checked_bodies(bodies)
    if format == "npz":
        write_npz(path, bodies)
        return
    columns = (bodies.mass[:, None], bodies.position, bodies.velocity)
    with whole_file(os.fsdecode(path)) as file:
        if format == "stoa":
            file.write(f"{len(bodies)}\n3\n{bodies.time!r}\n".encode())
            for block in columns:
                _write_rows(file, block, " ")
            return
        between = _TABLES.get(Path(path).suffix.lower(), " ")
        names = between.join(NAMES)
        time = f"# time = {bodies.time!r}\n" if bodies.time else ""
        file.write(f"{time}{'# ' * (between == ' ')}{names}\n".encode())
        _write_rows(file, np.hstack(columns), between)


def _write_rows(file: BinaryIO, rows: NDArray[Any], between: str) -> None:
    """All numbers have one form, so that a reader can tell when the last one is cut short."""
    line = between.join(["%.16e"] * rows.shape[1]) + "\n"
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = rows[start : start + _ROWS_AT_ONCE]
        text = (line * len(part)) % tuple(part.ravel().tolist())
        file.write(_LONG_EXPONENT.sub("E", text).encode())
