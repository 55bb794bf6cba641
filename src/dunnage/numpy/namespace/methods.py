"""The array's attributes and methods, and the two protocols by which NumPy hands us its calls."""

import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, GenericAlias
from typing import Any

import numpy as np
from numpy._core import _methods

from ...memory import array_makers, view_readers
from ..recording.arrays import WHOLE, ndarray, viewed, with_form
from ..recording.settings import HOST
from ..recording.transfers import adopted, element, readable
from . import conversions, functions, indexing, libraries, protocols, shapes
from .attributes import Flags, Flat, blocks, setflags
from .dispatch import IMPLEMENTATIONS, by_numpy, or_numpy, rebound
from .fallback import arrays_in, gathered, in_numpy, lent, move_to_host, replaced
from .modules import exported
from .operators import array_ufunc, operators
from .small_calls import quick

Method = Callable[..., Any]


def _become(array: ndarray, other: Any) -> None:
    if type(other) is not ndarray:
        raise TypeError("an array of this type stays with NumPy, so make a view with that type")
    array._plain, array._form, array._storage = other._plain, other._form, other._storage
    array._offset = getattr(other, "_offset", 0)


def _reshaped_in_place(array: ndarray, shape: Any) -> Any:
    np.broadcast_to(np.empty((), "V0"), array.shape).reshape(shape)
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        text = "Incompatible shape for in-place modification. Use `.reshape()` to make a copy"
        raise AttributeError(f"{text} with the desired shape.") from None


def _geometry(name: str) -> property:
    plain, placed = operator.attrgetter(f"_plain.{name}"), operator.attrgetter(f"_form.{name}")

    def change(array: ndarray, value: Any) -> None:
        if array._form is None:
            setattr(array._plain, name, value)
        elif name == "shape":
            _become(array, _reshaped_in_place(array, value))
        else:
            _become(array, viewed(array, lambda like: setattr(like, name, value) or like))  # type: ignore[func-returns-value]

    return property(lambda array: (plain if array._form is None else placed)(array), change)


def _resize(array: ndarray, *shape: Any, refcheck: bool = True) -> None:
    if array._storage is WHOLE:
        return array._plain.resize(*shape, refcheck=refcheck)  # type: ignore[no-any-return]
    plain = gathered(array, "resize")
    plain.resize(*shape, refcheck=False)
    if plain.size == array.size:
        return _become(array, array.reshape(plain.shape, order="A", copy=False))
    if array._base is not None:
        raise ValueError("cannot resize this array: it does not own its data")
    storage, probe = array._storage, object()
    storage.tape.flush()
    if refcheck and sys.getrefcount(storage) > sys.getrefcount(probe) + 1:
        raise ValueError("cannot resize an array that references or is referenced by another array")
    return _become(array, adopted(plain, storage.tape))


def _complex_part(function: Method) -> property:
    def assign(array: ndarray, value: Any) -> None:
        if function is shapes.imag and array.dtype.kind != "c":
            raise TypeError("array does not have imaginary part to set")
        function(array)[...] = value

    return property(function, assign)


def _ctypes(array: ndarray) -> Any:
    """There is no telling when a raw address is last used, so the loan never ends."""
    move_to_host(array._storage, "ctypes")
    plain = lent(array)
    if array._storage.loans is not None:
        array._storage.loans.add(_ctypes)
    return plain.ctypes


def _delete(array: ndarray, key: Any) -> None:
    raise ValueError("cannot delete array elements")


def _view(array: ndarray, *args: Any, **kwargs: Any) -> Any:
    """`view(dunnage.numpy.ndarray)` asks for no subclass, so that argument is dropped."""
    given = [x for x in args if x is not ndarray]
    return _plain_view(array, *given, **{k: v for k, v in kwargs.items() if v is not ndarray})


_plain_view = quick(np.ndarray.view, or_numpy(np.ndarray.view, shapes.view))


def _of_one_value(function: Method) -> Method:
    """For conversions that need a single value.

    A larger array is replaced by its miniature, which raises NumPy's error without a gather.
    """

    def method(array: ndarray, *args: Any) -> Any:
        several = array._form is not None and array._form.size > 1
        return function(array._form.miniature() if several else readable(array), *args)

    return method


