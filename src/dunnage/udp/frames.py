"""The header that opens a frame, and the array that it describes. Nothing in it is evaluated."""

import json
import math
import re
import struct
import sys
from typing import Any, NamedTuple

import numpy as np

from ..layout import value_type
from ..memory import Dtype, checked_shape, to_stored

# The magic, the version, the message's byte order, the text's bytes, the sequence and the time.
_FIXED = struct.Struct(">4sBcHQd")
_MAGIC, _VERSION = b"DNFR", 1
_NATIVE = b"<" if sys.byteorder == "little" else b">"
MOST_HEADER_BYTES = _FIXED.size + 0xFFFF

_SCALAR = re.compile(r"[<>|](?:[biufcSUV][0-9]{1,9}|[mM]8(?:\[[0-9]{0,9}[A-Za-z]{1,2}\])?)")
_DEEPEST, _MOST_AXES = 16, 64


class Header(NamedTuple):
    sequence: int
    timestamp: float
    shape: tuple[int, ...]
    dtype: Dtype
    # The type of the values as they lie in the frame, and where they start.
    packed: Dtype
    start: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.packed.itemsize

    @property
    def array_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_header(sequence: int, timestamp: float, shape: tuple[int, ...], dtype: Dtype) -> bytes:
    checked_shape(shape, dtype)
    fields = {"dtype": _described(to_stored(dtype), 0), "shape": shape}
    text = json.dumps(fields, separators=(",", ":")).encode()
    # With the block's length before it, the values then start at a multiple of 16.
    text += b" " * (-(4 + _FIXED.size + len(text)) % 16)
    if _FIXED.size + len(text) > MOST_HEADER_BYTES:
        raise ValueError(f"this type takes {len(text):,} bytes to describe, and a frame has 65,535")
    return _FIXED.pack(_MAGIC, _VERSION, _NATIVE, len(text), sequence, timestamp) + text


def _described(dtype: Dtype, depth: int) -> object:
    if depth > _DEEPEST:
        raise ValueError(f"a frame's type may be nested {_DEEPEST} deep at most")
    if dtype.names is None:
        return dtype.str
    fields: Any = dtype.fields
    members = []
    for name in dtype.names:
        member, shape = dtype[name], list[int]()
        while member.subdtype is not None:
            member, shape = member.base, [*shape, *member.shape]
        members.append([name, _described(member, depth + 1), shape, fields[name][1]])
    return {"fields": members, "size": dtype.itemsize}


def read_header(data: bytes) -> Header:
    """Raises ValueError for anything but a sound header."""
    try:
        magic, version, order, length, sequence, timestamp = _FIXED.unpack_from(data)
        if (magic, version) != (_MAGIC, _VERSION) or order not in b"<>":
            raise ValueError("its start is unknown")
        fields = json.loads(data[_FIXED.size :][:length].decode())
        dtype, shape = _dtype(fields["dtype"], 0), _shape(fields["shape"])
        if math.prod(size or 1 for size in shape) * max(dtype.itemsize, 1) >= 1 << 62:
            raise ValueError("its shape is too large")
        # A frame whose array cannot be made would stay at the head of the queue for good.
        checked_shape(shape, dtype)
        packed = value_type(dtype) if order == _NATIVE else value_type(dtype).newbyteorder()
    except (struct.error, KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"this is no frame's header: {error}") from None
    return Header(sequence, timestamp, shape, dtype, packed, _FIXED.size + length)


def _shape(sizes: Any) -> tuple[int, ...]:
    if type(sizes) is not list or len(sizes) > _MOST_AXES:
        raise ValueError("a shape is a short list")
    if not all(type(size) is int and 0 <= size < 1 << 62 for size in sizes):
        raise ValueError("a shape lists sizes")
    return tuple(sizes)


def _dtype(described: Any, depth: int) -> Dtype:
    if type(described) is str and _SCALAR.fullmatch(described):
        return np.dtype(described)
    if type(described) is not dict or depth > _DEEPEST:
        raise ValueError("its type is unknown")
    record: Any = {"names": [], "formats": [], "offsets": [], "itemsize": described["size"]}
    for name, member, shape, offset in described["fields"]:
        record["names"].append(name)
        member, sizes = _dtype(member, depth + 1), _shape(shape)
        record["formats"].append((member, sizes) if sizes else member)
        record["offsets"].append(offset)
    dtype: Dtype = np.dtype(record)
    return dtype
