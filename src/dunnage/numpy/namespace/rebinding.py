"""NumPy's own Python functions, run on our arrays.

Many are plain array programs: `gradient` is slices and arithmetic, and `stack` calls `concatenate`.
Given our functions in place of those that they call, they are fused like any program, and keep
NumPy's arguments, errors and order of operations.
"""

import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any


def is_numpys(thing: object) -> bool:
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return isinstance(name, str) and name.partition(".")[0] == "numpy"


class Rebinding:
    """`counterparts` maps the `id` of each NumPy object to our replacement for it."""

    def __init__(self, counterparts: dict[int, Any]) -> None:
        self._counterparts = counterparts
        self._globals: dict[str, dict[str, Any]] = {}

    def function(self, original: Any) -> Callable[..., Any]:
        source = inspect.unwrap(original)
        name = source.__globals__["__name__"]
        if name not in self._globals:
            self._globals[name] = own = dict(source.__globals__)
            own.update({key: self.seen(value) for key, value in own.items()})
        parts = (source.__name__, source.__defaults__, source.__closure__)
        function = FunctionType(source.__code__, self._globals[name], *parts)
        function.__kwdefaults__ = source.__kwdefaults__
        return function

    def seen(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return _Module(value, self) if is_numpys(value) else value
        if id(value) in self._counterparts:
            return self._counterparts[id(value)]
        helper = type(value) is FunctionType and is_numpys(value) and value.__name__[0] == "_"
        return self.function(value) if helper and not hasattr(value, "__wrapped__") else value


class _Module:
    def __init__(self, module: ModuleType, rebinding: Rebinding) -> None:
        self.__parts = module, rebinding

    def __getattr__(self, name: str) -> Any:
        module, rebinding = self.__parts
        setattr(self, name, value := rebinding.seen(getattr(module, name)))
        return value
