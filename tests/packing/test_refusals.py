"""Bad input gets a clear error, and nothing is written."""

import numpy as np
import pytest
from arrays import Twin, download, random_array, random_bytes, twin_of, upload
from numpy.lib.stride_tricks import as_strided

import dunnage as dn


def packers(*selections):
    """Each way to pack into a buffer. The plan has run already, so its shortcuts are in use."""
    plan = dn.Plan(*selections)
    plan.pack()
    return [plan.pack, lambda out: dn.pack(*selections, out=out)]


def unpackers(*selections):
    plan = dn.Plan(*selections)
    plan.unpack(plan.pack())
    return [plan.unpack, lambda message: dn.unpack(message, *selections)]


def test_a_float32_message_does_not_fit_float64(device):
    twin = Twin(base := random_array((1024,)), device)
    for unpack in unpackers(twin.of(base)):
        with pytest.raises(ValueError, match="holds 4,096 bytes") as error:
            unpack(upload(bytes(4096), device))
        assert str(error.value) == (
            "the message holds 4,096 bytes, but these selections take 8,192 (1,024 x float64). "
            "Was it packed as float32?"
        )
    twin.check()


@pytest.mark.parametrize(
    ("out", "error", "cause"),
    [
        (np.zeros(33, "u1"), ValueError, "out holds 33 bytes, but these selections take 32"),
        (np.zeros(64, "u1")[::2], ValueError, "must be contiguous"),
        (np.zeros((2, 2), order="F"), ValueError, "must be contiguous"),
        (bytes(32), ValueError, "out is read-only"),
        (np.full(4, 0, object), TypeError, "not object"),
        (np.zeros(4, [("a", "O")]), TypeError, "must hold bytes or numbers"),
        (dn.take(np.zeros(4), [3, 0, 1, 2]), TypeError, "a selection from take or typed"),
        ([0] * 32, TypeError, "list is not an array"),
    ],
)
def test_a_bad_out(device, out, error, cause):
    before = repr(out)
    for pack in packers(twin_of(np.ones(4), device)):
        with pytest.raises(error, match=cause):
            pack(out)
    assert repr(out) == before


def test_one_read_only_selection_stops_the_whole_unpack():
    first, second = np.zeros(2), np.zeros(2).view(np.memmap)
    ways = unpackers(first, second)
    second.flags.writeable = False
    for unpack in ways:
        with pytest.raises(ValueError, match="selection 1 is read-only"):
            unpack(np.ones(4))
    assert not first.any()


@pytest.mark.parametrize(
    "select",
    [
        lambda twin, base: dn.take(twin.of(base), [3, 1, 3]),
        lambda twin, base: dn.take(twin.of(base), [5, 5]),
        lambda twin, base: dn.take(twin.of(base), [-1, 4, 19]),
        lambda twin, base: twin.of(as_strided(base, (3, 2), (0, 8))),
        lambda twin, base: twin.of(as_strided(base, (3, 3), (16, 8))),
        lambda twin, base: twin.of(as_strided(base, (3,), (7,))),
        lambda twin, base: twin.of(as_strided(base, (4, 3), (16, 24))),
        lambda twin, base: twin.of(
            base.view({"names": ["a", "b"], "formats": ["u8", "u1"], "offsets": [0, 7]})
        ),
    ],
)
def test_a_selection_that_names_a_byte_twice_is_only_read(device, select):
    twin = Twin(base := random_array((20,)), device)
    selection = select(twin, base)
    plan = dn.Plan(selection)
    zeros = upload(bytes(len(download(plan.pack()))), device)
    for write in (
        lambda: plan.unpack(zeros),
        lambda: plan.unpack_range(zeros[:1], 0),
        lambda: dn.unpack(zeros, selection),
        lambda: dn.copy(selection, selection),
    ):
        with pytest.raises(ValueError, match="names some bytes twice"):
            write()
    twin.check()


