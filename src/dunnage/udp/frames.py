"""The header that opens a frame, and the arrays that it describes. Nothing in it is evaluated."""

import json
import math
import re
import struct
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..layout import value_type
from ..memory import Dtype, checked_shape, to_stored

# The magic, the version, the message's byte order, the text's bytes, the sequence and the time.
_FIXED = struct.Struct(">4sBcHQd")
_MAGIC = b"DNFR"
_NATIVE = b"<" if sys.byteorder == "little" else b">"
MOST_HEADER_BYTES = _FIXED.size + 0xFFFF

_SCALAR = re.compile(r"[<>|](?:[biufcSUV][0-9]{1,9}|[mM]8(?:\[[0-9]{0,9}[A-Za-z]{1,2}\])?)")
_DEEPEST, _MOST_AXES, _MOST_ARRAYS, _LONGEST_NAME = 16, 64, 256, 255


Json: TypeAlias = (
    int | float | str | np.number[Any] | np.bool_ | Sequence["Json"] | Mapping[str, "Json"] | None
)
Described = tuple[tuple[int, ...], Dtype]


class Item(NamedTuple):
    """One array. `packed` is the type of its values as they lie in the frame."""

    shape: tuple[int, ...]
    dtype: Dtype
    packed: Dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.packed.itemsize


class FrameHeader(NamedTuple):
    """The arrays' values follow one another from `start` on. A single array has no `names`."""

    sequence: int
    timestamp: float
    items: list[Item]
    start: int
    names: list[str] | None = None
    # Kept as JSON text, since Python's objects would take fifty times the memory in the queue.
    meta: str | None = None

    @property
    def nbytes(self) -> int:
        return sum(item.nbytes for item in self.items)

    @property
    def array_bytes(self) -> int:
        return sum(math.prod(item.shape) * item.dtype.itemsize for item in self.items)


def write_header(
    sequence: int,
    timestamp: float,
    arrays: Sequence[Described],
    names: list[Any] | None = None,
    meta: Json = None,
) -> bytes:
    listed = [
        {"dtype": _described(to_stored(dtype), 0), "shape": checked_shape(shape, dtype)[0]}
        for shape, dtype in arrays
    ]
    fields: dict[str, object] = (
        {**listed[0]} if names is None else {"names": _names(names), "arrays": listed}
    )
    if meta is not None:
        fields["meta"] = _json(meta, 0)
    text = json.dumps(fields, separators=(",", ":")).encode()
    # With the block's length before it, the values then start at a multiple of 16.
    text += b" " * (-(4 + _FIXED.size + len(text)) % 16)
    if _FIXED.size + len(text) > MOST_HEADER_BYTES:
        raise ValueError(
            f"types, names and meta take {len(text):,} bytes to describe, and a frame has 65,535"
        )
    version = 1 if names is None and meta is None else 2
    return _FIXED.pack(_MAGIC, version, _NATIVE, len(text), sequence, timestamp) + text


def _names(names: Any) -> list[str]:
    if type(names) is not list or len(names) > _MOST_ARRAYS:
        raise ValueError(f"a frame may have {_MOST_ARRAYS} arrays at most")
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"an array's name must be text, not {name!r:.60}")
        if not 0 < len(name) <= _LONGEST_NAME:
            raise ValueError(
                f"an array's name has 1 to {_LONGEST_NAME} characters, not {len(name):,}"
            )
    if len(set(names)) < len(names):
        raise ValueError("two arrays have one name")
    return names


def _json(value: Any, depth: int) -> Json:
    """The value in Python's plain types, if JSON can hold it as it is."""
    value = value.item() if isinstance(value, (np.number, np.bool_)) else value
    if depth > _DEEPEST:
        raise ValueError(f"meta may be nested {_DEEPEST} deep at most")
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _json(each, depth + 1) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_json(each, depth + 1) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"meta is JSON, which has no {value}")
    if value is None or isinstance(value, (str, int, float)):
        return value
    raise TypeError(
        f"meta holds numbers, text, None, lists, and dicts with text for keys, not {value!r:.60}"
    )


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


def read_header(data: bytes) -> FrameHeader:
    """Raises ValueError if the header is not valid."""
    try:
        magic, version, order, length, sequence, timestamp = _FIXED.unpack_from(data)
        if magic != _MAGIC or version not in (1, 2) or order not in b"<>":
            raise ValueError("its start is unknown")
        fields = json.loads(data[_FIXED.size :][:length].decode())
        names = _names(fields["names"]) if version == 2 and "names" in fields else None
        listed = [fields] if names is None else fields["arrays"]
        if names is not None and (type(listed) is not list or len(listed) != len(names)):
            raise ValueError("its names are not those of its arrays")
        items = [_item(each, order) for each in listed]
        meta = json.dumps(_json(fields.get("meta"), 0)) if version == 2 else None
    except (struct.error, KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"this is no frame's header: {error}") from None
    return FrameHeader(sequence, timestamp, items, _FIXED.size + length, names, meta)


def _item(fields: Any, order: bytes) -> Item:
    dtype, shape = _dtype(fields["dtype"], 0), _shape(fields["shape"])
    if math.prod(size or 1 for size in shape) * max(dtype.itemsize, 1) >= 1 << 62:
        raise ValueError("its shape is too large")
    # A frame whose array cannot be made would stay at the head of the queue for good.
    checked_shape(shape, dtype)
    return Item(
        shape, dtype, value_type(dtype) if order == _NATIVE else value_type(dtype).newbyteorder()
    )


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
