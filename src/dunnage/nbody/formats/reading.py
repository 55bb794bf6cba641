"""Reading particle files, and telling their formats apart."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ..bodies import Bodies
from .archives import read_npz
from .columns import given_columns
from .gadget import is_hdf5, read_gadget
from .text_formats import TEXT_FORMATS, read_text
from .tipsy import is_tipsy, read_tipsy

_BINARY = {"npz": read_npz, "gadget-hdf5": read_gadget, "tipsy": read_tipsy}
FORMATS = (*TEXT_FORMATS, *_BINARY)

# How files that we do not read start, what they are, and how to convert them.
_FOREIGN = [
    (
        (b"REBOUND Binary File",),
        "a REBOUND archive; load it with rebound.Simulation(path), and write each particle's m, x, "
        "y, z, vx, vy and vz as a row of text",
    ),
    (
        (b"\x92\x09", b"\x92\x0b", b"\x09\x92", b"\x0b\x92"),
        "one of NEMO's structured files; convert it with NEMO's stoa",
    ),
    (
        (b"(Particle\n", b"(Particle\r"),
        "in Starlab's format; convert it with Starlab's dumbp, and name its columns",
    ),
    (
        (b"\0\1\0\0", b"\0\0\1\0", b"\x08\0\0\0HEAD", b"\0\0\0\x08HEAD"),
        "in one of Gadget's old binary formats; have Gadget write it with SnapFormat 3, as HDF5",
    ),
]


def read(
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    columns: str | Sequence[str] | None = None,
) -> Bodies:
    """The bodies in a file, in the file's own units.

    Args:
        path: for a Gadget snapshot in several files, any of them.
        format: "stoa", "table", "nbabel", "aarseth", "phi-gpu", "npz", "gadget-hdf5" or "tipsy".
            Without it, the content decides.
        columns: what a table's columns hold, as in "_ x y z vx vy vz m", where "_" skips one.
            This overrules any names in the file.

    Raises:
        ValueError: if the file is ambiguous, damaged, cut off or of another format. It says which.
        OSError: if it cannot be read.
        ImportError: for HDF5, if h5py is not installed.

    >>> np.savetxt("a.txt", [[1, 2, 3, 4, 5, 6, 7]])
    >>> dn.nbody.read("a.txt", columns="x y z vx vy vz m").mass.tolist()
    [7.0]
    """
    return read_with_notes(path, format, columns)[0]


def read_with_notes(
    path: str | os.PathLike[str], format: str | None, columns: str | Sequence[str] | None = None
) -> tuple[Bodies, list[str]]:
    """The bodies, and what else the file says that whoever runs them should know."""
    if format is not None and format not in FORMATS:
        raise ValueError(f"format must be one of {list(FORMATS)}, not {format!r}")
    path, places = Path(path), None if columns is None else given_columns(columns)
    format = format or (_binary_format(path) if path.is_file() else None)
    if places and format not in (None, "table"):
        raise ValueError(f"columns are for a table, but {path} is read as {format!r}")
    return _BINARY[format](path) if format in _BINARY else read_text(path, format, places)


def _binary_format(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(64)
        if start.startswith((b"PK\3\4", b"PK\5\6")):
            return "npz"
        if is_hdf5(file):
            return "gadget-hdf5"
    if is_tipsy(start, strictly=True):
        return "tipsy"
    for marks, advice in _FOREIGN:
        if start.startswith(marks) or start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(
            marks
        ):
            raise ValueError(f"{path} is {advice}")
    return "tipsy" if is_tipsy(start, strictly=False) else None
