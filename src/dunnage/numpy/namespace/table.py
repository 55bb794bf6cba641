"""How each of NumPy's functions runs. Any that is not listed here runs in NumPy, on the host."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..recording.arrays import ndarray
from . import conversions, creation, files, functions, protocols, shapes
from .products import product
from .reductions import scan
from .split_calls import is_split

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
put_along_axis take_along_axis tensordot
"""
DELEGATED = """
argmax argmin inner isin nonzero searchsorted vdot
fft.fft fft.fft2 fft.fftn fft.hfft fft.ifft fft.ifft2 fft.ifftn fft.ihfft fft.irfft fft.irfft2
fft.irfftn fft.rfft fft.rfft2 fft.rfftn
linalg.cholesky linalg.det linalg.eigvalsh linalg.inv linalg.solve
"""
# These make their values on the host. For a split array, each rank makes its own.
MADE_ON_HOST = "arange eye fft.fftfreq fft.rfftfreq identity linspace load logspace"

_stride_tricks = np.lib.stride_tricks


def _copy(a: Any, order: Any = "K", subok: bool = False) -> Any:
    return conversions.array(a, order=order, subok=subok)


def _astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    if type(x) is not ndarray:
        return NotImplemented
    result = x.astype(dtype, copy=copy)
    return result if device is None else result.to_device(device)


def _einsum(*args: Any, **kwargs: Any) -> Any:
    """With one operand and no sum, its result is a view."""
    if not isinstance(args[0], str):
        return NotImplemented
    inputs, arrow, result = args[0].partition("->")
    sums = arrow and any(c.isalpha() and c not in result for c in inputs)
    if sum(np.ndim(x) > 0 for x in args[1:]) < (1 if sums and is_split(args[-1]) else 2):
        return NotImplemented
    return product(np.einsum, args, kwargs)


def _scanning(ufunc: np.ufunc, a: Any, *args: Any, **kwargs: Any) -> Any:
    return scan(ufunc, conversions.asanyarray(a), *args, **kwargs)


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
        **{name: getattr(conversions, name) for name in ("array", "asarray", "asanyarray")},
        "ascontiguousarray": conversions.contiguous("C"),
        "asfortranarray": conversions.contiguous("F"),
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
        "save": files.save,
        **{
            n: protocols.printed(getattr(np, n))
            for n in ("array2string", "array_repr", "array_str")
        },
    },
}
# These look at their arguments' sizes themselves.
FOR_ANY_SIZE = """
array asanyarray asarray ascontiguousarray asfortranarray astype broadcast_arrays empty from_dlpack
full ones zeros
"""
