"""Random datatypes against the plain model, and the rules of `typed` and `absolute`."""

import numpy as np
import pytest
from arrays import PADDED, Twin, download, random_array, random_bytes, twin_of, upload
from hypothesis import assume, given, strategies as st
from typemaps import build, descriptions, in_a_buffer, model_of

import dunnage as dn
from dunnage import types as t
from dunnage.kernel import compiler


def sample(description, count, device):
    model, origin, size = in_a_buffer(model_of(description), count)
    assume(size < 1 << 22)
    twin = Twin(random_bytes(size), device)
    return model, twin, dn.typed(twin.copy, build(description), count, origin)


@given(descriptions(), st.integers(0, 3), st.data())
def test_native_messages_follow_the_type_map(device, description, count, data):
    model, twin, selection = sample(description, count, device)
    places, plan = model.bytes_named(), dn.Plan(selection)
    wanted = twin.base[places].tobytes()
    assert download(plan.pack()) == wanted
    start, stop = sorted(data.draw(st.integers(0, len(wanted))) for _ in range(2))
    assert download(plan.pack_range(start, stop)) == wanted[start:stop]

    fresh = random_bytes(len(places), 1)
    if len(set(places)) < len(places):
        with pytest.raises(ValueError, match="twice"):
            plan.unpack(fresh)
    else:
        plan.unpack(upload(fresh, device))
        twin.base[places] = fresh
    twin.check()


@given(descriptions(), st.integers(1, 3))
def test_external32_follows_the_type_map(device, description, count):
    model, twin, selection = sample(description, count, device)
    plan, places = dn.Plan(selection, datarep="external32"), model.bytes_named()
    assert plan.nbytes == count * build(description).packed_size("external32")
    if len(set(places)) == len(places):
        message = random_bytes(plan.nbytes, 2).tobytes()
        plan.unpack(upload(message, device))
        model.store_external32(twin.base, message)
        twin.check()
    wanted = model.external32(twin.base)
    if wanted is None:
        with pytest.raises(OverflowError):
            plan.pack()
    else:
        assert download(plan.pack()) == wanted


