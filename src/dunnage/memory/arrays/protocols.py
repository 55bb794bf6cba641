"""What a type checker accepts as an array or as a type of values, with no library imported."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Protocol, SupportsIndex, TypeAlias, TypeVar

from numpy.typing import DTypeLike


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> object: ...


class SupportsBuffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class SupportsArrayInterface(Protocol):
    @property
    def __array_interface__(self) -> object: ...


class SupportsCudaArrayInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> object: ...


class TorchDtype(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


Array: TypeAlias = (
    SupportsDLPack | SupportsBuffer | SupportsArrayInterface | SupportsCudaArrayInterface
)
ArrayT = TypeVar("ArrayT", bound=Array)
Ints: TypeAlias = Array | Sequence[int]
_Entry: TypeAlias = SupportsIndex | slice | EllipsisType | Ints | None
Index: TypeAlias = _Entry | tuple[_Entry, ...]
DtypeLike: TypeAlias = DTypeLike | TorchDtype
