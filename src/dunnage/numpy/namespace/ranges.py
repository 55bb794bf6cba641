"""`arange`, `linspace` and `logspace` for split arrays. Each part computes its own values."""

import math
from typing import Any

import numpy as np

from ..forms import dense_form
from ..recording.settings import settings
from .split.sources import evenly_spaced, made_by

_REAL = (int, float, np.int32, np.int64, np.float64)


def _is_large(count: Any) -> bool:
    usual = type(count) in (int, np.int32, np.int64) and count > 2
    return bool(usual and settings.tape.split and 8 * count >= settings.split_bytes)


def arange(*bounds: Any, dtype: Any = None, **more: Any) -> Any:
    if more or not 0 < len(bounds) < 4 or not all(type(x) in _REAL for x in bounds):
        return NotImplemented
    bounds = tuple(x.item() if isinstance(x, np.generic) else x for x in bounds)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if not step or not all(abs(x) < 1 << 53 for x in (start, stop, step)):
        return NotImplemented
    count = math.ceil(min((stop - start) / step, 1 << 62))
    dtype = np.result_type(np.intp, start, stop, step) if dtype is None else np.dtype(dtype)
    if not _is_large(count) or count >= 1 << 58 or dtype.char not in "ilILfd" or not dtype.isnative:
        return NotImplemented
    head = np.array([start, start + step], dtype)
    return made_by(evenly_spaced, settings.tape, dense_form((count,), dtype), head)


def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: Any = True,
    retstep: Any = False,
    dtype: Any = None,
    **more: Any,
) -> Any:
    if (
        more
        or not _is_large(num)
        or not all(type(x) in _REAL and abs(x) < 1e300 for x in (start, stop))
    ):
        return NotImplemented
    step = (np.float64(stop) - np.float64(start)) / (num - bool(endpoint))
    if not step or (dtype is not None and np.dtype(dtype).kind not in "fiu"):
        return NotImplemented
    values = arange(int(num), dtype=float) * step + float(start)
    if endpoint:
        values[-1] = stop
    if dtype is not None and np.dtype(dtype).kind != "f":
        values = np.floor(values)
    values = values.astype(dtype, copy=False)
    return (values, step) if retstep else values


def logspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, base: Any = 10.0, **more: Any
) -> Any:
    exponents = (
        NotImplemented if more or type(base) not in _REAL else linspace(start, stop, num, endpoint)
    )
    return exponents if exponents is NotImplemented else base**exponents
