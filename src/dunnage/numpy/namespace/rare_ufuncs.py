"""Ufuncs that no kernel has, on a GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..recording.arrays import ndarray
from ..recording.calls import SCALARS
from ..recording.statements import must_report
from ..recording.transfers import readable
from .conversions import asarray
from .delegated import delegate, remote_among
from .shapes import moved_to

# CuPy matches NumPy for these, in double precision and away from infinities and NaNs.
BY_CUPY = {
    "f": (np.arccosh, np.arcsinh, np.arctanh, np.cbrt, np.logaddexp),
    "c": (
        *(np.arccos, np.arccosh, np.arcsin, np.arcsinh, np.arctan, np.arctanh, np.cos, np.cosh),
        *(np.log, np.log10, np.log2, np.sign, np.sin, np.sinh, np.sqrt, np.tan, np.tanh),
    ),
}


def _complex(real: Any, imaginary: Any) -> Any:
    z = np.empty_like(real, complex)
    z.real, z.imag = real, imaginary
    return z


def _expm1(z: Any) -> Any:
    x, y = z.real, z.imag
    return _complex(np.expm1(x) * np.cos(y) - 2 * np.sin(y / 2) ** 2, np.exp(x) * np.sin(y))


def _log1p(z: Any) -> Any:
    x, y = z.real, z.imag
    size = np.where(abs(z) < 0.5, np.log1p(x * (2 + x) + y * y) / 2, np.log(np.hypot(x + 1, y)))
    return _complex(size, np.arctan2(y, x + 1))


def _reciprocal(z: Any) -> Any:
    flat = abs(z.imag) <= abs(z.real)
    large, small = np.where(flat, z.real, z.imag), np.where(flat, z.imag, z.real)
    ratio = small / large
    size = large + small * ratio
    return _complex(np.where(flat, 1, ratio) / size, -np.where(flat, ratio, 1) / size)


FROM_REAL_FUNCTIONS: dict[Any, Any] = {
    np.expm1: _expm1,
    np.log1p: _log1p,
    np.reciprocal: _reciprocal,
}


def on_gpu(ufunc: np.ufunc, inputs: Sequence[Any]) -> Any:
    """None unless the operands are on one GPU, and it can match NumPy's values."""
    on_one_gpu = (tape := remote_among(inputs)) and tape.gpu
    given = [x if type(x) in SCALARS else asarray(x) for x in inputs] if on_one_gpu else []
    usual = all(type(x) is ndarray or type(x) in SCALARS for x in given)
    if not usual or not any(map(np.ndim, given)) or must_report():
        return None
    dtype = np.result_type(*given)
    composed = dtype.kind == "c" and ufunc in FROM_REAL_FUNCTIONS
    # A complex power loses digits in proportion to its exponent, so it needs a wider type.
    roomy = ufunc is np.power and dtype == np.complex64
    if not (composed or roomy or ufunc in BY_CUPY.get(dtype.kind, ())):
        return None
    # In single precision, CuPy would flush subnormal numbers to zero.
    wide = np.result_type(dtype, np.float64)
    operands = np.broadcast_arrays(
        *(moved_to(asarray(x, dtype), tape).astype(wide, copy=False) for x in given)
    )
    result = FROM_REAL_FUNCTIONS[ufunc](*operands) if composed else delegate(ufunc, operands)
    result = result.astype(dtype, copy=False)
    if dtype.kind == "c":
        special = ~np.isfinite(result)
        for x in operands:
            special |= ~np.isfinite(x) | (x == 0)
        if special.any():
            with np.errstate(all="ignore"):
                result[special] = ufunc(*(readable(x[special]).astype(dtype) for x in operands))
    return result
