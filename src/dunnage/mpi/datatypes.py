"""Converting between Dunnage's datatypes and mpi4py's.

The libraries give some types other bounds than the standard does. So each level of a converted
type is resized to the bounds of the original, and both then address the same bytes.
"""

from __future__ import annotations

from contextlib import ExitStack, suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import layout
from ..comm import mpi
from ..layout import MOST_NESTING, NAMED, Datatype, check_type, recipe_of, resized
from ..memory import word_at

if TYPE_CHECKING:
    from mpi4py import MPI

_DISTRIBUTIONS = ("block", "cyclic", "none")
_OPEN_MPI_TYPE_BYTES = 256
# Names to try where mpi4py or the library lacks ours.
_STAND_INS = {"LONG_LONG_INT": "LONG_LONG", "FLOAT16_T": "REAL2", "REAL2": "FLOAT16_T"}


def _running_mpi() -> Any:
    library = mpi()
    if not library.Is_initialized() or library.Is_finalized():
        raise ValueError("MPI datatypes can be converted only while MPI is initialised")
    return library


@cache
def _named_by_handle() -> dict[int, Datatype]:
    library = mpi()
    live = ((getattr(library, name, None), ours) for name, ours in reversed(NAMED.items()))
    return {theirs.handle: ours for theirs, ours in live if theirs}


def from_mpi(datatype: MPI.Datatype) -> Datatype:
    """The type that addresses the same bytes as a live mpi4py datatype, which may then be freed.

    Raises:
        TypeError, ValueError: for anything else, a freed type, or one nested over 64 deep.

    >>> from mpi4py import MPI
    >>> dn.types.from_mpi(MPI.INT.Create_vector(2, 1, 3)).extent
    16
    """
    library = _running_mpi()
    if not isinstance(datatype, library.Datatype):
        raise TypeError(f"from_mpi takes an mpi4py Datatype, not {datatype!r}")
    if not datatype:
        raise ValueError("this datatype is DATATYPE_NULL: it was freed, or this MPI lacks it")
    # No part is freed before the end, so that MPI cannot reuse its handle for another type.
    with ExitStack() as decoded:
        return _Reader(decoded).read(datatype, 0)


class _Reader:
    """Reads each part of a type once, however often it is used."""

    def __init__(self, decoded: ExitStack) -> None:
        self._decoded = decoded
        self._known: dict[object, Datatype] = {}

    def read(self, theirs: Any, depth: int) -> Datatype:
        bounds = (theirs.lb, theirs.extent)
        key = (_identity(theirs), theirs.size, bounds)
        if key not in self._known:
            ours = self._read_anew(theirs, depth)
            self._known[key] = ours if (ours.lb, ours.extent) == bounds else resized(ours, *bounds)
        return self._known[key]

    def _read_anew(self, theirs: Any, depth: int) -> Datatype:
        if depth > MOST_NESTING:
            raise ValueError(f"a type may be nested {MOST_NESTING} deep, and this one is deeper")
        if not theirs.size:
            # The libraries allow empty types that the standard does not, such as an empty subarray.
            return resized(layout.contiguous(0, NAMED["BYTE"]), theirs.lb, theirs.extent)
        base, combiner, given = theirs.decode()
        if combiner == "NAMED" or combiner.startswith("F90_"):
            return _read_named(theirs, combiner, given)
        parts = given["datatypes"] if combiner == "STRUCT" else [base]
        for part in parts:
            self._decoded.callback(part.free)
        return _rebuild(combiner, given, [self.read(part, depth + 1) for part in parts])


def _identity(theirs: Any) -> int:
    """A key that is the same for all handles of one type."""
    offset = None if theirs.is_predefined else _arguments_offset()
    return (offset and word_at(theirs.handle + offset)) or int(theirs.handle)


@cache
def _arguments_offset() -> int | None:
    """In Open MPI's struct for a type, the offset of the pointer to its constructor's arguments.

    Decoding gives new copies of a type, which share only that pointer. So it is the word in which
    copies agree, and separately made equal types do not.
    """
    library = mpi()
    if library.get_vendor()[0] != "Open MPI":
        return None
    with ExitStack() as made:
        twins = [library.INT.Create_vector(2, 1, 3) for _ in range(2)]
        outer = twins[0].Create_contiguous(2)
        copies = [outer.decode()[0] for _ in range(2)]
        for each in (*twins, outer, *copies):
            made.callback(each.free)
        if copies[0].handle == twins[0].handle:
            return None
        for offset in range(0, _OPEN_MPI_TYPE_BYTES, 8):
            own, twin, *copied = (word_at(t.handle + offset) for t in (*twins, *copies))
            if own and twin and own != twin and copied == [own, own]:
                return offset
    return None


