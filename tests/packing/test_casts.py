"""Casts give NumPy's values, rounded once, with the same bits on every device."""

import bisect
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
from arrays import Twin, download, strided_views, twin_of
from hypothesis import given, strategies as st
from processes import output_of

import dunnage as dn
from dunnage.cli import main

BFLOAT16 = np.dtype(pytest.importorskip("ml_dtypes").bfloat16)
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
REALS = ["float16", "bfloat16", "float32", "float64"]
TYPES = ["bool", *INTEGERS, *REALS, "complex64", "complex128"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def around(values):
    return np.concatenate([values, *(np.nextafter(values, way * np.inf) for way in (-1, 1))])


@cache
def edge_values(name):
    """All values of a 16-bit type. Of a wider one, those at the limits and ties of all types."""
    dtype = np.dtype(name)
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    if dtype.kind == "c":
        parts = edge_values(f"float{4 * dtype.itemsize}")
        return np.column_stack([parts, parts[::-1]]).view(dtype).ravel()
    if dtype.kind in "iu":
        ties = [
            2**n + m * 2 ** max(n - bits, 0)
            for n in range(64)
            for bits in (8, 11, 24, 53)
            for m in (0, 1, 3)
        ]
        limits = np.iinfo(dtype)
        numbers = [
            sign * (tie + n)
            for tie in (*ties, 65520, 2**64)
            for n in (-1, 0, 1)
            for sign in (1, -1)
        ]
        return np.array([n for n in numbers if limits.min <= n <= limits.max], dtype)
    halves = [edge_values(half)[::7].astype("f8") for half in ("float16", "bfloat16")]
    nexts = [edge_values(half)[1::7].astype("f8") for half in ("float16", "bfloat16")]
    ties = [(a[: len(b)] + b) / 2 for a, b in zip(halves, nexts, strict=True)]
    powers = 2.0 ** np.arange(-160, 130)
    special = [
        0,
        np.inf,
        np.nan,
        65520,
        0.5,
        1.5,
        127.5,
        255.5,
        5e-324,
        1.7e308,
        3.4028235677973366e38,
    ]
    special.append((2 - 2.0**-8) * 2.0**127)
    values = np.concatenate(
        [*ties, powers, powers - 1, powers * (1 + 2.0**-24), 1.5 * powers, special]
    )
    return around(np.concatenate([values, -values]).astype(dtype))


@cache
def bfloats():
    finite = np.arange(0x7F80, dtype="u2").view(BFLOAT16).astype("f8").tolist()
    return [*map(Fraction, finite), Fraction(2**128)]


def to_bfloat16(values):
    """By exact arithmetic, since ml_dtypes rounds to float32 first."""
    result, table = values.astype(BFLOAT16).view("u2"), bfloats()
    if values.dtype.itemsize > 2 and values.dtype != "f4":
        for at in np.flatnonzero(np.isfinite(values) & (values != 0)):
            size = min(abs(Fraction(values[at].item())), table[-1])
            above = bisect.bisect_left(table, size)
            nearest = min((above - 1, above), key=lambda n: (abs(table[n] - size), n % 2))
            result[at] = nearest | (0x8000 if values[at] < 0 else 0)
    return result.view(BFLOAT16)


def expected_cast(values, name):
    dtype = np.dtype(name)
    values = values != 0 if values.dtype == bool else values
    values = values.astype("f4") if values.dtype == BFLOAT16 else values
    if dtype == BFLOAT16:
        return to_bfloat16(values)
    if values.dtype.kind == "f" and dtype.kind in "iu":
        limits, whole = (
            np.iinfo(dtype),
            np.nan_to_num(values.astype("f8"), posinf=1e30, neginf=-1e30),
        )
        return np.array([min(max(int(n), limits.min), limits.max) for n in whole.tolist()], dtype)
    return values.astype(dtype)


@cache
def expected_edges(stored, seen):
    values = edge_values(stored)
    return expected_cast(values.view("u1") != 0 if stored == "bool" else values, seen)


def assert_same_bits(data, expected):
    """But for the payloads of NaNs."""
    actual = np.frombuffer(data, expected.dtype)
    if expected.dtype.kind == "c":
        actual, expected = (a.ravel().view(a.real.dtype) for a in (actual, expected))
    bits = [a.ravel().view(f"u{a.itemsize}") for a in (actual, expected)]
    wrong = (bits[0] != bits[1]) & ~((actual != actual) & (expected != expected).ravel())
    assert not wrong.any(), (
        np.flatnonzero(wrong)[:5],
        actual[wrong][:5],
        expected.ravel()[wrong][:5],
    )


@pytest.mark.parametrize("stored", TYPES)
def test_every_pair_of_types_on_edge_values(device, stored):
    array = twin_of(edge_values(stored), device)
    for seen in (name for name in TYPES if name != stored):
        if "complex" in stored and "complex" not in seen:
            with pytest.raises(TypeError, match="imaginary part"):
                dn.pack(dn.cast(array, seen))
        else:
            assert_same_bits(download(dn.pack(dn.cast(array, seen))), expected_edges(stored, seen))


@pytest.mark.parametrize("level", ["x86-64-v2", "x86-64-v3"])
def test_a_processor_without_float16_gives_the_same_bits(level):
    if dn.kernel.vector_bytes() < 32:
        pytest.skip("this processor does not run that level")
    code = """
        import numpy as np, dunnage as dn
        halves = np.arange(0x7C01, dtype="u2").view("f2")
        for wide in ("f4", "f8"):
            values = halves.astype(wide)
            ties = (values[1:] + values[:-1]) / 2
            ties = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), -ties])
            print(dn.pack(dn.cast(halves, wide)).tobytes() == values.tobytes())
            print(dn.pack(dn.cast(ties, "f2")).tobytes() == ties.astype("f2").tobytes())
    """
    assert output_of(code, DUNNAGE_CPU=level).split() == ["True"] * 4


stored_types = st.sampled_from(["u1", "i2", "f4", ">f4", "f8", ">i8"]).map(np.dtype)
seen_types = st.sampled_from(["f2", "f4", "i4", "u1"])


def plain_numbers(view):
    view[...] = np.random.default_rng(0).uniform(0, 200, view.shape)


@given(data=st.data(), stored=stored_types, seen=seen_types, portable=st.booleans())
def test_any_view_packs_and_unpacks_in_another_type(device, data, stored, seen, portable):
    base, view = data.draw(strided_views(dtype=stored))
    plain_numbers(view)
    twin, order = Twin(base, device), np.dtype(seen).newbyteorder(">" if portable else "=")
    plan = dn.Plan(dn.cast(twin.of(view), seen), datarep="external32" if portable else "native")
    assert download(plan.pack()) == view.astype(order).tobytes()
    fresh = np.random.default_rng(1).uniform(0, 200, view.shape).astype(order)
    plan.unpack(np.ascontiguousarray(fresh))
    view[...] = fresh
    twin.check()


@given(data=st.data(), types=st.tuples(stored_types, stored_types), side=st.integers(0, 2))
def test_a_copy_casts_on_either_side_or_on_both(device, data, types, side):
    base, src = data.draw(strided_views(dtype=types[0]))
    other, dst = data.draw(strided_views(src.shape, types[1]))
    plain_numbers(src)
    source, target = Twin(base, device), Twin(other, device)
    seen = [types[1], types[0], "f2"][side]
    ends = [target.of(dst), source.of(src)]
    dn.copy(*(end if side == n else dn.cast(end, seen) for n, end in enumerate(ends)))
    dst[...] = src.astype(seen)
    target.check()


def test_an_image_turns_and_widens_in_one_launch():
    hwc = np.random.default_rng(0).integers(0, 256, (64, 80, 3), np.uint8)
    chw, gpu = dn.empty((3, 64, 80), "f4", "sim:0"), dn.memory.parse_device("sim:0").gpu
    turned, before = Twin(hwc, "sim:0").of(hwc.transpose(2, 0, 1)), gpu.launches
    dn.copy(chw, dn.cast(turned, chw.dtype))
    assert gpu.launches == before + 1
    assert download(chw) == hwc.transpose(2, 0, 1).astype("f4", "C").tobytes()


def test_a_take_a_rebind_a_range_and_another_device(device):
    a, index = np.arange(40.0).reshape(10, 4) / 3, [7, 0, 3]
    selection = dn.cast(dn.take(twin_of(a, device), index), "f2")
    assert dn.asarray(selection, "cpu").tobytes() == a[index].astype("f2").tobytes()
    plan = dn.Plan(selection).rebind(twin_of(-a, device))
    assert download(plan.pack_range(2, 10)) == (-a[index]).astype("f2").tobytes()[2:10]
    with pytest.raises(ValueError, match="splits the value"):
        plan.pack_range(1, 10)


def test_real_values_are_written_into_a_complex_array_but_not_read_from_it(device):
    z = twin_of(np.full(3, 1j, ">c16"), device)
    plan = dn.Plan(dn.cast(z, "f4"))
    plan.unpack(np.arange(3, dtype="f4"))
    assert download(z) == np.arange(3).astype(">c16").tobytes()
    with pytest.raises(TypeError, match="imaginary part"):
        plan.pack()
    with pytest.raises(TypeError, match="imaginary part"):
        dn.copy(dn.cast(twin_of(np.zeros(3), device), "c16"), z)


def test_a_cast_in_place_reads_first(device):
    a = twin_of(np.arange(5000, dtype="i4"), device)
    dn.copy(a.view("f4")[::-1], dn.cast(a, "f4"))
    assert download(a) == np.arange(5000, dtype="f4")[::-1].tobytes()


@pytest.mark.parametrize(
    ("selection", "dtype", "cause"),
    [
        (np.zeros(2), "S3", "cannot be cast"),
        (np.zeros(2), None, "needs a type"),
        (np.zeros(2, "M8[s]"), "f8", "cannot be cast"),
        (np.zeros(2, "g"), "f8", "cannot be cast"),
        (np.zeros(2, "i4,f4"), "f8", "cannot be cast"),
        (dn.typed(bytes(8), dn.types.DOUBLE), "f4", "an array or a take"),
    ],
)
def test_what_cannot_be_cast(selection, dtype, cause):
    with pytest.raises(TypeError, match=cause):
        dn.cast(selection, dtype)


def test_a_frame_travels_in_another_type():
    a, out = np.random.default_rng(0).random(800_001), np.zeros(800_001)
    with dn.udp.Receiver() as rx, dn.udp.Sender(rx.address, 0.1) as tx:
        tx.send(dn.cast(a, "f4"))
        rx.receive_frame(20, dn.cast(out, "f4"))
    assert np.array_equal(out, a.astype("f4"))


@pytest.mark.parametrize("name", ["f2", "bfloat16"])
def test_the_command_casts(tmp_path, device, name):
    a, paths = np.arange(12, dtype="f4").reshape(3, 4) / 7, [tmp_path / "a.npy", tmp_path / "m"]
    np.save(paths[0], a)
    with pytest.raises(SystemExit) as stop:
        main(
            [
                "pack",
                str(paths[0]),
                "--select",
                ":, 1:",
                "--cast",
                name,
                "--device",
                device,
                "-o",
                str(paths[1]),
            ]
        )
    assert (stop.value.code, paths[1].read_bytes()) == (0, a[:, 1:].astype(name).tobytes())


@pytest.mark.parametrize("skew", [1, 2, 4])
@pytest.mark.parametrize("seen", [*REALS, "complex64"])
@pytest.mark.parametrize("stored", ["uint8", "int32", "float32", "float64"])
def test_floats_that_are_stored_in_pieces_keep_their_low_bytes(device, stored, seen, skew):
    values = np.arange(1, 128).astype(stored)
    base = np.zeros(skew + 2 * len(values) * np.dtype(seen).itemsize, "u1")
    target, dst = Twin(base, device), base[skew:].view(seen)[::2]
    dn.copy(target.of(dst), dn.cast(twin_of(values, device), seen))
    dst[...] = values
    target.check()
