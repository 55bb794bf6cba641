"""Received frames as numbered files."""

import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from ..files import write_anew, write_npy
from ..memory import to_stored

_FRAME_FILE = re.compile(r"frame-([0-9]{6,18})\.(?:npy|npz|json)")


class FrameFolder:
    """Files that are there already are left alone."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        matches = filter(None, map(_FRAME_FILE.fullmatch, os.listdir(folder)))
        self._folder = folder
        self._numbers = count(max((int(match[1]) + 1 for match in matches), default=0))

    def write(self, content: Any, meta: object) -> Path:
        named = isinstance(content, Mapping)
        paths = self._free_paths(".npz" if named else ".npy")
        path = write_anew(self._folder, paths, partial(_write_all if named else _write, content))
        if meta is not None:
            text = json.dumps(meta).encode() + b"\n"
            write_anew(self._folder, [path.with_suffix(".json")], lambda file: file.write(text))
        return path

    def _free_paths(self, suffix: str) -> Iterator[Path]:
        for number in self._numbers:
            path = self._folder / f"frame-{number:06}{suffix}"
            if not any(path.with_suffix(other).exists() for other in (".npy", ".npz", ".json")):
                yield path


def _write(array: Any, file: IO[bytes]) -> None:
    write_npy(file, array, to_stored(array.dtype))


def _write_all(arrays: Mapping[str, Any], file: IO[bytes]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{_member(name)}.npy", "w", force_zip64=True) as member:
                _write(array, member)


def _member(name: str) -> str:
    """A stranger's name must not be a path for whoever unzips the file, nor hide another name."""
    quoted = "".join(
        each
        if each.isprintable() and each not in "%/\\:"
        else quote(each, "", None, "surrogatepass")
        for each in name
    )
    return re.sub(r"\.(?=npy$)", "%2E", quoted)
