"""Bodies in .npz files, and checkpoints, which are such files with a simulation's settings."""

import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...files import whole_file, write_archive
from ...memory import to_stored
from ...pairs import BODY_FIELDS
from ..bodies import Bodies, bodies_in_file

_SETTINGS = {
    "eps": "f",
    "dt": "f",
    "G": "f",
    "ni": "i",
    "dtype": "U",
    "start_time": "f",
    "steps": "i",
}
# The settings that version 2 adds, with the values that version 1 implies. Version 1 is written
# whenever it is enough.
_LATER = {"integrator": "leapfrog", "eta": 0.01}
_CARRIED = {"acceleration": (3,), "jerk": (3,), "step": ()}
_NOTE = "note_"
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ValueError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
)
# An upper bound on Deflate's compression ratio.
BEST_RATIO = 1100

Arrays = dict[str, NDArray[Any]]


def _read_arrays(path: Path, wanted: Callable[[str], bool]) -> Arrays:
    arrays, most = {}, BEST_RATIO * path.stat().st_size
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if wanted(name := member.filename.removesuffix(".npy")):
                    with archive.open(member) as file:
                        arrays[name] = _read_array(file, name, min(member.file_size, most))
    except _DAMAGE as error:
        raise ValueError(f"{path} is no .npz file, or is cut off or damaged: {error}") from None
    return arrays


def _read_array(file: Any, name: str, nbytes: int) -> NDArray[Any]:
    npy = np.lib.format
    read = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    shape, _, dtype = read(file)
    if math.prod(shape) * dtype.itemsize > nbytes:
        raise ValueError(f"{name} claims the shape {shape}, but has only {nbytes:,} bytes")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _bodies_of(arrays: Arrays, path: Path) -> Bodies:
    for name in BODY_FIELDS:
        if name not in arrays:
            raise ValueError(f"{path} has no array {name!r}; it needs {', '.join(BODY_FIELDS)}")
    return bodies_in_file(SimpleNamespace(**arrays), path)


def read_npz(path: Path) -> tuple[Bodies, list[str]]:
    """The bodies, and a note if the file is a checkpoint."""
    settings = ("eps", "dt", "G", "ni", "dtype", *_LATER)
    arrays = _read_arrays(path, {*BODY_FIELDS, "time", *settings}.__contains__)
    kept = ", ".join(f"{name} {arrays[name]!s:.30}" for name in settings if name in arrays)
    return _bodies_of(arrays, path), [
        f"its own settings ({kept}) do not carry over"
    ] if kept else []


def write_npz(
    path: str | os.PathLike[str], bodies: Bodies, more: Mapping[str, Any] | None = None
) -> None:
    arrays = {name: np.asarray(value) for name, value in {**vars(bodies), **(more or {})}.items()}
    for name, array in arrays.items():
        if array.dtype.hasobject:
            raise TypeError(f"{name} must be a number or an array of them, not {array!r:.60}")
    with whole_file(os.fsdecode(path)) as file:
        write_archive(file, arrays, to_stored)


def write_checkpoint(
    path: str | os.PathLike[str],
    bodies: Bodies,
    settings: Mapping[str, Any],
    carried: Arrays,
    notes: Mapping[str, Any],
) -> None:
    named = {f"{_NOTE}{name}": value for name, value in notes.items()}
    plain = not np.ndim(settings["eps"]) and _LATER.items() <= settings.items()
    kept = {name: settings[name] for name in (_SETTINGS if plain else settings)}
    write_npz(path, bodies, {"checkpoint_version": 2 - plain, **kept, **carried, **named})


def read_notes(path: Path) -> Arrays:
    """A checkpoint's notes alone."""
    arrays = _read_arrays(path, lambda name: name.startswith(_NOTE))
    return {name.removeprefix(_NOTE): array for name, array in arrays.items()}


def read_checkpoint(path: Path) -> tuple[Bodies, dict[str, Any], Arrays, Arrays]:
    """The bodies, the settings, what the integrator carries, and the notes."""
    arrays = _read_arrays(path, lambda name: not name.startswith(_NOTE))
    if "checkpoint_version" not in arrays:
        raise ValueError(f"{path} is no checkpoint: its bodies can only start a new run")
    if (version := arrays["checkpoint_version"].tolist()) not in (1, 2):
        raise ValueError(
            f"{path} is a checkpoint of version {version}, which needs a later Dunnage"
        )
    bodies = _bodies_of(arrays, path)

    def sound(name: str, kind: str, *shapes: tuple[int, ...]) -> Any:
        array = arrays.get(name)
        fits = array is not None and array.shape in shapes and array.dtype.kind == kind
        if array is None or not fits or (name in _CARRIED and not _can_carry(name, array)):
            raise ValueError(f"{path} is a damaged checkpoint: it has no sound {name!r}")
        return array if array.ndim else array.item()

    kinds = _SETTINGS | ({"integrator": "U", "eta": "f"} if version == 2 else {})
    settings = _LATER | {
        name: sound(name, kind, (), *[(len(bodies),)] * (name == "eps"))
        for name, kind in kinds.items()
    }
    names = _CARRIED if settings["integrator"] == "hermite" else {}
    carried = {name: sound(name, "f", (len(bodies), *shape)) for name, shape in names.items()}
    return bodies, settings, carried, read_notes(path)


def _can_carry(name: str, array: NDArray[Any]) -> bool:
    steps = 0.5 ** np.arange(53)
    return bool((np.isin(array, steps) if name == "step" else np.isfinite(array)).all())
