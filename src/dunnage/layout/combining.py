"""Moves that combine their values with those already at the destination."""

from collections.abc import Callable

from .arrays import Dtype
from .moves import Move
from .scalars import Scalar

COMBINATIONS = ("sum", "min", "max")

_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "float"}


def combining(operation: str, dtype: Dtype) -> Callable[[Move], Move]:
    """A function that makes a plain move of `dtype` values into one that combines them."""
    if operation not in COMBINATIONS:
        raise ValueError(f"op must be 'sum', 'min' or 'max', not {operation}")
    size = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
    kind = _KINDS.get(dtype.kind) if dtype.isnative and dtype.isbuiltin != 2 else None
    if kind is None or (kind == "float" and size not in (4, 8)):
        raise TypeError(
            f"{dtype} cannot be accumulated; integers, float32, float64 and their complex types "
            "can, in native byte order"
        )
    if dtype.kind == "c" and operation != "sum":
        raise TypeError(f"complex numbers have no {operation}")
    src, dst = Scalar("bits", size), Scalar(f"{operation} {kind}", size)

    def combine(move: Move) -> Move:
        item = (run._replace(length=run.src_size // size, src=src, dst=dst) for run in move.item)
        return move._replace(item=tuple(item))

    return combine
