"""The types of a ShardedArray's arguments."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from ..memory import Array

Devices: TypeAlias = str | Sequence["Devices"]
Shares: TypeAlias = Array | Sequence[float] | Sequence[Array | Sequence[float] | None]


class Sliced(Protocol):
    """An array that is reached by slicing alone, as h5py's and zarr's are."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, key: Any, /) -> object: ...
