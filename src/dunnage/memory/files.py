"""Input files, which are mapped, and output files, which appear whole or not at all."""

import contextlib
import os
import re
import secrets
import stat
import tokenize
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from .dtypes import to_stored
from .views import Dtype

_LONGEST_HEADER = 1 << 20
_DESCRIPTOR = re.compile(r"-|/dev/stdout|/(?:dev|proc/self)/fd/([0-9]{1,9})")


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


def _is_special(name: str) -> bool:
    try:
        return not stat.S_ISREG(os.stat(name).st_mode)
    except FileNotFoundError:
        if not os.path.basename(name):
            raise
        return False


@contextlib.contextmanager
def whole_file(name: str) -> Iterator[BinaryIO]:
    """A file to write. It takes the place of `name` only if the body succeeds."""
    try:
        descriptor = _DESCRIPTOR.fullmatch(name)
        if descriptor or _is_special(name):
            # Neither an open descriptor nor a pipe can be replaced.
            with open(os.dup(int(descriptor[1] or 1)) if descriptor else name, "wb") as stream:
                yield stream
            return
        with replacing(name) as file:
            yield file
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, name) from None


@contextlib.contextmanager
def replacing(name: str) -> Iterator[BinaryIO]:
    """A new regular file beside `name`, which takes its place only if the body succeeds."""
    if _is_special(name):
        raise ValueError(f"{name} is not a regular file, so it cannot be replaced")
    target = Path(name).resolve()
    partial = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
            if mode is not None:
                # Other ranks may have to open it too.
                os.fchmod(file.fileno(), mode | stat.S_IWUSR)
            yield file
            file.flush()
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename != str(partial):
            raise
        raise OSError(error.errno, error.strerror, name) from None
    finally:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            partial.unlink()


def write_anew(folder: Path, paths: Iterable[Path], write: Callable[[BinaryIO], object]) -> Path:
    """Write a whole file under the first of these paths in a folder that nobody else has taken."""
    partial = folder / f".{secrets.token_hex(8)}.partial"
    try:
        with partial.open("xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        for path in paths:
            try:
                os.link(partial, path)
            except FileExistsError:
                continue
            except OSError:
                # Some file systems have no links.
                if path.exists():
                    continue
                partial.replace(path)
            return path
        raise FileExistsError(f"no name is free in {folder}")
    finally:
        partial.unlink(missing_ok=True)


def npy_dtype(dtype: Dtype) -> Dtype:
    """`dtype`, with its fields put in order if they are not, which a .npy file cannot say."""
    try:
        dtype.descr  # noqa: B018
    except ValueError:
        return np.dtype([(n, npy_dtype(dtype[n].base), dtype[n].shape) for n in dtype.names or ()])
    return dtype


def write_npy(file: IO[bytes], array: NDArray[Any]) -> None:
    array = array.astype(npy_dtype(array.dtype), "C", copy=False)
    file.write(npy_header(array.shape, to_stored(array.dtype)))
    if array.nbytes:
        file.write(array.reshape(-1).view(np.uint8).data)


def npy_header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """The start of a .npy file. NumPy's own public writers refuse non-Latin field names."""
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    text = ascii(fields).encode()
    version, width = (1, 2) if len(text) < 60_000 else (2, 4)
    text += b" " * (-(len(text) + 9 + width) % 64) + b"\n"
    return np.lib.format.magic(version, 0) + len(text).to_bytes(width, "little") + text
