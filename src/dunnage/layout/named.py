"""MPI's named types, as they are on this machine."""

import ctypes

import numpy as np

from .datatype import Datatype, Recipe, define
from .scalars import Basic, boolean, long_double, narrowed, plain
from .typemaps import Blocks, Leaf


def _named(name: str, code: str, basic: Basic | None = None) -> Datatype:
    """`code` is NumPy's kind and size. By default, external32 changes only the byte order."""
    parts = 2 if code[0] in "cG" else 1
    return define(Recipe(name), Leaf(basic or plain(int(code[1:]) // parts), parts, code))


def _pair(name: str, first: Datatype, second: Datatype) -> Datatype:
    offsets = np.array([0, max(first.size, second.size)])
    return define(Recipe(name), Blocks(np.array([1, 1]), offsets, [first, second], np.arange(2)))


_LONG, _WCHAR = ctypes.sizeof(ctypes.c_long), ctypes.sizeof(ctypes.c_wchar)

PACKED = _named("PACKED", "u1")
BYTE = _named("BYTE", "u1")
CHAR = _named("CHAR", "S1")
SIGNED_CHAR = _named("SIGNED_CHAR", "i1")
UNSIGNED_CHAR = _named("UNSIGNED_CHAR", "u1")
SHORT = _named("SHORT", "i2")
UNSIGNED_SHORT = _named("UNSIGNED_SHORT", "u2")
INT = _named("INT", "i4")
UNSIGNED = _named("UNSIGNED", "u4")
LONG = _named("LONG", f"i{_LONG}", narrowed(_LONG, 4, signed=True))
UNSIGNED_LONG = _named("UNSIGNED_LONG", f"u{_LONG}", narrowed(_LONG, 4, signed=False))
LONG_LONG_INT = _named("LONG_LONG_INT", "i8")
UNSIGNED_LONG_LONG = _named("UNSIGNED_LONG_LONG", "u8")
INT8_T = _named("INT8_T", "i1")
INT16_T = _named("INT16_T", "i2")
INT32_T = _named("INT32_T", "i4")
INT64_T = _named("INT64_T", "i8")
UINT8_T = _named("UINT8_T", "u1")
UINT16_T = _named("UINT16_T", "u2")
UINT32_T = _named("UINT32_T", "u4")
UINT64_T = _named("UINT64_T", "u8")
AINT = _named("AINT", "i8")
COUNT = _named("COUNT", "i8")
OFFSET = _named("OFFSET", "i8")
WCHAR = _named("WCHAR", "U1", narrowed(_WCHAR, 2, signed=False))
C_BOOL = _named("C_BOOL", "b1", boolean(1))
CXX_BOOL = _named("CXX_BOOL", "b1", boolean(1))
FLOAT = _named("FLOAT", "f4")
DOUBLE = _named("DOUBLE", "f8")
LONG_DOUBLE = _named("LONG_DOUBLE", "g", long_double())
FLOAT16_T = _named("FLOAT16_T", "f2")
BFLOAT16_T = _named("BFLOAT16_T", "bfloat16", plain(2))
C_FLOAT_COMPLEX = _named("C_FLOAT_COMPLEX", "c8")
C_DOUBLE_COMPLEX = _named("C_DOUBLE_COMPLEX", "c16")
C_LONG_DOUBLE_COMPLEX = _named("C_LONG_DOUBLE_COMPLEX", "G", long_double())
CXX_FLOAT_COMPLEX = _named("CXX_FLOAT_COMPLEX", "c8")
CXX_DOUBLE_COMPLEX = _named("CXX_DOUBLE_COMPLEX", "c16")
CXX_LONG_DOUBLE_COMPLEX = _named("CXX_LONG_DOUBLE_COMPLEX", "G", long_double())

# Fortran's, with the sizes that its usual compilers give them.
CHARACTER = _named("CHARACTER", "S1")
LOGICAL = _named("LOGICAL", "i4", boolean(4))
INTEGER = _named("INTEGER", "i4")
REAL = _named("REAL", "f4")
DOUBLE_PRECISION = _named("DOUBLE_PRECISION", "f8")
COMPLEX = _named("COMPLEX", "c8")
DOUBLE_COMPLEX = _named("DOUBLE_COMPLEX", "c16")
LOGICAL1 = _named("LOGICAL1", "i1", boolean(1))
LOGICAL2 = _named("LOGICAL2", "i2", boolean(2))
LOGICAL4 = _named("LOGICAL4", "i4", boolean(4))
LOGICAL8 = _named("LOGICAL8", "i8", boolean(8))
LOGICAL16 = _named("LOGICAL16", "i16", boolean(16))
INTEGER1 = _named("INTEGER1", "i1")
INTEGER2 = _named("INTEGER2", "i2")
INTEGER4 = _named("INTEGER4", "i4")
INTEGER8 = _named("INTEGER8", "i8")
INTEGER16 = _named("INTEGER16", "i16")
REAL2 = _named("REAL2", "f2")
REAL4 = _named("REAL4", "f4")
REAL8 = _named("REAL8", "f8")
REAL16 = _named("REAL16", "f16")
COMPLEX4 = _named("COMPLEX4", "c4")
COMPLEX8 = _named("COMPLEX8", "c8")
COMPLEX16 = _named("COMPLEX16", "c16")
COMPLEX32 = _named("COMPLEX32", "c32")

FLOAT_INT = _pair("FLOAT_INT", FLOAT, INT)
DOUBLE_INT = _pair("DOUBLE_INT", DOUBLE, INT)
LONG_INT = _pair("LONG_INT", LONG, INT)
SHORT_INT = _pair("SHORT_INT", SHORT, INT)
LONG_DOUBLE_INT = _pair("LONG_DOUBLE_INT", LONG_DOUBLE, INT)
TWOINT = _pair("TWOINT", INT, INT)
TWOINTEGER = _pair("TWOINTEGER", INTEGER, INTEGER)
TWOREAL = _pair("TWOREAL", REAL, REAL)
TWODOUBLE_PRECISION = _pair("TWODOUBLE_PRECISION", DOUBLE_PRECISION, DOUBLE_PRECISION)

# Other names that the standard or mpi4py has for the same types.
LONG_LONG = LONG_LONG_INT
C_COMPLEX = C_FLOAT_COMPLEX
INT_INT = TWOINT

NAMED = {name: value for name, value in dict(globals()).items() if isinstance(value, Datatype)}


def numpy_code(named: Datatype) -> str | None:
    """NumPy's name for a named type's values, if it has one."""
    code = named._map.code if isinstance(named._map, Leaf) else None
    # NumPy's own f16 and c32 are long doubles, which need not be IEEE's binary128.
    return None if code in ("i16", "f16", "c4", "c32") else code
