"""How each of NumPy's functions runs. Any that is not listed here runs in NumPy, on the host."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from ..recording.arrays import ndarray
from ..recording.settings import HOST, settings
from . import creation, files, functions, protocols, shapes
from .delegated import delegate, widened
from .fallback import arrays_in, converted, in_numpy, replaced
from .rebinding import Rebinding
from .slabs import fft_in_slabs, threads_for
from .small_calls import quick
from .ufuncs import scan

Function = Callable[..., Any]

# These are NumPy's own Python code, rebound.
VIEWS = """
array_split atleast_1d atleast_2d atleast_3d diagonal dsplit expand_dims flip fliplr flipud hsplit
imag matrix_transpose moveaxis ravel real reshape rollaxis rot90 split squeeze swapaxes transpose
unstack vsplit linalg.diagonal linalg.matrix_transpose
iscomplexobj isrealobj ndim shape size
"""
FUSED = """
all allclose amax amin angle any array_equal average block clip column_stack cross diff
dstack fft.fftshift fft.ifftshift gradient hstack isclose isneginf isposinf kron linalg.cross
linalg.matrix_norm linalg.norm linalg.trace linalg.vector_norm max mean min nan_to_num pad polyval
prod ptp select sinc stack std sum tile trace trapezoid tril triu var vstack
"""
# From small arguments, these can make large arrays.
GROWING = "fromfunction indices linalg.outer meshgrid outer"
THROUGH_DELEGATED = """
compress cumulative_prod cumulative_sum flatnonzero linalg.matmul linalg.tensordot linalg.vecdot
take_along_axis tensordot
"""
DELEGATED = """
argmax argmin inner isin nonzero searchsorted vdot
fft.fft fft.fft2 fft.fftn fft.hfft fft.ifft fft.ifft2 fft.ifftn fft.ihfft fft.irfft fft.irfft2
fft.irfftn fft.rfft fft.rfft2 fft.rfftn
linalg.cholesky linalg.det linalg.eigvalsh linalg.inv linalg.solve
"""
# With no argument to gather, these make their values on the host.
MADE_ON_HOST = "arange eye fft.fftfreq fft.rfftfreq identity linspace load logspace"

_FFTS_ALONG_ONE_AXIS = (np.fft.fft, np.fft.ifft, np.fft.rfft, np.fft.irfft)
_FFTS_ALONG_SEVERAL = [
    getattr(np.fft, f"{kind}fft{n}") for kind in ("", "i", "r", "ir") for n in "2n"
]
_stride_tricks = np.lib.stride_tricks


def _copy(a: Any, order: Any = "K", subok: bool = False) -> Any:
    return creation.array(a, order=order, subok=subok)


def _astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    if type(x) is not ndarray:
        return NotImplemented
    result = x.astype(dtype, copy=copy)
    return result if device is None else result.to_device(device)


def _put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> Any:
    """With no axis, NumPy's code counts on `flat` to give a view."""
    return (
        NotImplemented if axis is None else rebound(np.put_along_axis)(arr, indices, values, axis)
    )


def _einsum(*args: Any, **kwargs: Any) -> Any:
    """With one operand, its result may be a view."""
    if sum(np.ndim(x) > 0 for x in args[1:]) < 2 or not isinstance(args[0], str):
        return NotImplemented
    return delegate(np.einsum, args, kwargs)


def _scanning(ufunc: np.ufunc, a: Any, *args: Any, **kwargs: Any) -> Any:
    return scan(ufunc, creation.asanyarray(a), *args, **kwargs)


# Our own code, by how it runs.
OWN: dict[str, dict[str, Function]] = {
    "view": {
        "broadcast_to": shapes.view_by(np.broadcast_to),
        "broadcast_arrays": functions.broadcast_arrays,
        "lib.stride_tricks.as_strided": shapes.view_by(_stride_tricks.as_strided),
        "lib.stride_tricks.sliding_window_view": shapes.view_by(_stride_tricks.sliding_window_view),
        "from_dlpack": protocols.from_dlpack,
        **{n: shapes.sharing_test(getattr(np, n)) for n in ("shares_memory", "may_share_memory")},
        **{
            n: functions.of_types(getattr(np, n))
            for n in ("can_cast", "common_type", "result_type")
        },
    },
    "fused": {
        **{
            name: creation.from_shape(getattr(np, name))
            for name in ("empty", "zeros", "ones", "full")
        },
        **{
            name: creation.from_prototype(getattr(np, name))
            for name in ("empty_like", "zeros_like", "ones_like", "full_like")
        },
        **{name: getattr(creation, name) for name in ("array", "asarray", "asanyarray")},
        "ascontiguousarray": creation.contiguous("C"),
        "asfortranarray": creation.contiguous("F"),
        "astype": _astype,
        "copy": _copy,
        **{
            name: getattr(functions, name)
            for name in (
                "append",
                "concatenate",
                "copyto",
                "count_nonzero",
                "repeat",
                "roll",
                "where",
            )
        },
        "round": functions.round_,
        "around": functions.round_,
    },
    "delegated": {
        **{name: getattr(functions, name) for name in ("bincount", "dot", "take")},
        **{name: functions.sorting(getattr(np, name)) for name in ("sort", "argsort")},
        "cumsum": partial(_scanning, np.add),
        "cumprod": partial(_scanning, np.multiply),
        "einsum": _einsum,
        "histogram": functions.histogram,
        "put_along_axis": _put_along_axis,
        "save": files.save,
        **{
            n: protocols.printed(getattr(np, n))
            for n in ("array2string", "array_repr", "array_str")
        },
    },
}
# These look at their arguments' sizes themselves.
_FOR_ANY_SIZE = """
array asanyarray asarray ascontiguousarray asfortranarray astype broadcast_arrays empty from_dlpack
full ones zeros
"""