def _item(array: ndarray, *index: Any) -> Any:
    index = index[0] if len(index) == 1 and type(index[0]) is tuple else index
    if not index:
        return _of_one_value(np.ndarray.item)(array)
    if array._storage.tape is HOST:
        return readable(array).item(*index)
    array._form.outline.item(*index)
    if len(index) != array.ndim:
        index = np.unravel_index(index[0] % array.size, array.shape)
    return element(indexing.sliced(with_form(array), index)).item()


def _length(array: ndarray) -> int:
    return len(array._plain if array._form is None else array._form.outline)


def _iterate(array: ndarray) -> Any:
    if not array.ndim:
        raise TypeError("iteration over a 0-d array")
    if array._storage is WHOLE and array.ndim == 1:
        return iter(array._plain)
    return map(array.__getitem__, range(_length(array)))


def _format(array: ndarray, specification: str) -> str:
    return _of_one_value(format)(array, specification) if specification else str(array)


def _fill(array: ndarray, value: Any) -> None:
    (converted := np.empty((), array.dtype)).fill(value)
    array[...] = converted


def _sort(array: ndarray, axis: Any = -1, *args: Any, **kwargs: Any) -> Any:
    if array._storage.tape is HOST or axis is None:
        return NotImplemented
    array[...] = np.sort(array, axis, *args, **kwargs)
    return None


