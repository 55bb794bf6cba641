"""Buffers next to an unreadable page. A wide load or store past them ends the process."""

import numpy as np
import pytest
from arrays import expected_message, guarded, random_bytes, strided_views
from hypothesis import given, strategies as st
from ldgm import damaged

import dunnage as dn


def tight(base, view, at_end):
    """The same view, of a guarded copy of just the bytes that it spans."""
    low, high = (end - base.ctypes.data for end in np.lib.array_utils.byte_bounds(view))
    offset = view.ctypes.data - base.ctypes.data - low
    return np.ndarray(view.shape, view.dtype, guarded(base[low:high], at_end), offset, view.strides)


def round_trip(view, at_end, datarep="native"):
    expected = expected_message(view, datarep=datarep)
    message = dn.pack(view, out=guarded(np.zeros(len(expected), "u1"), at_end), datarep=datarep)
    assert message.tobytes() == expected
    message[:] = message[::-1]
    dn.unpack(message, view, datarep=datarep)
    assert expected_message(view, datarep=datarep) == expected[::-1]


@given(
    pair=strided_views(), at_end=st.booleans(), datarep=st.sampled_from(["native", "external32"])
)
def test_any_view(pair, at_end, datarep):
    if pair[1].size:
        round_trip(tight(*pair, at_end), at_end, datarep)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8", "c16"])
def test_the_shuffling_kernels(dtype, at_end):
    base = random_bytes(131 * 132 * 16)
    values = base.view(dtype)[: 131 * 132]
    for view in (
        *(values[::step] for step in (2, 3, -1)),
        *(values.reshape(-1, width).T for width in (2, 3, 4, 132)),
        values.reshape(-1, 4)[:, :3],
        values.reshape(131, -1)[:, 1:-2],
    ):
        round_trip(tight(base, view, at_end), at_end)
    array, index = tight(base, values, at_end), [0, len(values) - 1, 5, 9] * 300
    assert dn.pack(dn.take(array, index)).tobytes() == array[index].tobytes()


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("nbytes", [0, 300, 1000, 4999, 37_000])
def test_ldgm(nbytes, at_end):
    code, frame = dn.fec.LDGM(16, 16), guarded(random_bytes(nbytes), at_end)
    block = code.encode(frame, guarded(np.zeros(code.block_bytes(nbytes), "u1"), at_end))
    lost = np.isin(range(32), [0, 3, 15, 16])
    assert bytes(code.decode(guarded(damaged(block, lost), at_end), lost=lost)) == bytes(frame)
