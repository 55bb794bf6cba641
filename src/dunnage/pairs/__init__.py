"""Sums over pairs: tracing a function of two bodies, and running it on tiles or on cells."""

from .functions import Constant, NearFunction, PairFunction, pairwise
from .marshalling import check_real, converting, move_in, moving_out
from .math import (
    PairValue,
    cos,
    dot,
    exp,
    floor,
    log,
    maximum,
    minimum,
    rint,
    rsqrt,
    sin,
    sqrt,
    where,
)
from .problems import GRADIENT, ONCE, TANGENT, VALUE, solve
from .recipes import SumRecipe, matrix_of, number_of, recipe_for, sets_of, taken_apart
from .reducing import Reduction, report
from .rows import WAITING, Rows, new_rows, real_type
from .sets import BODY_FIELDS, BodiesLike, BodySet
from .tiles.summing import Summing
from .tracing.programs import Pair, Program
from .tracing.traces import Fields, trace

__all__ = [
    "BODY_FIELDS",
    "GRADIENT",
    "ONCE",
    "TANGENT",
    "VALUE",
    "WAITING",
    "BodiesLike",
    "BodySet",
    "Constant",
    "Fields",
    "NearFunction",
    "Pair",
    "PairFunction",
    "PairValue",
    "Program",
    "Reduction",
    "Rows",
    "SumRecipe",
    "Summing",
    "check_real",
    "converting",
    "cos",
    "dot",
    "exp",
    "floor",
    "log",
    "matrix_of",
    "maximum",
    "minimum",
    "move_in",
    "moving_out",
    "new_rows",
    "number_of",
    "pairwise",
    "real_type",
    "recipe_for",
    "report",
    "rint",
    "rsqrt",
    "sets_of",
    "sin",
    "solve",
    "sqrt",
    "taken_apart",
    "trace",
    "where",
]