def _trace(
    array: ndarray,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    return array.diagonal(offset, axis1, axis2).sum(-1, dtype, out)


def _conjugate(array: ndarray, *out: Any) -> Any:
    return np.conjugate(array, *out) if out or array.dtype.kind == "c" else array


def _compress(array: ndarray, condition: Any, axis: Any = None, out: Any = None) -> Any:
    if array._storage.tape is HOST or np.ndim(condition) != 1:
        return NotImplemented
    return array.take(conversions.asarray(condition).nonzero()[0], axis, out)


def _array_function(array: ndarray, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    inner, caller = getattr(function, "_implementation", None), sys._getframe(1)
    if inner is not None and libraries.is_borrower(caller):
        plain = partial(libraries.plain_for, caller)
        return inner(*replaced(args, plain), **{k: replaced(v, plain) for k, v in kwargs.items()})
    if inner is not None and not arrays_in(args, kwargs):
        # Our arrays are inside a container that we do not search, so let NumPy convert them.
        return inner(*args, **kwargs)
    others = (kind for kind in types if kind is not ndarray)
    if any(kind.__array_function__ is not np.ndarray.__array_function__ for kind in others):
        return in_numpy(function, args, kwargs)
    return exported(function)(*args, **kwargs)


def _namespace(array: ndarray, *, api_version: str | None = None) -> Any:
    np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]
    return exported(np)


def _new(kind: type, *args: Any, **kwargs: Any) -> Any:
    if kind is not ndarray:
        return np.ndarray.__new__(kind, *args, **kwargs)
    if len(args) <= 2 and kwargs.keys() <= {"shape", "dtype", "order"}:
        return IMPLEMENTATIONS[np.empty](*args, **kwargs)
    return in_numpy(np.ndarray, args, kwargs)


def _rebound(name: str) -> Method:
    return lambda *args, **kwargs: rebound(getattr(_methods, name))(*args, **kwargs)


_OWN: dict[str, Method] = {
    **{name: getattr(shapes, name) for name in ("astype", "copy", "flatten", "ravel", "reshape")},
    **{
        n: shapes.view_by(getattr(np.ndarray, n))
        for n in ("diagonal", "squeeze", "swapaxes", "transpose")
    },
    **{n: _rebound(f"_{n}") for n in ("all", "any", "clip", "mean", "prod", "std", "sum", "var")},
    "max": _rebound("_amax"),
    "min": _rebound("_amin"),
    **{
        name: IMPLEMENTATIONS[getattr(np, name)]
        for name in ("argmax", "argmin", "argsort", "cumprod", "cumsum", "nonzero", "searchsorted")
    },
    **{name: getattr(functions, name) for name in ("dot", "repeat", "take")},
    "round": functions.round_,
    "compress": _compress,
    "conj": _conjugate,
    "conjugate": _conjugate,
    "fill": _fill,
    "sort": _sort,
    "trace": _trace,
}


def _members() -> Iterator[tuple[str, Any]]:
    for name, member in vars(np.ndarray).items():
        if name in _OWN:
            pure = name in ("astype", "copy", "flatten", "ravel", "repeat")
            yield name, quick(member, or_numpy(member, _OWN[name], pure=pure))
        elif callable(member) and name[0] != "_":
            yield name, by_numpy(member)
    yield from operators()
    yield from ((name, _geometry(name)) for name in ("shape", "strides", "dtype", "size", "nbytes"))
    properties: dict[str, Method] = {
        "ndim": lambda array: len(array.shape),
        "itemsize": lambda array: array.dtype.itemsize,
        "device": operator.attrgetter("_storage.tape.device"),
        "blocks": blocks,
        "_typ": libraries.pandas_tag,
        "__array_interface__": libraries.pillow_interface,
        "base": lambda array: (
            array._plain.base if array._base is None and array._storage is WHOLE else array._base
        ),
        "flags": lambda array: array._plain.flags if array._form is None else Flags(array),
        **{name: partial(viewed, function=operator.attrgetter(name)) for name in ("T", "mT")},
        "data": by_numpy(vars(np.ndarray)["data"].__get__),
        "ctypes": _ctypes,
    }
    yield from ((name, property(getter)) for name, getter in properties.items())
    yield from {
        "real": _complex_part(shapes.real),
        "imag": _complex_part(shapes.imag),
        "flat": property(Flat, lambda array, value: Flat(array).__setitem__(slice(None), value)),
        "item": _item,
        "resize": _resize,
        "setflags": setflags,
        "view": _view,
        "to_numpy": libraries.to_numpy,
        "__delitem__": _delete,
        "__bytes__": lambda array: array.tobytes(),
        "to_device": shapes.to_device,
        **{
            f"__{n.__name__}__": _of_one_value(n)
            for n in (bool, int, float, complex, operator.index)
        },
        "__new__": staticmethod(_new),
        "__len__": _length,
        "__iter__": _iterate,
        "__getitem__": indexing.getitem,
        "__setitem__": indexing.setitem,
        "__contains__": lambda array, value: bool(np.any(array == value)),
        "__hash__": None,
        "__repr__": protocols.printed(repr),
        "__str__": protocols.printed(str),
        "__format__": _format,
        "__copy__": lambda array: array.copy("K"),
        "__deepcopy__": lambda array, memo: array.copy("K"),
        "__reduce__": lambda array: (exported(np.array), (gathered(array, "pickling"),)),
        "__class_getitem__": classmethod(GenericAlias),
        "__array__": libraries.as_numpy,
        "__array_ufunc__": array_ufunc,
        "__array_function__": _array_function,
        "__array_namespace__": _namespace,
        "__dlpack__": protocols.dlpack,
        "__dlpack_device__": protocols.dlpack_device,
    }.items()


def _unbound(name: str, member: Method) -> property:
    """A subclass of NumPy's array may call `np.ndarray.sum(self)`."""

    def call(array: Any, *args: Any, **kwargs: Any) -> Any:
        return (member if type(array) is ndarray else getattr(np.ndarray, name))(
            array, *args, **kwargs
        )

    return property(lambda kind: call)


def complete_array_type() -> None:
    for name, member in dict(_members()).items():
        setattr(ndarray, name, member)
        ours_only = name[0] == "_" or name not in vars(np.ndarray)
        if type(member) is FunctionType and not ours_only:
            setattr(type(ndarray), name, _unbound(name, member))
    view_readers[ndarray] = protocols.lent_view
    array_makers[ndarray] = lambda array, shape: partial(
        IMPLEMENTATIONS[np.empty], shape, array.dtype, device=array.device
    )
