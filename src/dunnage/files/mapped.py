"""Input files, which are mapped into memory."""

import stat
import tokenize
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LONGEST_HEADER = 1 << 20


def _size_of(path: Path) -> int:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} is not a regular file, so it cannot be mapped into memory")
    return status.st_size


def map_bytes(path: Path) -> NDArray[np.uint8]:
    return np.memmap(path, np.uint8, "r") if _size_of(path) else np.empty(0, np.uint8)


def map_array(path: Path) -> NDArray[Any]:
    """The array in a .npy file."""
    start = map_bytes(path)[:6].tobytes()
    if start.startswith(b"PK"):
        raise ValueError(f"{path} is an .npz archive; unzip it, and name the .npy files in it")
    if not start or not np.lib.format.MAGIC_PREFIX.startswith(start):
        raise ValueError(f"{path} is {'not a .npy file' if start else 'empty'}")
    try:
        return np.asarray(np.load(path, mmap_mode="r", max_header_size=_LONGEST_HEADER))
    except (
        ValueError,
        EOFError,
        OverflowError,
        SyntaxError,
        TypeError,
        tokenize.TokenError,
    ) as error:
        if "Python objects" in str(error):
            raise ValueError(f"{path} holds Python objects, which Dunnage does not read") from None
        if len(start) < 6 or any(sign in str(error) for sign in ("EOF: reading", "file size")):
            raise ValueError(f"{path} is cut off: it ends after {_size_of(path):,} bytes") from None
        raise ValueError(f"{path} has a damaged header: {error}") from None
