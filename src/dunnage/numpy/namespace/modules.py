"""Every public name of NumPy and of its modules, as `dunnage.numpy` has it."""

import importlib
import inspect
import sys
from collections.abc import Callable
from functools import update_wrapper
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np

from ..recording.arrays import ndarray
from .dispatch import IMPLEMENTATIONS, by_numpy, rebound
from .fallback import in_numpy
from .random import GENERATORS, default_rng, for_global_state
from .rebinding import is_numpys

PACKAGE = __name__.removesuffix(".namespace.modules")
_PREFIX = PACKAGE.removesuffix("numpy")

# These take our arrays as they are, or take no arrays, so they need no wrapper.
_UNCHANGED = (np.isscalar, np.iterable, np.isdtype, np.broadcast_shapes)
_functions: dict[Any, Any] = {}


class _Indexed:
    """`np.mgrid` and its like."""

    def __init__(self, original: Any, getitem: Callable[..., Any]) -> None:
        self._original, self._getitem = original, getitem

    def __getitem__(self, key: Any) -> Any:
        return self._getitem(self._original, key)


def _grid(original: Any, key: Any) -> Any:
    return rebound(type(original).__getitem__)(original, key)


def _joined(original: Any, key: Any) -> Any:
    return in_numpy(original.__getitem__, (key,))


_SPECIAL = {
    id(np.ndarray): ndarray,
    id(np.random.default_rng): default_rng,
    **{id(plain): ours for plain, ours in GENERATORS.items()},
    **{id(each): _Indexed(each, _grid) for each in (np.mgrid, np.ogrid)},
    **{id(each): _Indexed(each, _joined) for each in (np.r_, np.c_)},
    # These classes keep their arrays, and may write to them.
    **{id(each): by_numpy(each) for each in (np.nditer, np.ndenumerate)},
}


def exported(value: Any) -> Any:
    """Our version of one of NumPy's objects.

    Its types, constants and ufuncs are used as they are.
    """
    if isinstance(value, ModuleType):
        return importlib.import_module(_PREFIX + value.__name__) if is_numpys(value) else value
    if id(value) in _SPECIAL:
        return _SPECIAL[id(value)]
    function = inspect.isroutine(value) or hasattr(type(value), "_implementation")
    if not function or any(value is each for each in _UNCHANGED):
        return value
    if value not in _functions:
        draws = type(getattr(value, "__self__", None)) is np.random.RandomState
        own = IMPLEMENTATIONS.get(value) or (for_global_state if draws else by_numpy)(value)
        ours = update_wrapper(own, value, updated=())
        # So that a pickle finds it here.
        ours.__module__ = _PREFIX + (ours.__module__ if is_numpys(ours) else "numpy")
        _functions[value] = ours
    return _functions[value]


def mirror(module: ModuleType, original: ModuleType) -> None:
    """Give a module all names of a NumPy module. Each is looked up on first use."""

    def attribute(name: str) -> Any:
        setattr(module, name, value := exported(getattr(original, name)))
        return value

    vars(module).update(
        __getattr__=attribute,
        __dir__=lambda: sorted({*dir(original), *getattr(module, "__all__", ())}),
    )


class Submodules:
    """An import hook for `dunnage.numpy.fft` and NumPy's other submodules."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        original = name.removeprefix(_PREFIX)
        if not name.startswith(f"{PACKAGE}.") or not _exists(original):
            return None
        return ModuleSpec(name, cls, is_package=True)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        original = importlib.import_module(module.__name__.removeprefix(_PREFIX))
        module.__doc__ = original.__doc__
        mirror(module, original)


def _exists(name: str) -> bool:
    try:
        return name in sys.modules or find_spec(name) is not None
    except ModuleNotFoundError:
        return False