@given(descriptions(names=("INT",)), descriptions(names=("INT",)))
def test_copy_between_two_spellings_of_the_same_scalars(device, first, second):
    sizes = [model_of(description).size // 4 for description in (first, second)]
    assume(0 < np.lcm(*sizes) < 2000)
    reads, source, src = sample(first, int(np.lcm(*sizes)) // sizes[0], device)
    writes, target, dst = sample(second, int(np.lcm(*sizes)) // sizes[1], device)
    places = writes.bytes_named()
    assume(len(set(places)) == len(places))
    dn.copy(dst, src)
    target.base[places] = source.base[reads.bytes_named()]
    target.check()


def test_copy_compares_sequences_of_scalars(device):
    pairs = t.struct([1, 1], [0, 8], [t.INT, t.DOUBLE])
    unrolled = t.struct(
        [1, 1, 1], [0, 4, 28], [t.INT32_T, t.struct([1, 1], [0, 8], [t.DOUBLE, t.INT]), t.DOUBLE]
    )
    host, there = random_array((2,), np.dtype("i4,f8", align=True)), dn.empty(40, "u1", device)
    dn.copy(dn.typed(there, unrolled), dn.typed(host, pairs, 2))
    back = np.zeros(2, ">i4,>f8")
    dn.copy(back, dn.typed(there, unrolled))
    assert back.astype("i4,f8").tobytes() == host.astype("i4,f8").tobytes()
    with pytest.raises(TypeError, match="different sequences of scalars"):
        dn.copy(dn.typed(there, t.DOUBLE_INT, 2), dn.typed(host, pairs, 2))
    with pytest.raises(ValueError, match="cannot copy 4 values to 2"):
        dn.copy(dn.typed(there, pairs), host)


def test_a_type_runs_on_the_kernels_of_the_same_view(device):
    there = twin_of(random_array((40, 50, 6)), device)
    wanted = download(dn.pack(there[2:30, :, 1:4]))
    before = len(compiler._built)
    for spelling, origin in [
        (t.subarray([40, 50, 6], [28, 50, 3], [2, 0, 1], t.DOUBLE), 0),
        (t.vector(1400, 3, 6, t.DOUBLE), 4808),
        (t.indexed([3] * 1400, range(601, 9001, 6), t.DOUBLE), 0),
        (t.struct([24] * 1400, range(0, 67200, 48), [t.BYTE] * 1400), 4808),
    ]:
        assert download(dn.pack(dn.typed(there, spelling, origin=origin))) == wanted
    assert len(compiler._built) == before


def test_ragged_blocks_of_every_length(device):
    rng = np.random.default_rng(0)
    lengths = np.append(rng.integers(0, 70, 3000), [1024, 33_000, 1025])
    offsets = (np.cumsum(lengths) + np.arange(len(lengths)))[::-1]
    host = random_array((offsets[0] + 33_000,), "f4")
    wanted = np.concatenate([host[o : o + n] for o, n in zip(offsets, lengths, strict=True)])
    plan = dn.Plan(dn.typed(twin_of(host, device), t.indexed(lengths, offsets, t.FLOAT)))
    assert download(plan.pack()) == wanted.tobytes()
    assert download(plan.pack_range(999, 200_001)) == wanted.tobytes()[999:200_001]


def test_a_struct_of_thousands_of_members_needs_few_kernels(device):
    rng = np.random.default_rng(0)
    members = [(t.INT, t.DOUBLE, t.SHORT, t.BYTE)[n] for n in rng.integers(0, 4, 5000)]
    lengths, offsets = rng.integers(1, 4, 5000), 32 * rng.permutation(5000)
    host, before = random_bytes(160_000), len(compiler._built)
    selection = dn.typed(twin_of(host, device), t.struct(lengths, offsets, members))
    parts = zip(lengths, offsets, members, strict=True)
    wanted = (host[o : o + n * m.size].reshape(n, -1)[:, ::-1].tobytes() for n, o, m in parts)
    assert download(dn.pack(selection, datarep="external32")) == b"".join(wanted)
    assert len(compiler._built) - before < 40


def test_from_numpy_packs_as_the_array_does():
    for dtype in (
        PADDED,
        "i8",
        "?,U3,S2,V3,f2,M8[s],(2,3)c16,g,G",
        [("a", PADDED, 2), ("b", "u2")],
    ):
        host = np.ones(3, dtype)
        for datarep in ("native", "external32"):
            message = dn.pack(dn.typed(host, t.from_numpy(host.dtype), 3), datarep=datarep)
            assert message.tobytes() == dn.pack(host, datarep=datarep).tobytes()


def test_rebind_keeps_the_type():
    plan = dn.Plan(dn.typed(np.zeros(6, "u1"), t.vector(2, 1, 3, t.BYTE), origin=1))
    assert plan.rebind(b"abcdefgh").pack().tobytes() == b"be"
    with pytest.raises(ValueError, match="outside the buffer's 4 bytes"):
        plan.rebind(b"abcd")


def test_a_fortran_array_is_a_contiguous_buffer():
    host = np.asfortranarray(random_array((4, 5)))
    box = t.subarray([4, 5], [2, 3], [1, 2], t.DOUBLE, order="F")
    assert dn.pack(dn.typed(host, box)).tobytes() == host[1:3, 2:5].tobytes("F")


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((bytes(31), t.DOUBLE, 4), ValueError, "from byte 0 to 32, outside the buffer's 31 bytes"),
        ((bytes(32), t.vector(2, 1, -1, t.DOUBLE)), ValueError, "from byte -8 to 8"),
        ((bytes(32), t.resized(t.INT, 0, -4), 3, 4), ValueError, "from byte -4 to 8"),
        ((bytes(32), t.INT, 1, 29), ValueError, "outside the buffer"),
        ((bytes(32), t.INT, -1), ValueError, "count must be at least 0"),
        ((bytes(32), t.resized(t.INT, 0, 0), 1 << 62), ValueError, "63 bits"),
        ((bytes(32), np.float64), TypeError, "from_numpy"),
        ((np.zeros(8)[::2], t.INT), ValueError, "must be contiguous"),
        ((np.zeros(8, object), t.INT), TypeError, "not object"),
    ],
)
def test_a_bad_typed_selection(arguments, error, cause):
    with pytest.raises(error, match=cause):
        dn.typed(*arguments)


def test_absolute_addresses_over_several_arrays(device):
    hosts = [random_array((30,), seed=n) for n in range(3)]
    x, y, z = arrays = [twin_of(host, device) for host in hosts]
    picks = t.indexed_block(1, [7, 2, 9], t.DOUBLE)
    across = t.hvector(2, 1, dn.address(z) - dn.address(y), t.DOUBLE)
    places = [dn.address(x), dn.address(x[20:]), dn.address(y), dn.address(z), dn.address(y[4:])]
    whole = t.resized(
        t.struct([1, 2, 1, 0, 1], places, [picks, t.DOUBLE, picks, t.INT, across]), 0, 8
    )
    x, y, z = hosts
    wanted = [
        np.r_[x[[7, 2, 9, 20, 21]], y[[7, 2, 9, 4]], z[4]]
        for x, y, z in (hosts, [h[1:] for h in hosts])
    ]
    assert download(dn.pack(*dn.absolute(whole, *arrays, count=2))) == np.array(wanted).tobytes()
    for missing in range(3):
        with pytest.raises(ValueError, match="do not all lie in the arrays"):
            dn.absolute(whole, *arrays[:missing], *arrays[missing + 1 :])
    with pytest.raises(ValueError, match="do not all lie in the arrays"):
        dn.absolute(t.hindexed([31], places[:1], t.DOUBLE), arrays[0])
