"""Reading particle files, and telling their formats apart."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ..bodies import Bodies
from .archives import read_npz
from .columns import given_columns
from .foreign import refuse_foreign
from .gadget import is_hdf5, read_gadget
from .text_formats import TEXT_FORMATS, read_text
from .tipsy import is_tipsy, read_tipsy

_BINARY = {"npz": read_npz, "gadget-hdf5": read_gadget, "tipsy": read_tipsy}
FORMATS = (*TEXT_FORMATS, *_BINARY)

# Enough for any header.
_START_BYTES = 8192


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
    """The bodies, and what else the file says that whoever runs them should know.

    A note may be an `Objection`, which says why they must not be run as they are.
    """
    if format is not None and format not in FORMATS:
        raise ValueError(f"format must be one of {list(FORMATS)}, not {format!r}")
    path, places = Path(path), None if columns is None else given_columns(columns)
    format = format or (_binary_format(path) if path.is_file() else None)
    if places and format not in (None, "table"):
        raise ValueError(f"columns are for a table, but {path} is read as {format!r}")
    return _BINARY[format](path) if format in _BINARY else read_text(path, format, places)


def _binary_format(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
        if start.startswith((b"PK\3\4", b"PK\5\6")):
            return "npz"
        if is_hdf5(file):
            return "gadget-hdf5"
    if is_tipsy(start, strictly=True):
        return "tipsy"
    refuse_foreign(path, start)
    return "tipsy" if is_tipsy(start, strictly=False) else None
