"""The FFT of one long vector, as FFTs along the two axes of a matrix (Bailey's four steps)."""

import math
from typing import Any

import numpy as np

from ...forms import dense_form
from ...recording.arrays import new_array
from .axes import transformed
from .sources import counting

_fft = np.fft
_INVERSE = (_fft.ifft, _fft.irfft, _fft.ihfft)


def _twiddles(steps: Any, whole: int) -> Any:
    return np.exp(steps * (-2j * math.pi / whole))


def _padded(x: Any, length: int, dtype: Any) -> Any:
    result = new_array(dense_form((length,), np.dtype(dtype)), x._storage.tape)
    result[: len(x)], result[len(x) :] = x[:length], 0
    return result


def _forward(x: Any) -> Any:
    tape, n = x._storage.tape, len(x)
    rows = next(count for count in range(math.isqrt(n), 0, -1) if not n % count)
    if rows < tape.parts.script and n & n - 1:
        # Bluestein's convolution, whose length can be a power of two.
        length, numbers = 1 << (2 * n - 2).bit_length(), counting(tape, n)
        chirp = _twiddles(numbers * numbers % (2 * n), 2 * n)
        kernel = _padded(chirp.conj(), length, complex)
        kernel[length - n + 1 :] = chirp.conj()[:0:-1]
        both = _forward(_padded(x * chirp, length, complex)) * _forward(kernel)
        return (_forward(both.conj())[:n].conj() * chirp / length).astype(x.dtype, copy=False)
    matrix = transformed(x.reshape(rows, -1), [(_fft.fft, None, 0)], None)
    matrix *= _twiddles(counting(tape, rows)[:, None] * counting(tape, n // rows), n)
    return transformed(matrix, [(_fft.fft, None, 1)], None).T.flatten()


def long_fft(function: Any, vector: Any, n: Any, norm: Any) -> Any:
    """`function` is any of NumPy's FFTs along one axis."""
    sample = function(np.empty((0, len(vector)), vector.dtype), n, -1, norm)
    length, dtype = sample.shape[1], np.result_type(sample.dtype, np.complex64)
    n = length if sample.dtype.kind == "f" else int(n or len(vector))
    x = _padded(vector, n, dtype)
    if sample.dtype.kind == "f":
        x[n // 2 + 1 :] = x[(n - 1) // 2 : 0 : -1].conj()
    inverse = function in _INVERSE
    result = _forward(x.conj()).conj() if inverse else _forward(x)
    scale = math.sqrt(n) if norm == "ortho" else n if inverse != (norm == "forward") else 1
    return (result.real if sample.dtype.kind == "f" else result[:length]).astype(
        sample.dtype
    ) / scale
