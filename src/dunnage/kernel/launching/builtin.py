"""Compiled functions as CPython built-ins, which are called with no ctypes in between."""

import ctypes
from collections.abc import Callable
from functools import cache

from ..language.definition import KernelFunction
from ..targets.host import host_function

_ONE_ARGUMENT = 0x8


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
_incref = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


@cache
def _definition(function: KernelFunction) -> int:
    definition = _MethodDefinition(
        function.__name__.encode(), host_function(function), _ONE_ARGUMENT
    )
    # CPython reads the definition as it frees a function, which may be after modules are gone.
    _incref(definition)
    return ctypes.addressof(definition)


class State(int):
    """The address of a compiled function's state. `keep` holds all that the state points to."""

    keep: object


def builtin(function: KernelFunction, bound: object) -> Callable[[object], object]:
    """A Python function of one argument, which runs `function(k, bound, argument)`.

    The kernel gets both as PyObject pointers, holds the GIL, and returns a new reference.
    """
    result: Callable[[object], object] = _new_function(_definition(function), bound, None)
    return result