@pytest.mark.parametrize(
    ("index", "error", "cause"),
    [
        ([0, 5], IndexError, "index 5 is out of range for axis 0, of size 5"),
        ([-6], IndexError, "index -6 is out of range"),
        (np.array([2**64 - 1], "u8"), IndexError, "index 18446744073709551615"),
        ([2**70], IndexError, "past 63 bits"),
        ([1.0], TypeError, "must hold integers, not float64"),
        (np.ones(5, bool), TypeError, "np.flatnonzero"),
        (None, TypeError, "must hold integers"),
    ],
)
def test_a_bad_index(device, index, error, cause):
    with pytest.raises(error, match=cause):
        dn.take(dn.empty((5, 2), "f8", device), index)


def test_a_bad_axis():
    with pytest.raises(IndexError, match="axis 2 is out of bounds"):
        dn.take(np.ones((5, 2)), [0], axis=2)


@pytest.mark.parametrize("index_on", ["cpu", "sim:0"])
def test_changing_an_index_cannot_move_a_plan(device, index_on):
    host, index = random_array((9,)), dn.asarray(np.array([7, 0, 2], "i4"), index_on)
    plan = dn.Plan(dn.take(twin_of(host, device), index))
    dn.copy(index, np.full(3, 2**30, "i4"))
    assert download(plan.pack()) == host[[7, 0, 2]].tobytes()


@pytest.mark.parametrize(
    ("selection", "cause"),
    [
        (np.array([1, None]), "references to Python objects"),
        (np.zeros(0, [("a", "f8"), ("b", "O")]), "references to Python objects"),
        (np.array(["a"], "T"), "references to Python objects or strings"),
        (np.ma.array([1.0]), "mask would be lost"),
        ([1.0], "list is not an array"),
        ("text", "str is not an array"),
    ],
)
def test_what_is_no_array_of_values(selection, cause):
    with pytest.raises(TypeError, match=cause):
        dn.pack(selection)


def test_copy_neither_broadcasts_nor_casts():
    dst = np.zeros((2, 3))
    with pytest.raises(ValueError, match=r"shape \(3,\) to shape \(2, 3\)"):
        dn.copy(dst, np.ones(3))
    with pytest.raises(TypeError, match="int64 to float64"):
        dn.copy(dst, np.ones((2, 3), "i8"))
    with pytest.raises(TypeError, match="never casts"):
        dn.copy(np.zeros(1, [("x", "f8"), ("y", "f8")]), np.zeros(1, [("y", "f8"), ("x", "f8")]))
    assert not dst.any()


def test_ranges_stay_inside_the_message():
    plan = dn.Plan(np.zeros(4))
    for start, stop in [(-1, 4), (5, 4), (0, 33)]:
        with pytest.raises(ValueError, match="not a range within the message's 32 bytes"):
            plan.pack_range(start, stop)
    with pytest.raises(ValueError, match="ends past"):
        plan.unpack_range(bytes(8), 25)
    with pytest.raises(ValueError, match="the range takes 8"):
        plan.pack_range(0, 8, bytearray(9))


@pytest.mark.parametrize("dtype", ["<i2,<f8", ">i2,>f8"])
def test_an_external32_range_cannot_split_a_value(device, dtype):
    host = random_bytes(30).view(dtype)
    plan = dn.Plan(twin_of(host, device), datarep="external32")
    assert download(plan.pack_range(2, 22)) == host.astype(">i2,>f8").tobytes()[2:22]
    for start, stop in [(0, 13), (13, 30), (13, 14)]:
        with pytest.raises(ValueError, match=r"splits the value in message bytes \[12, 20\)"):
            plan.pack_range(start, stop)
    with pytest.raises(ValueError, match="cannot split"):
        plan.unpack_range(bytes(3), 0)


def test_a_message_past_63_bits():
    huge = np.broadcast_to(np.uint8(0), (1 << 62,))
    with pytest.raises(ValueError, match="past the limit"):
        dn.Plan(huge, huge)


def test_an_unknown_datarep():
    with pytest.raises(ValueError, match="not 'internal'"):
        dn.pack(b"", datarep="internal")
