"""Comparing the results of `dunnage.numpy` with NumPy's."""

import numpy as np

import dunnage.numpy as dnp


def moving_strides(array):
    return [stride for n, stride in zip(array.shape, array.strides, strict=True) if n > 1]


def assert_same(ours, theirs, *, close=False, layout=True, note=""):
    """Equal types, shapes, strides and bits. Any two NaNs are equal."""
    if isinstance(theirs, (tuple, list)):
        assert (type(ours), len(ours)) == (type(theirs), len(theirs)), note
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, close=close, layout=layout, note=note)
        return
    if not isinstance(theirs, (np.ndarray, np.generic)):
        assert (type(ours), ours) == (type(theirs), theirs), note
        return
    assert isinstance(ours, dnp.ndarray) == isinstance(theirs, np.ndarray), note
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), note
    if layout and theirs.size:
        assert moving_strides(ours) == moving_strides(theirs), note
    ours = np.array(ours)
    if close and theirs.dtype.kind in "fc":
        error = 64 * np.finfo(theirs.dtype).eps
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, error, error * scale, err_msg=note)
        return
    np.testing.assert_array_equal(ours, theirs, note)
    if theirs.dtype.kind == "f":
        assert (np.signbit(ours) == np.signbit(theirs))[theirs == theirs].all(), note
