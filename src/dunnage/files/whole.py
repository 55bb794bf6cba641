"""Output files, which appear whole or not at all."""

import contextlib
import os
import re
import secrets
import stat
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
