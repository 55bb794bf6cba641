"""Output files, which appear whole or not at all."""

import contextlib
import fcntl
import os
import re
import secrets
import stat
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

_DESCRIPTOR = re.compile(r"-|/dev/stdout|/(?:dev|proc/self)/fd/([0-9]{1,9})")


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
    long = f"{zlib.crc32(os.fsencode(target.name)):x}" * (len(target.name) > 50)
    prefix = f".{target.name[:50]}{long}."
    _remove_abandoned(target.parent, prefix)
    partial = target.with_name(f"{prefix}{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            # The lock shows that this writer is still alive. Some file systems have no locks.
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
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


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Remove the partial files that killed writers of the same file have left behind."""
    pattern, names = re.compile(re.escape(prefix) + r"[0-9a-f]{8}\.partial"), list[str]()
    with contextlib.suppress(OSError):
        names = os.listdir(folder)
    for name in filter(pattern.fullmatch, names):
        with contextlib.suppress(OSError), (folder / name).open("rb+") as file:
            status = os.fstat(file.fileno())
            # A writer makes its file a moment before it locks it.
            if status.st_size or time.time() > status.st_mtime + 1:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (folder / name).unlink()


def write_anew(folder: Path, paths: Iterable[Path], write: Callable[[BinaryIO], object]) -> Path:
    """Write a file in `folder`, under the first of `paths` that does not exist yet."""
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
