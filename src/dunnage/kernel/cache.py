"""The disk cache of compiled code. It only ever saves time: any fault in it means compiling."""

import contextlib
import hashlib
import os
import stat
import tempfile
import time
from pathlib import Path

LIMIT = 64 << 20

_SUFFIXES = (".kernel", ".partial")
_DIGEST = hashlib.sha256().digest_size
_PAGE = 4096
_ABANDONED_SECONDS = 3600

# Listing the folder is slow, so a process does it on its first write and then now and again.
_unchecked_bytes = LIMIT


def cache_folder() -> Path | None:
    """Where compiled code is kept, or None if there is no folder that only this user can write."""
    chosen = os.environ.get("DUNNAGE_CACHE_DIR")
    if chosen == "":
        return None
    try:
        caches = os.environ.get("XDG_CACHE_HOME")
        base = Path(chosen or Path(caches or Path.home() / ".cache", "dunnage"))
        folder = base / "kernels"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except (OSError, RuntimeError):
        return None
    return folder if stat.S_ISDIR(status.st_mode) and _is_private(status) else None


def _is_private(status: os.stat_result) -> bool:
    # An entry is machine code that we run, so no other user may be able to write it.
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def fetch(key: str) -> bytes | None:
    folder = cache_folder()
    if folder is None:
        return None
    path = folder / f"{key}.kernel"
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            entry = file.read(min(status.st_size, LIMIT)) if _is_private(status) else b""
    except OSError:
        return None
    code = entry[_DIGEST:]
    if entry[:_DIGEST] != _checksum(key, code):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return code


def keep(key: str, code: bytes) -> None:
    global _unchecked_bytes
    folder = cache_folder()
    if folder is None:
        return
    with contextlib.suppress(OSError):
        # The rename is atomic, so many ranks can write the same entry at once.
        descriptor, partial = tempfile.mkstemp(".partial", dir=folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(key, code) + code)
            os.replace(partial, folder / f"{key}.kernel")
        except BaseException:
            os.unlink(partial)
            raise
        _unchecked_bytes += len(code) + _PAGE
        if _unchecked_bytes > LIMIT // 8:
            _unchecked_bytes = 0
            _evict(folder)


def _evict(folder: Path) -> None:
    """Remove the least recently used entries, leaving room for the writes until the next check."""
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            if path.suffix in _SUFFIXES:
                status = path.stat()
                if path.suffix == ".kernel":
                    entries.append((status.st_mtime, status.st_size + _PAGE, path))
                elif status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    path.unlink()
    total = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries):
        if total <= LIMIT * 3 // 4:
            break
        path.unlink(missing_ok=True)
        total -= size
