"""Snapshots in the HDF5 layout of Gadget, AREPO, GIZMO and SWIFT, in one file or in several."""

import importlib
import math
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..bodies import Bodies, bodies_in_file
from .archives import BEST_RATIO

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_NUMBERED = re.compile(r"(.*\.)[0-9]+(\.[^.]+)")
_MOST_TYPES = 64
_COUNTS = ("NumPart_ThisFile", "NumPart_Total")


class _Fault(ValueError):
    """What is wrong with a file. The message is printed after the file's name."""


class Objection(str):
    """A note that says why a file's bodies must not be run as they are."""


_COMOVING = Objection(
    "it is a cosmological snapshot: its Time is the scale factor, and its positions and velocities "
    "are comoving. Read it with dunnage.nbody.read, convert them to physical ones, and write those"
)


class _Part(NamedTuple):
    time: float
    files: int
    totals: list[int]
    # For each type that has bodies, their masses, positions and velocities.
    types: dict[int, tuple[NDArray[Any], ...]]
    comoving: bool


def is_hdf5(file: BinaryIO) -> bool:
    """The signature may follow a user block, whose size is a power of two from 512 on."""
    for start in (0, *(512 << n for n in range(12))):
        file.seek(start)
        if file.read(len(_SIGNATURE)) == _SIGNATURE:
            return True
    return False


def read_gadget(path: Path) -> tuple[Bodies, list[str]]:
    parts = [given := _read_part(path)]
    if given.files > 1:
        if not (match := _NUMBERED.fullmatch(path.name)):
            raise ValueError(
                f"{path} is one of {given.files:,} files, but is not named like snapshot.0.hdf5"
            )
        parts = []
        for number in range(given.files):
            if not (other := path.with_name(f"{match[1]}{number}{match[2]}")).exists():
                raise ValueError(
                    f"{path} is one of {given.files:,} files, but {other.name} is missing"
                )
            parts.append(given if other == path else _read_part(other))
            if parts[-1][:3] != given[:3]:
                raise ValueError(
                    f"{other} is of another snapshot than {path.name}: their times or counts differ"
                )
    for kind, total in enumerate(given.totals):
        if (
            found := sum(len(part.types[kind][0]) for part in parts if kind in part.types)
        ) != total:
            raise ValueError(
                f"{path} has {found:,} bodies of type {kind}, but its NumPart_Total says {total:,}"
            )
    ordered = [part.types[n] for n in range(_MOST_TYPES) for part in parts if n in part.types]
    none = (np.empty(0), np.empty((0, 3)), np.empty((0, 3)))
    with np.errstate(invalid="ignore"):
        mass, position, velocity = map(np.concatenate, zip(none, *ordered, strict=True))
    fields = SimpleNamespace(mass=mass, position=position, velocity=velocity, time=given.time)
    return bodies_in_file(fields, path), [_COMOVING] * given.comoving


