"""Moves that combine their values with those already at the destination."""

from collections.abc import Callable

import numpy as np

from .arrays import Dtype
from .moves import Move
from .scalars import Scalar

COMBINATIONS = ("sum", "min", "max")

_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "float"}
_BFLOAT16_BITS = np.dtype([("bfloat16", "u2")])


def combined_scalar(operation: str, dtype: Dtype) -> tuple[str, int]:
    """The kind and the size of the numbers that are combined. Raises if they cannot be."""
    if operation not in COMBINATIONS:
        raise ValueError(f"op must be 'sum', 'min' or 'max', not {operation}")
    size = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
    kind = _KINDS.get(dtype.kind) if dtype.isnative and dtype.isbuiltin != 2 else None
    # Without ml_dtypes, a record of its bits stands in for bfloat16.
    kind = "bfloat" if dtype.name == "bfloat16" or dtype == _BFLOAT16_BITS else kind
    if kind is None or (kind == "float" and size > 8):
        raise TypeError(
            f"{dtype} cannot be accumulated; integers, float16, bfloat16, float32, float64, "
            "complex64 and complex128 can, in native byte order"
        )
    if dtype.kind == "c" and operation != "sum":
        raise TypeError(f"complex numbers have no {operation}")
    return kind, size


def combining(operation: str, dtype: Dtype) -> Callable[[Move], Move]:
    """A function that makes a plain move of `dtype` values into one that combines them."""
    kind, size = combined_scalar(operation, dtype)
    src, dst = Scalar("bits", size), Scalar(f"{operation} {kind}", size)

    def combine(move: Move) -> Move:
        item = (run._replace(length=run.src_size // size, src=src, dst=dst) for run in move.item)
        return move._replace(item=tuple(item))

    return combine
