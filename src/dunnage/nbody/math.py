"""Functions for use in pair functions. On plain numbers and arrays they are NumPy's."""

from ..memory import publish
from ..pairs import cos, dot, exp, floor, log, maximum, minimum, rint, rsqrt, sin, sqrt, where

__all__ = [
    "cos",
    "dot",
    "exp",
    "floor",
    "log",
    "maximum",
    "minimum",
    "rint",
    "rsqrt",
    "sin",
    "sqrt",
    "where",
]

publish(__name__, traced=True)
