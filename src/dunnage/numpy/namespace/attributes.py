"""The objects behind an array's `flags`, `flat` and `blocks`."""

import operator
from typing import Any, NamedTuple

import numpy as np

from ..forms import form_of
from ..ranks.blocks import distribution_of
from ..recording.arrays import ndarray
from .fallback import in_numpy


class Block(NamedTuple):
    """A part of an array, and where it lies."""

    rank: int
    device: str
    slices: tuple[slice, ...]


def blocks(array: ndarray) -> tuple[Block, ...]:
    """A view whose points on a device are no box gives the blocks that a copy would have."""
    tape, shape = array._storage.tape, array.shape
    if not tape.split:
        return (Block(0, tape.device, tuple(slice(0, n) for n in shape)),)
    own = distribution_of(array) or tape.usual_distribution(shape)
    devices, boxes = tape.devices, map(own.box, range(len(own.owners)))
    return tuple(
        Block(tape.parts.rank_of(part), devices[part], tuple(slice(b.start, b.stop) for b in box))
        for part, box in zip(own.owners, boxes, strict=True)
    )


def setflags(array: ndarray, write: Any = None, align: Any = None, uic: Any = None) -> None:
    form = array._form
    if form is None:
        array._plain.setflags(write, align, uic)
    elif write is not None:
        owner = array._storage.form if array._base is None else array._base.flags
        if write and not owner.writeable:
            raise ValueError("cannot set WRITEABLE flag to True of this array")
        array._form = form_of(form.shape, form.strides, form.dtype, bool(write))


class Flags:
    """NumPy's flags, of which a program may change `writeable`."""

    def __init__(self, array: ndarray) -> None:
        vars(self).update(_array=array)

    def __getattr__(self, name: str) -> Any:
        array = self._array
        return (
            array._base is None
            if name == "owndata"
            else getattr(array._form.stand_in().flags, name)
        )

    def __getitem__(self, key: str) -> Any:
        return self.owndata if key in ("O", "OWNDATA") else self._array._form.stand_in().flags[key]

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "writeable":
            raise AttributeError(f"the flag {name} cannot be set")
        setflags(self._array, value)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, {"W": "writeable"}.get(key, key.lower()), value)

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __repr__(self) -> str:
        text = repr(self._array._form.stand_in().flags)
        return text.replace("OWNDATA : False", f"OWNDATA : {self.owndata}")


class Flat:
    """NumPy's `flatiter`."""

    def __init__(self, array: ndarray) -> None:
        self.base, self.index = array, 0

    @property
    def coords(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.index, self.base.shape)))

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> "Flat":
        return self

    def __next__(self) -> Any:
        if self.index == len(self):
            raise StopIteration
        self.index += 1
        return self[self.index - 1]

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int and 0 <= key < len(self):
            return self.base[np.unravel_index(key, self.base.shape)]
        return self.base.ravel()[key].copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.base.flags.c_contiguous and np.isscalar(value):
            self.base.reshape(-1)[key] = value
        else:
            in_numpy(_set_flat, (self.base, key, value), name="flat")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.base.ravel().__array__(dtype, copy)

    def copy(self) -> Any:
        return self.base.flatten()


def _set_flat(plain: Any, key: Any, value: Any) -> None:
    plain.flat[key] = value


def _comparing(name: str) -> Any:
    return lambda flat, other: getattr(operator, name)(flat.base.ravel(), other)


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Flat, f"__{_name}__", _comparing(_name))
