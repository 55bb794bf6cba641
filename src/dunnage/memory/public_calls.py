"""The public calls: hiding them from torch.compile, and naming the one that is under way."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

T = TypeVar("T")

_PACKAGE = __name__.partition(".")[0]
_SPECIAL = ("__init__", "__call__", "__getitem__", "__setitem__", "__array__", "__exit__")
_COMPILER = "torch._dynamo"

_calls: set[CodeType] = set()


def public(thing: T) -> T:
    """Make a function, or each method of a class, one graph break that is never traced.

    This wraps nothing, so a call costs no more.
    """
    for function in _functions_of(thing):
        if function.__globals__.get("__name__", "").partition(".")[0] == _PACKAGE:
            vars(function).update(
                _torchdynamo_disable=True,
                _torchdynamo_disable_msg=f"Dunnage's {function.__qualname__} works on memory",
            )
            _calls.add(function.__code__)
            if _COMPILER in sys.modules:
                _run_uncompiled(function.__code__)
    return thing


def part_of(name: str) -> Callable[[T], T]:
    """`public`, for a base that holds some methods of a public class. Errors name that class."""

    def adopt(base: T) -> T:
        for function in _functions_of(base):
            function.__qualname__ = f"{name}.{function.__name__}"
        return public(base)

    return adopt


def publish(module: str) -> None:
    """`public`, for all that a module exports and has loaded."""
    names = vars(sys.modules[module])
    for name in names["__all__"]:
        public(names.get(name))


def _functions_of(thing: object) -> Iterator[FunctionType]:
    if isinstance(thing, FunctionType):
        yield thing
    elif inspect.isclass(thing):
        # A dataclass only holds its arguments, which needs no break.
        special = () if hasattr(thing, "__dataclass_fields__") else _SPECIAL
        for name, member in vars(thing).items():
            if not name.startswith("_") or name in special:
                yield from _functions_of(getattr(member, "__func__", None) or _plain(member))


def _plain(member: object) -> object:
    return member if isinstance(member, FunctionType) else None


def _run_uncompiled(code: CodeType) -> None:
    """After a break, the compiler would take up each frame that the call enters."""
    frames: Any = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


class _CompilerImport:
    """Finds no module. It only hears of the compiler's import, since we never import PyTorch."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == _COMPILER:
            for code in list(_calls):
                _run_uncompiled(code)


sys.meta_path.insert(0, _CompilerImport)


def current_call() -> str:
    """The public call that this thread is in, and where it was made."""
    name = "a call"
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == _PACKAGE:
        if frame.f_code in _calls:
            name = frame.f_code.co_qualname.removesuffix(".__init__")
        frame = frame.f_back
    place = f" (at {frame.f_code.co_filename}, line {frame.f_lineno})" if frame else ""
    return f"Dunnage's {name}{place}"