def _named(names: str) -> Iterator[tuple[str, Any]]:
    return ((name, attrgetter(name)(np)) for name in names.split())


def or_numpy(function: Function, ours: Function, *, pure: bool = False) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = ours(*args, **kwargs)
        return in_numpy(function, args, kwargs, pure=pure) if result is NotImplemented else result

    return call


def _later(function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        box = [rebound(function)(*args, **kwargs)]
        return box[0] if type(box[0]) is not np.ndarray or "out" in kwargs else converted(box)

    return call


def _with_device(ours: Function) -> Function:
    """For functions that make an array, and take its device."""

    def call(*args: Any, device: Any = None, **kwargs: Any) -> Any:
        result = ours(*args, **kwargs)
        return result if device is None or type(result) is not ndarray else result.to_device(device)

    return call


@cache
def _parameters(function: Function) -> list[str]:
    # Some of NumPy's functions in C have no signature. None of those takes `out`.
    return (
        list(inspect.signature(function).parameters)
        if inspect.isfunction(inspect.unwrap(function))
        else []
    )


def _delegating(function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        names = _parameters(function)
        if "out" in names[: len(args)]:
            args, kwargs = args[: names.index("out")], {**kwargs, "out": args[names.index("out")]}
        if (
            function in _FFTS_ALONG_ONE_AXIS
            and (result := fft_in_slabs(function, *args, **kwargs)) is not None
        ):
            return result
        if (
            function in _FFTS_ALONG_SEVERAL
            and args
            and threads_for(args[:1]) > 1
            and kwargs.get("out") is None
        ):
            return rebound(function)(*args, **kwargs)
        compares = function in (np.argmax, np.argmin, np.isin, np.nonzero, np.searchsorted)
        return delegate(
            function, [*map(widened, args)] if compares else args, kwargs, _names[function]
        )

    return call


def _sized(function: Function, ours: Function) -> Function:
    """A small prototype may come with a large shape, or with a device."""
    usual = quick(function, ours)

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") == "cpu" and settings.tape is HOST:
            del kwargs["device"]
        return (ours if "shape" in kwargs or "device" in kwargs else usual)(*args, **kwargs)

    return call


def _implementations() -> Iterator[tuple[Function, Function]]:
    for _, function in _named(VIEWS + FUSED + THROUGH_DELEGATED):
        yield function, quick(function, _later(function))
    for _, function in _named(GROWING):
        yield function, _later(function)
    for _, function in _named(DELEGATED):
        yield function, quick(function, _delegating(function))
    for _, function in _named(MADE_ON_HOST):
        yield function, _with_device(by_numpy(function))
    for own in OWN.values():
        for name, function in _named(" ".join(own)):
            ours = or_numpy(function, own[name])
            if name.endswith("_like"):
                yield function, _sized(function, ours)
            else:
                yield function, ours if name in _FOR_ANY_SIZE.split() else quick(function, ours)


def by_numpy(function: Function) -> Function:
    def general(*args: Any, **kwargs: Any) -> Any:
        return in_numpy(function, args, kwargs)

    return quick(function, general, may_keep=True)


_names = {function: name for name, function in _named(DELEGATED)}
IMPLEMENTATIONS: dict[Any, Function] = dict(_implementations())


def _for_our_arrays(function: Function, ours: Function) -> Function:
    """So that the little arrays in which NumPy's code keeps widths and shapes stay plain."""
    return lambda *args, **kwargs: (ours if arrays_in(args, kwargs) else function)(*args, **kwargs)


def _broadcast(*arrays: Any) -> Any:
    """NumPy's code asks it only for shapes."""
    return np.broadcast(*replaced(arrays, lambda x: np.broadcast_to(0, x.shape)))


class _Ufunc:
    """NumPy's code asks for an array of no axes with `out=...`, which NumPy does not pass on to
    us."""

    def __init__(self, ufunc: np.ufunc) -> None:
        self._ufunc = ufunc

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ufunc, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._ufunc(*args, **kwargs)
        return creation.asanyarray(result) if kwargs.get("out") is ... else result


_MAKERS = (np.arange, np.broadcast_arrays, np.empty, np.full, np.indices, np.ones, np.zeros)
_COUNTERPARTS = {
    id(each): ours if function in _MAKERS else _for_our_arrays(function, ours)
    for function, ours in IMPLEMENTATIONS.items()
    for each in (function, getattr(function, "_implementation", function))
} | {id(np.ndarray): ndarray, id(np.broadcast): _broadcast}
_COUNTERPARTS |= {id(each): _Ufunc(each) for each in vars(np).values() if type(each) is np.ufunc}
rebound = cache(Rebinding(_COUNTERPARTS).function)
