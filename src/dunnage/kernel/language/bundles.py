"""Named arrays that compiled code reaches through one pointer."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .kernels import Kernel, Pointer
from .types import Type, i64


class Bundle:
    """The names and types of some arrays."""

    def __init__(self, **types: Type) -> None:
        self.types = types

    def open(self, k: Kernel, table: Pointer) -> Any:
        """Within a kernel: an object with a pointer for each name."""
        table = table.of(i64)
        named = {name: k.pointer(table[n], t) for n, (name, t) in enumerate(self.types.items())}
        return SimpleNamespace(**named)


class Arrays:
    """A bundle's arrays, as attributes. Pass an array for each, or a length to get zeros."""

    def __init__(self, bundle: Bundle, **contents: NDArray[Any] | int) -> None:
        self._types = bundle.types
        self._table = np.zeros(len(bundle.types), np.int64)
        self.address: int = self._table.ctypes.data
        for name in bundle.types:
            self.put(name, contents[name])

    def put(self, name: str, content: NDArray[Any] | int) -> None:
        dtype = np.dtype(repr(self._types[name]))
        array = np.zeros(content, dtype) if isinstance(content, int) else content
        assert array.dtype == dtype, name
        assert array.flags.c_contiguous, name
        vars(self)[name] = array
        self._table[list(self._types).index(name)] = array.ctypes.data

    def __getattr__(self, name: str) -> NDArray[Any]:
        # Only here to tell a type checker what the attributes are.
        raise AttributeError(name)
