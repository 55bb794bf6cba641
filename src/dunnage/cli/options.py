"""Parsers for the options that describe arrays. Their text is never evaluated."""

import math
import re
from typing import Any, Literal

import numpy as np

from ..layout import NAMED, Datatype, from_numpy, numpy_code, resized, struct
from ..memory import Dtype

_INTEGER = r"[+-]?[0-9]{1,18}"
_SLICE = re.compile(rf"({_INTEGER})?\s*:\s*({_INTEGER})?(?:\s*:\s*({_INTEGER})?)?")
_FIELD = re.compile(
    r"(?:(\w+)\s*:)?\s*(?:\(([0-9, ]+)\)|([0-9]+))?\s*([<>=|]?[A-Za-z?][\w\[\]]*|\?)"
)
_RATE = re.compile(
    r"(inf|[0-9]+\.?[0-9]*(?:[eE]\+?[0-9]{1,2})?)\s*(?:([kKMG])(i)?)?(B|bit|bps)?(?:/s)?"
)
# A comma that is inside no parentheses.
_BETWEEN_FIELDS = re.compile(r",(?![^()]*\))")


def parse_select(text: str) -> tuple[Any, ...]:
    """An index such as ':, 2:4' or '[..., ::-1]'."""
    inner = text.strip().replace("\N{HORIZONTAL ELLIPSIS}", "...").replace("\N{MINUS SIGN}", "-")
    # Without a slice in them, brackets might mean a list.
    if inner.startswith("[") and inner.endswith("]") and (":" in inner or "..." in inner):
        inner = inner[1:-1].strip()
    parts: list[Any] = []
    for part in map(str.strip, inner.removesuffix(",").split(",")):
        if match := _SLICE.fullmatch(part):
            parts.append(
                slice(*(None if bound is None else int(bound) for bound in match.groups()))
            )
        elif re.fullmatch(_INTEGER, part):
            parts.append(int(part))
        elif part in ("...", "None"):
            parts.append(Ellipsis if part == "..." else None)
        else:
            raise ValueError(
                f"--select cannot read {part!r}: it takes integers, slices and '...', with commas "
                "between them, as in ':, 2:4'"
            )
    # With an Ellipsis, NumPy gives a view even of a single element.
    return tuple(parts) if Ellipsis in parts else (*parts, Ellipsis)


def parse_shape(text: str) -> tuple[int, ...]:
    """A shape such as '10,2', '10x2' or '(10, 2)'. One size may be -1."""
    inner = text.strip()
    if inner[:1] + inner[-1:] in ("()", "[]"):
        inner = inner[1:-1].strip()
    parts = (
        re.split(r"\s*[,x\N{MULTIPLICATION SIGN}]\s*|\s+", inner.removesuffix(",")) if inner else []
    )
    if not all(re.fullmatch(r"0|[1-9][0-9]{0,17}|-1", p) for p in parts) or parts.count("-1") > 1:
        raise ValueError(
            f"--shape cannot read {text!r}: it takes sizes with commas between them, as in 10,2, "
            "and one may be -1"
        )
    return tuple(map(int, parts))


def parse_rate(text: str) -> float:
    """Bytes a second, from '5e7', '50MB/s', '400 Mbit' or 'inf'."""
    match = _RATE.fullmatch(text.strip())
    if match is None:
        raise ValueError(
            f"--rate cannot read {text!r}: it takes bytes a second, as in 50MB, or as in 2Gbit"
        )
    number, prefix, binary, unit = match.groups()
    scale: int = (1024 if binary else 1000) ** ("KMG".index(prefix.upper()) + 1 if prefix else 0)
    return float(number) * scale / (8 if unit in ("bit", "bps") else 1)


def parse_loss(text: str) -> float | Literal["auto"]:
    if text.strip().lower() == "auto":
        return "auto"
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"--loss is a fraction such as 0.05, or auto, not {text!r:.60}") from None


def parse_dtype(text: str) -> tuple[Dtype, Datatype | None]:
    """A type such as 'f8', or a record such as 'i4,3f8' or 'id:LONG, position:3DOUBLE'.

    Where it uses MPI's names, whose external32 sizes may differ, the datatype comes with it.
    """
    fields, mpi_types = [], []
    for part in _BETWEEN_FIELDS.split(text.strip().removesuffix(",")):
        match = _FIELD.fullmatch(part.strip())
        if match is None:
            raise ValueError(
                f"--dtype cannot read {part.strip()!r}: it takes a type such as f8, or a record "
                "such as id:i4,position:3f8"
            )
        name, sizes, count, kind = match.groups()
        mpi_types.append(mpi_type := NAMED.get(kind.removeprefix("MPI_")))
        if mpi_type is not None and (kind := numpy_code(mpi_type)) is None:
            raise ValueError(f"--dtype names {mpi_type}, for which NumPy has no one type")
        fields.append((name, _named_type(kind), parse_shape(sizes or count or "")))
    record = np.dtype([(name or f"f{n}", *rest) for n, (name, *rest) in enumerate(fields)])
    datatype = None
    if any(mpi_types):
        sizes = [record[n].itemsize for n in range(len(fields))]
        members = [t or from_numpy(field[1]) for t, field in zip(mpi_types, fields, strict=True)]
        lengths = [math.prod(field[2]) for field in fields]
        datatype = resized(
            struct(lengths, np.cumsum([0, *sizes[:-1]]), members), 0, record.itemsize
        )
    return record[0] if len(fields) == 1 and fields[0][0] is None else record, datatype


def _named_type(name: str) -> Dtype:
    try:
        dtype = np.dtype(name)
    except TypeError:
        dtype = None
    # Types that another package has added would make a file that np.load cannot read.
    if dtype is None or dtype.isbuiltin == 2:
        raise ValueError(
            f"--dtype names an unknown type, {name!r}; one that .npy files lack, such as bfloat16, "
            "can be read as its bits, with u2 or u1"
        )
    if dtype.hasobject or dtype.kind == "T" or not dtype.itemsize:
        raise ValueError(f"--dtype needs types of a fixed size, and {name!r} has none")
    return dtype
