"""The public objects: their names, hiding them from torch.compile, and the call under way."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from traceback import walk_stack
from types import CodeType, FrameType, FunctionType
from typing import Any, NoReturn, TypeVar

from .torch_internals import never_compile

T = TypeVar("T")

_PACKAGE = __name__.partition(".")[0]
_SPECIAL = ("__init__", "__call__", "__getitem__", "__setitem__", "__array__", "__exit__")
_COMPILER = "torch._dynamo"
# Frames of these packages may lie between one of our calls and the user's line.
_LIBRARY_PACKAGES = (
    _PACKAGE,
    "contextlib",
    "torch",
    "jax",
    "numpy",
    "scipy",
    "matplotlib",
    "pandas",
    "h5py",
)
_SUPPORTED = {"torch": ("PyTorch", "2.11 to 2.16"), "jax": ("JAX", "0.10 to 0.12")}

# Each public call's name, by its code; and those that torch.compile must not trace.
_calls: dict[tuple[str, int], str] = {}
_untraced: set[CodeType] = set()
_published: set[int] = set()


class _Functions(list[FunctionType]):
    """The public calls that compilers do not trace. `on_new` tells a profile of later imports."""

    on_new: Callable[[FunctionType], object] | None = None


public_functions = _Functions()


def public(thing: T) -> T:
    """Make a function, or each method of a class, one graph break that is never traced.

    This wraps nothing, so a call costs no more.
    """
    for function in _functions_of(thing):
        if function.__globals__.get("__name__", "").partition(".")[0] == _PACKAGE:
            if function in public_functions:
                continue
            vars(function).update(
                _torchdynamo_disable=True,
                _torchdynamo_disable_msg=f"Dunnage's {function.__qualname__} works on memory",
            )
            _calls[_place(function.__code__)] = function.__qualname__.removesuffix(".__init__")
            hide_from_compiler(function.__code__)
            public_functions.append(function)
            if public_functions.on_new:
                public_functions.on_new(function)
    return thing


def hide_from_compiler(code: CodeType) -> None:
    _untraced.add(code)
    if _COMPILER in sys.modules:
        never_compile(code)


def part_of(name: str) -> Callable[[T], T]:
    """`public`, for a base that holds some methods of a public class. Errors name that class."""

    def adopt(base: T) -> T:
        for function in _functions_of(base):
            function.__qualname__ = f"{name}.{function.__name__}"
        return public(base)

    return adopt


def publish(module: str, *, traced: bool = False) -> None:
    """Make all that a module exports `public`, unless compilers are to trace it.

    Pickles and tracebacks then name that module, and not the file in which a thing now lies.
    """
    names = vars(sys.modules[module])
    for thing in map(names.get, names["__all__"]):
        ours = isinstance(thing, (type, FunctionType)) and thing.__module__.startswith(_PACKAGE)
        if ours and id(thing) not in _published:
            _published.add(id(thing))
            thing.__module__ = module
            for function in _functions_of(thing):
                function.__module__ = module
        if traced:
            prefix = module.partition(".")[2]
            _calls.update(
                {_place(f.__code__): f"{prefix}.{f.__name__}" for f in _functions_of(thing)}
            )
        else:
            public(thing)


def unsupported(framework: str, cause: object) -> RuntimeError:
    name, versions = _SUPPORTED[framework]
    return RuntimeError(
        f"dunnage.{framework} works with {name} {versions}, but not with {name} "
        f"{sys.modules[framework].__version__}: {cause}"
    )


def refusing(framework: str, cause: Exception) -> Callable[..., Any]:
    """A stand-in for each of our functions, if the framework lacks a part that they need."""

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise unsupported(framework, cause) from cause

    return refuse


def _place(code: CodeType) -> tuple[str, int]:
    """Code that the compiler has rewritten may not be hashable."""
    return code.co_filename, code.co_firstlineno


def _functions_of(thing: object) -> Iterator[FunctionType]:
    if isinstance(thing, FunctionType):
        yield thing
    elif inspect.isclass(thing):
        # A dataclass only holds its arguments, which needs no graph break.
        special = () if hasattr(thing, "__dataclass_fields__") else _SPECIAL
        for name, member in vars(thing).items():
            if not name.startswith("_") or name in special:
                yield from _functions_of(getattr(member, "__func__", None) or _plain(member))


def _plain(member: object) -> object:
    return member if isinstance(member, FunctionType) else None


class _CompilerImportHook:
    """Finds no module. It only notices when the compiler is imported, which we never do here."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == _COMPILER:
            # Whatever goes wrong here, it must not fail another library's import.
            with suppress(Exception):
                for code in list(_untraced):
                    never_compile(code)


sys.meta_path.insert(0, _CompilerImportHook)


def users_frame(inner: FrameType) -> tuple[str, FrameType | None]:
    """The name of the outermost public call around a frame, if any, and the frame that made it."""
    name = ""
    for frame, _ in walk_stack(inner):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARY_PACKAGES:
            return name, frame
        name = _calls.get(_place(frame.f_code), name)
    return name, None


def current_call() -> str:
    """The public call that this thread is in, and where it was made."""
    name, frame = users_frame(sys._getframe())
    place = f" (at {frame.f_code.co_filename}, line {frame.f_lineno})" if frame else ""
    return f"Dunnage's {name or 'call'}{place}"