def _read_named(theirs: Any, combiner: str, given: dict[str, Any]) -> Datatype:
    name = theirs.Get_name().removeprefix("MPI_").replace("2", "TWO", theirs.Get_name()[4:5] == "2")
    if combiner != "NAMED":
        name = f"{combiner.removeprefix('F90_')}{theirs.size}"
        # Up to 18 digits, a 16-byte real is the x87 type.
        if name in ("REAL16", "COMPLEX32") and given["p"] <= np.finfo(np.longdouble).precision:
            name = "LONG_DOUBLE" if name == "REAL16" else "C_LONG_DOUBLE_COMPLEX"
    ours = _named_by_handle().get(theirs.handle) or NAMED.get(name)
    if ours is None or ours.size != theirs.size:
        raise ValueError(f"Dunnage has no type like this MPI's {name}, of {theirs.size} bytes")
    return ours


def _rebuild(combiner: str, given: dict[str, Any], parts: list[Datatype]) -> Datatype:
    library = mpi()
    if combiner == "DUP":
        return parts[0]
    if combiner == "STRUCT":
        return layout.struct(given["blocklengths"], given["displacements"], parts)
    if "order" in given:
        given["order"] = "C" if given["order"] == library.ORDER_C else "F"
    if combiner == "DARRAY":
        names = {getattr(library, f"DISTRIBUTE_{name.upper()}"): name for name in _DISTRIBUTIONS}
        given["distribs"] = [names[way] for way in given["distribs"]]
        given["dargs"] = [
            None if d == library.DISTRIBUTE_DFLT_DARG or d < 1 else d for d in given["dargs"]
        ]
    constructor = getattr(layout, combiner.lower(), None)
    if constructor is None:
        raise ValueError(f"types made by MPI's {combiner} constructor are not supported")
    ours: Datatype = constructor(oldtype=parts[0], **given)
    return ours


def to_mpi(t: Datatype) -> MPI.Datatype:
    """A committed mpi4py datatype that addresses the same bytes. Its `free()` releases it.

    Raises:
        ValueError: if MPI is not running, or lacks one of the named types in `t`.

    >>> theirs = dn.types.to_mpi(dn.types.vector(2, 1, 3, dn.types.INT))
    >>> theirs.size, theirs.extent, theirs.free()
    (8, 16, None)
    """
    check_type(t, "the argument of to_mpi")
    _running_mpi()
    with ExitStack() as made:
        theirs: MPI.Datatype = _Writer(made).write(t)
        # Return a duplicate, since `made` frees the original. A named type needs only a new handle.
        return type(theirs)(theirs) if theirs.is_predefined else theirs.Dup().Commit()


class _Writer:
    def __init__(self, made: ExitStack) -> None:
        self._made = made
        self._known: dict[Datatype, Any] = {}
        self._mpi = mpi()

    def write(self, ours: Datatype) -> Any:
        if ours not in self._known:
            constructor, arguments = recipe_of(ours)
            if isinstance(constructor, str):
                theirs = self._named(constructor, ours)
            else:
                theirs = self._own(self._derived(constructor.__name__, list(arguments)))
            if (theirs.lb, theirs.extent) != (ours.lb, ours.extent):
                theirs = self._own(theirs.Create_resized(ours.lb, ours.extent))
            self._known[ours] = theirs
        return self._known[ours]

    def _own(self, theirs: Any) -> Any:
        self._made.callback(theirs.Free)
        return theirs

    def _named(self, name: str, ours: Datatype) -> Any:
        theirs = getattr(self._mpi, name, None) or getattr(
            self._mpi, _STAND_INS.get(name, ""), None
        )
        if not theirs and name.startswith("TWO"):
            return self._own(self.write(NAMED[name.removeprefix("TWO")]).Create_contiguous(2))
        # Open MPI 4 has handles for the optional types that it lacks, and fails on them.
        with suppress(self._mpi.Exception):
            if theirs and theirs.size == ours.size:
                return theirs
        raise ValueError(f"this MPI library has no {name} of {ours.size} bytes")

    def _derived(self, name: str, arguments: list[Any]) -> Any:
        library = self._mpi
        arguments = [a.tolist() if isinstance(a, np.ndarray) else a for a in arguments]
        if name == "struct":
            return library.Datatype.Create_struct(
                *arguments[:2], list(map(self.write, arguments[2]))
            )
        (old,) = (argument for argument in arguments if isinstance(argument, Datatype))
        arguments.remove(old)
        if name.endswith("vector") and arguments[2] * (old.extent if name == "vector" else 1) == -1:
            # Open MPI takes a stride of -1 byte to mean the default stride.
            name, arguments = "hindexed_block", [arguments[1], list(range(0, -arguments[0], -1))]
        if name in ("subarray", "darray"):
            arguments[-1] = library.ORDER_C if arguments[-1] == "C" else library.ORDER_F
        if name == "darray":
            arguments[3] = [getattr(library, f"DISTRIBUTE_{way.upper()}") for way in arguments[3]]
            arguments[4] = [darg or library.DISTRIBUTE_DFLT_DARG for darg in arguments[4]]
        return getattr(self.write(old), f"Create_{name}")(*arguments)
