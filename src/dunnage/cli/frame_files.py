"""Received frames as numbered files."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from ..files import write_anew, write_archive, write_npy
from ..memory import to_stored

_FRAME_FILE = re.compile(r"frame-([0-9]{6,18})\.(?:npy|npz|json)")


class FrameFolder:
    """A folder of numbered frames. Existing files are never overwritten."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        matches = filter(None, map(_FRAME_FILE.fullmatch, os.listdir(folder)))
        self._folder = folder
        self._numbers = count(max((int(match[1]) + 1 for match in matches), default=0))

    def write(self, content: Any, meta: object) -> Path:
        paths = self._free_paths(".npz" if isinstance(content, Mapping) else ".npy")
        path = write_anew(self._folder, paths, partial(_write, content))
        if meta is not None:
            text = json.dumps(meta).encode() + b"\n"
            write_anew(self._folder, [path.with_suffix(".json")], lambda file: file.write(text))
        return path

    def _free_paths(self, suffix: str) -> Iterator[Path]:
        for number in self._numbers:
            path = self._folder / f"frame-{number:06}{suffix}"
            if not any(path.with_suffix(other).exists() for other in (".npy", ".npz", ".json")):
                yield path


def _write(content: Any, file: IO[bytes]) -> None:
    if isinstance(content, Mapping):
        write_archive(file, {_member(name): array for name, array in content.items()}, to_stored)
    else:
        write_npy(file, content, to_stored)


def _member(name: str) -> str:
    """Escape a sender's name, so that it is no path when unzipped, and clashes with no other."""
    quoted = "".join(
        each
        if each.isprintable() and each not in "%/\\:"
        else quote(each, "", None, "surrogatepass")
        for each in name
    )
    return re.sub(r"\.(?=npy$)", "%2E", quoted)
