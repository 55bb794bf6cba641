"""The two places where pandas would treat our arrays otherwise than NumPy's."""

import sys
from types import FrameType
from typing import Any

_CONSTRUCTORS = ("pandas.core.construction", "pandas.core.frame")


def would_copy(caller: FrameType) -> bool:
    """From version 3 on, it copies a NumPy array that it is built from, and so may write to it."""
    building = caller.f_globals.get("__name__") in _CONSTRUCTORS
    return building and int(sys.modules["pandas"].__version__.partition(".")[0]) >= 3


def type_tag(array: Any) -> str:
    """`_typ`. Without it, `frame[mask]` would take the mask's values for the labels 0 and 1."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") == "pandas.core.dtypes.generic":
        frame = frame.f_back
    if array.dtype != bool or not frame or frame.f_code.co_name != "is_bool_indexer":
        raise AttributeError("_typ")
    return "extension"
