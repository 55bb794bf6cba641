"""Set-up grows no faster than the job. Work is counted in calls and bytes, and not in time."""

import sys
import tracemalloc

import numpy as np
import pytest
from arrays import random_array
from hypothesis import given, strategies as st
from processes import output_of

import dunnage as dn


def calls_in(function, *arguments):
    dn.release_memory()
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += 1

    # A trace sees each line, so that loops without calls count too.
    def trace(frame, event, argument):
        note(frame, event, argument)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(before)
    return count


def columns(n):
    a = np.zeros((8, 2 * n))
    dn.CopyPlan(*((a[:, 2 * j], a[:, 2 * j + 1]) for j in range(n)))


def fields(n):
    a = np.zeros((8, n))
    dn.Halo.grid((6,), 1, periodic=True).exchange(*a.T)


def shards(n):
    a = dn.ShardedArray.from_array(np.zeros((2 * n, 2)), ["cpu"] * n, halo=1)
    a.reshard(weights=[1, 2] * (n // 2))


@pytest.mark.parametrize("job", [columns, fields, shards])
def test_ten_times_the_parts_take_about_ten_times_the_work(job):
    job(30)
    assert calls_in(job, 300) < 18 * calls_in(job, 30)


def test_interleaved_vectors_are_checked_without_listing_them():
    n, t = 200_000, dn.types
    both = t.struct([1, 1], [0, 8], [t.vector(m, 1, 2, t.DOUBLE) for m in (n, n - 1)])
    buffer, message = np.zeros(2 * n - 1), np.arange(2.0 * n - 1)
    plan = dn.Plan(dn.typed(buffer, both))
    dn.unpack(message[:2], buffer[:4:2])
    tracemalloc.start()
    plan.unpack(message)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < message.nbytes / 2
    assert np.array_equal(np.concatenate([buffer[::2], buffer[1::2]]), message)
    clashing = t.struct([1, 1], [0, 16 * n - 28], [t.vector(m, 1, 4, t.INT) for m in (n, 1)])
    clashing = t.struct([1, 1], [0, 32], [clashing, t.vector(n // 2, 1, 8, t.INT)])
    with pytest.raises(ValueError, match="some bytes twice"):
        dn.unpack(bytes(clashing.size), dn.typed(np.zeros(2 * n + 8), clashing))


cuts = st.builds(
    lambda start, length, step: slice(start, start + length, step),
    st.integers(0, 11),
    st.sampled_from([1, 1, 1, 2, 5, 12]),
    st.integers(1, 3),
)
boxes = st.lists(st.tuples(cuts, cuts, cuts), min_size=1, max_size=12)


@given(first=boxes, second=boxes, skew=st.integers(0, 200))
def test_many_parts_overlap_exactly_when_numpy_says_that_two_do(first, second, skew):
    memory = random_array(12**3 + 200, "i2")
    arrays = (memory[: 12**3].reshape(12, 12, 12), memory[skew:][: 12**3].reshape(12, 12, 12).T)
    views = [
        [array[box] for box in side] for array, side in zip(arrays, (first, second), strict=True)
    ]
    placed = [
        [
            (dn.layout.array_layout(v.shape, v.strides, v.dtype, "native"), v.ctypes.data)
            for v in side
        ]
        for side in views
    ]
    expected = any(np.shares_memory(a, b) for a in views[0] for b in views[1])
    assert dn.layout.sets_meet(*placed) == expected
    meeting = dn.layout.first_meeting(placed[0])
    pairs = {
        (m, n) for n, b in enumerate(views[0]) for m in range(n) if np.shares_memory(views[0][m], b)
    }
    assert meeting in pairs if pairs else meeting is None


def test_importing_loads_only_what_every_program_needs():
    code = """
        import sys, dunnage as dn
        print([name for name in ("fec", "nbody", "udp") if f"dunnage.{name}" in sys.modules])
        from dunnage import *
        print(dn.fec is fec, "udp" in dir(dn), len(nbody.plummer(3)), hasattr(dn, "other"))
    """
    assert output_of(code).splitlines() == ["[]", "True True 3 False"]
