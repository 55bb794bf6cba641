"""NumPy's random generators, which give NumPy's numbers in our arrays."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ..recording.settings import settings
from .dispatch import by_numpy
from .draws import drawn
from .fallback import arrays_in, in_numpy
from .small_calls import quick


def for_global_state(method: Any) -> Callable[..., Any]:
    """For a function such as `np.random.rand`, which is a method of NumPy's own generator."""
    usual = by_numpy(method)

    def draw(*args: Any, **kwargs: Any) -> Any:
        result = drawn(method, args, kwargs) if settings.tape.split else None
        return usual(*args, **kwargs) if result is None else result

    return draw


def _drawing(name: str, method: Any) -> Callable[..., Any]:
    usual = quick(method, lambda *args, **kwargs: in_numpy(method, args, kwargs), may_keep=True)

    def draw(self: Any, *args: Any, **kwargs: Any) -> Any:
        # NumPy's methods call each other and need plain arrays, as do libraries such as SciPy.
        function = getattr(self._plain, name)
        caller = sys._getframe(1)
        by_library = caller.f_globals.get("np") is np and "-packages" in caller.f_code.co_filename
        if not (args or kwargs) or (by_library and not arrays_in(args, kwargs)):
            return function(*args, **kwargs)
        result = drawn(function, args, kwargs) if settings.tape.split else None
        return usual(self._plain, *args, **kwargs) if result is None else result

    draw.__name__, draw.__doc__ = name, method.__doc__
    return draw


def _subclass(plain: Any, bits: str) -> type:
    def start(self: Any, *args: Any, **kwargs: Any) -> None:
        plain.__init__(self, *args, **kwargs)
        self._plain = plain(getattr(self, bits))

    def restore(self: Any, state: Any) -> None:
        self._plain = state
        plain.__init__(self, getattr(state, bits))

    methods = {
        name: _drawing(name, method)
        for name, method in vars(plain).items()
        if name[0] != "_" and name != "spawn" and callable(method)
    }
    members = {
        "__init__": start,
        "__reduce__": lambda self: (type(self), (getattr(self, bits),), self._plain),
        "__setstate__": restore,
        "__module__": __name__.replace(".namespace", ""),
        "__doc__": plain.__doc__,
    }
    return type(plain.__name__, (plain,), methods | members)


GENERATORS: dict[type, Any] = {
    np.random.Generator: _subclass(np.random.Generator, "bit_generator"),
    np.random.RandomState: _subclass(np.random.RandomState, "_bit_generator"),
}


def default_rng(seed: Any = None) -> Any:
    """NumPy's generator for that seed, which gives our arrays."""
    ours = GENERATORS[np.random.Generator]
    return (
        seed if type(seed) is ours else ours(in_numpy(np.random.default_rng, (seed,)).bit_generator)
    )
