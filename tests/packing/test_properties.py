"""Random selections on every device, against NumPy."""

import numpy as np
from arrays import (
    Twin,
    assign,
    assign_values,
    download,
    dtypes,
    expected_message,
    message_type,
    random_bytes,
    shapes,
    strided_views,
    upload,
)
from hypothesis import assume, given, strategies as st

import dunnage as dn

datareps = st.sampled_from(["native", "external32"])
index_types = st.sampled_from(["i2", "u2", "i4", "u4", "i8", "u8", ">i4"])


@st.composite
def indices(draw, length, unique=False):
    count = draw(st.integers(0, length if unique else 2 * length))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    index = rng.permutation(length)[:count] if unique else rng.integers(0, length, count)
    dtype = np.dtype(draw(index_types))
    if dtype.kind == "i":
        index = np.where(rng.random(count) < 0.2, index - length, index)
    index = index.astype(dtype)
    return index.reshape(2, -1) if count and count % 2 == 0 and draw(st.booleans()) else index


@given(strided_views(repeats=True), datareps)
def test_a_packed_view_equals_numpys_bytes(device, sample, datarep):
    base, view = sample
    message = dn.pack(Twin(base, device).of(view), datarep=datarep)
    assert download(message) == expected_message(view, datarep=datarep)


@given(strided_views(), datareps, st.sampled_from([0, 0, 1, 4]))
def test_unpacking_writes_the_view_and_nothing_else(device, sample, datarep, skew):
    base, view = sample
    twin = Twin(base, device)
    message = random_bytes(len(expected_message(view)), 7).tobytes()
    dn.unpack(upload(bytes(skew) + message, device)[skew:], twin.of(view), datarep=datarep)
    assign(view, message, datarep)
    twin.check()


@given(st.lists(strided_views(), max_size=4), datareps)
def test_many_selections_follow_one_another(device, samples, datarep):
    twins = [Twin(base, device) for base, _ in samples]
    views = [view for _, view in samples]
    plan = dn.Plan(
        *(twin.of(view) for twin, view in zip(twins, views, strict=True)), datarep=datarep
    )
    assert download(plan.pack()) == expected_message(*views, datarep=datarep)

    parts = [random_bytes(len(expected_message(view)), 3).tobytes() for view in views]
    plan.unpack(upload(b"".join(parts), device))
    for twin, view, part in zip(twins, views, parts, strict=True):
        assign(view, part, datarep)
        twin.check()


@given(strided_views(repeats=True), st.data())
def test_take_packs_what_numpy_takes(device, sample, data):
    base, view = sample
    assume(view.ndim and view.size)
    axis = data.draw(st.one_of(st.integers(-view.ndim, view.ndim - 1), st.none()))
    index = data.draw(indices(view.size if axis is None else view.shape[axis]))
    message = dn.pack(dn.take(Twin(base, device).of(view), index, axis))
    assert download(message) == expected_message(np.take(view, index.astype(int), axis))


@given(strided_views(), st.data())
def test_unpacking_through_an_index_scatters(device, sample, data):
    base, view = sample
    assume(view.ndim and view.size)
    twin = Twin(base, device)
    axis = data.draw(st.integers(0, view.ndim - 1))
    index = data.draw(indices(view.shape[axis], unique=True))
    taken = np.take(view, index.astype(int), axis)
    message = random_bytes(len(expected_message(taken)), 5).tobytes()
    dn.unpack(upload(message, device), dn.take(twin.of(view), index, axis))
    values = np.frombuffer(message, message_type(view.dtype, "=")).reshape(taken.shape)
    assign_values(view, values, (slice(None),) * axis + (index,))
    twin.check()


@given(st.data(), st.sampled_from(["same", "cpu", "pinned", "sim:1"]), st.booleans())
def test_copy_between_any_views_and_devices(device, data, other, outwards):
    shape, dtype = data.draw(shapes()), data.draw(dtypes)
    other_type = data.draw(st.sampled_from([dtype, dtype.newbyteorder(), message_type(dtype, ">")]))
    src_base, src = data.draw(strided_views(shape, dtype, repeats=True))
    dst_base, dst = data.draw(strided_views(shape, other_type))
    ends = [device, device if other == "same" else other][:: 1 if outwards else -1]
    source, target = Twin(src_base, ends[0]), Twin(dst_base, ends[1])
    dn.copy(target.of(dst), source.of(src))
    assign_values(dst, src)
    target.check()
    source.check()


@given(st.data())
def test_copy_between_two_index_lists(device, data):
    shape, dtype = data.draw(shapes()), data.draw(dtypes)
    assume(shape and 0 not in shape)
    (src_base, src), (dst_base, dst) = (data.draw(strided_views(shape, dtype)) for _ in range(2))
    axis = data.draw(st.integers(0, len(shape) - 1))
    writes = data.draw(indices(shape[axis], unique=True))
    reads = np.random.default_rng(0).integers(0, shape[axis], writes.shape)
    target = Twin(dst_base, device)
    dn.copy(
        dn.take(target.of(dst), writes, axis), dn.take(Twin(src_base, device).of(src), reads, axis)
    )
    assign_values(dst, np.take(src, reads, axis), (slice(None),) * axis + (writes,))
    target.check()


@given(st.data())
def test_an_overlapping_copy_reads_first(device, data):
    base = random_bytes(8 * 40 * 40, 1)
    grid = base.view("u8").reshape(40, 40)
    rows, columns = data.draw(st.integers(1, 13)), data.draw(st.integers(1, 13))

    def window():
        whole = grid.T if data.draw(st.booleans()) else grid
        i, j = data.draw(st.integers(0, 6)), data.draw(st.integers(0, 6))
        down, right = (data.draw(st.sampled_from([1, 2, -1])) for _ in range(2))
        return whole[i :: abs(down), j :: abs(right)][:rows, :columns][
            :: np.sign(down), :: np.sign(right)
        ]

    twin, dst, src = Twin(base, device), window(), window()
    dn.copy(twin.of(dst), twin.of(src))
    dst[...] = src.copy()
    twin.check()


@given(st.lists(strided_views(), min_size=1, max_size=2), st.data())
def test_ranges_add_up_to_the_message(device, samples, data):
    twins = [Twin(base, device) for base, _ in samples]
    views = [view for _, view in samples]
    selections = [twin.of(view) for twin, view in zip(twins, views, strict=True)]
    if views[0].ndim and views[0].size and data.draw(st.booleans()):
        order = np.random.default_rng(0).permutation(len(views[0]))
        selections[0] = dn.take(selections[0], order)
    else:
        order = ...
    plan = dn.Plan(*selections)
    whole = expected_message(views[0][order], *views[1:])
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=3)))
    ranges = list(zip([0, *cuts], [*cuts, len(whole)], strict=True))
    for start, stop in ranges:
        assert download(plan.pack_range(start, stop)) == whole[start:stop]

    fresh = random_bytes(len(whole), 9).tobytes()
    for start, stop in reversed(ranges):
        plan.unpack_range(upload(fresh[start:stop], device), start)
    assert download(plan.pack()) == fresh