def _read_part(path: Path) -> _Part:
    try:
        h5py = importlib.import_module("h5py")
    except ImportError:
        raise ImportError(
            f"reading {path} needs h5py; install Dunnage with its 'hdf5' extra"
        ) from None
    with path.open("rb"):
        pass  # HDF5's own errors hide that a file is missing or forbidden.
    try:
        with h5py.File(path, "r", locking=False) as file:
            return _contents(file)
    except _Fault as fault:
        raise ValueError(f"{path} {fault}") from None
    except (OSError, RuntimeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{path} is no HDF5 file, or is cut off or damaged: {error}") from None


def _contents(file: Any) -> _Part:
    if "Header" not in file or not any(name in file["Header"].attrs for name in _COUNTS):
        raise _Fault(
            "is HDF5, but lacks the Header of Gadget's layout. If it is AMUSE's or another "
            "program's, load it there, and save mass, position and velocity with np.savez"
        )
    header = file["Header"].attrs

    def numbers(name: str, default: list[Any], whole: bool = True, least: int = 1) -> list[Any]:
        """Initial conditions often leave out what has an obvious value, or count in floats."""
        values = np.ravel(header.get(name, default))
        sound = least <= len(values) <= _MOST_TYPES and values.dtype.kind in "iuf"
        if not sound or (whole and not (np.isfinite(values) & (values == np.rint(values))).all()):
            raise _Fault(f"has no sound {name} in its Header")
        return list(map(int if whole else float, values))

    files = numbers("NumFilesPerSnapshot", [1])[0]
    if "NumPart_ThisFile" in header or files == 1:
        counts = numbers("NumPart_ThisFile", header.get("NumPart_Total"))
    else:
        kinds = range(len(numbers("NumPart_Total", [])))
        counts = [len(file.get(f"PartType{kind}/Coordinates", ())) for kind in kinds]
    masses = numbers("MassTable", [0] * len(counts), False, len(counts))
    totals = numbers("NumPart_Total", counts * (files == 1), True, len(counts))
    types = {}
    for kind, count in enumerate(counts):
        if not hasattr(group := file.get(f"PartType{kind}", {}), "keys"):
            raise _Fault(f"has no group of arrays in PartType{kind}")
        if "TracerID" in group and "Coordinates" not in group:
            totals[kind] = 0  # AREPO's tracers ride on other bodies.
        elif count or len(group.get("Coordinates", ())):
            vectors = [
                _array(file, kind, name, (count, 3)) for name in ("Coordinates", "Velocities")
            ]
            # SWIFT's black holes have two masses, and gravity uses the dynamical one.
            named = "DynamicalMasses" if "DynamicalMasses" in group else "Masses"
            own = (
                np.full(count, masses[kind])
                if masses[kind] and named not in group
                else _array(file, kind, named, (count,))
            )
            types[kind] = (own, *vectors)
    return _Part(numbers("Time", [0], False)[0], files, totals, types, _is_comoving(file))


def _is_comoving(file: Any) -> bool:
    def value(group: str, name: str) -> float | None:
        values = np.ravel(file[group].attrs.get(name, []) if group in file else [])
        return float(values[0]) if len(values) and values.dtype.kind in "biuf" else None

    for place in [
        ("Cosmology", "Cosmological run"),
        ("Parameters", "ComovingIntegrationOn"),
        ("Header", "ComovingIntegrationOn"),
    ]:
        if (flag := value(*place)) is not None:
            return bool(flag)
    time, redshift, matter, box = (
        value("Header", name) or 0.0 for name in ("Time", "Redshift", "Omega0", "BoxSize")
    )
    # Without cosmology, the redshift is written as 0.
    return math.isclose(time * (1 + redshift), 1, rel_tol=1e-4) and bool(
        redshift > 0 or matter * box
    )


def _array(file: Any, kind: int, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
    label = f"PartType{kind}/{name}"
    if label not in file or not hasattr(dataset := file[label], "shape"):
        raise _Fault(f"lacks {label}, though its Header counts {shape[0]:,} such bodies")
    if dataset.shape != shape or dataset.dtype.kind not in "iuf":
        raise _Fault(
            f"has {dataset.dtype} of shape {dataset.shape} in {label}, but its Header "
            f"calls for numbers of shape {shape}"
        )
    if dataset.is_virtual or dataset.external:
        raise _Fault(f"only points to other files for {label}; read one of those")
    # HDF5 gives zeros for what was never written.
    stored, chunks = dataset.id.get_storage_size(), dataset.chunks
    wanted = chunks and math.prod(-(-n // each) for n, each in zip(shape, chunks, strict=True))
    # No filter should compress positions better than Deflate can. Other arrays may be constant.
    ratio = 1 if not chunks else BEST_RATIO if name == "Coordinates" else math.inf
    if (
        not stored
        or stored * ratio < dataset.nbytes
        or (chunks and dataset.id.get_num_chunks() < wanted)
    ):
        raise _Fault(
            f"claims {shape[0]:,} bodies in {label}, but holds only {stored:,} bytes of them"
        )
    values: NDArray[Any] = dataset[...]
    return values
