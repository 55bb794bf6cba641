"""Split arrays. These run on several devices of one process, and under `dunnage run -m pytest`."""

import io
import math
import os

import numpy as np
import pytest
from like_numpy import assert_same

import dunnage as dn
import dunnage.numpy as dnp
from dunnage.numpy.ranks import routes
from dunnage.numpy.recording.settings import settings
from dunnage.numpy.splitting import SplitPlan

RANKS = settings.default.parts.ranks if settings.default.split else 1
DEVICES = os.environ.get(
    "DUNNAGE_TEST_DEVICES", "cpu" if RANKS > 1 else "cpu,cpu,cpu cpu=1,sim:0=3"
)
VALUES = np.random.default_rng(0).normal(size=(64, 64))
on_four_ranks = pytest.mark.skipif(RANKS != 4, reason="counts the messages between four ranks")


@pytest.fixture(params=DEVICES.split(), scope="module")
def device(request):
    return request.param


def counted(work):
    """The profile of a second run."""
    work()
    with dn.profile() as profile:
        work()
    return profile


@pytest.mark.parametrize(
    "view", [lambda a: a, lambda a: a.T, lambda a: a[3:, ::5], lambda a: a.ravel(), lambda a: a[9]]
)
def test_the_blocks_hold_each_point_once(xp, view):
    a = view(xp.array(VALUES))
    counts = np.zeros(a.shape, int)
    for block in a.blocks:
        counts[block.slices] += 1
    assert (counts == 1).all()
    assert {block.rank for block in xp.ones((64, 64)).blocks} == set(range(RANKS))


def test_weights_deal_the_rows_and_a_small_array_stays_whole():
    dnp.configure("cpu=1,sim:0=3,sim:1=0", 1024)
    blocks = (dnp.ones((40 * RANKS, 30)) * 2).blocks[:2]
    assert blocks == ((0, "cpu", np.s_[0:10, 0:30]), (0, "sim:0", np.s_[10:40, 0:30]))
    assert dnp.ones(9).blocks == ((0, "cpu", (slice(0, 9),)),)
    assert len(dnp.ones((400, 30)).sum(0).blocks) == 1


def test_arrays_of_different_devices_mix(xp):
    a = xp.array(VALUES)
    other = a.to_device("sim:1,cpu")
    assert {block.device for block in other.blocks} == {"sim:1", "cpu"}
    assert_same(a + other + a.to_device("cpu"), VALUES + VALUES + VALUES)


@on_four_ranks
def test_a_stencil_takes_one_exchange_of_only_the_cells_that_it_needs(xp):
    u, v = xp.array(VALUES), xp.array(VALUES)
    assert u.blocks[1].slices == np.s_[0:32, 32:64]

    def step():
        w = u[2:, 1:-1] + v[1:-1, :-2] + v[:-2, 1:-1]
        u[1:-1, 1:-1] = w

    profile = counted(step)
    # Of rank 0, the others need only an edge of v each, which is padded to 16 bytes.
    assert (profile.exchanges, profile.bytes_sent) == (1, 8 * 2 * 32)
    profile = counted(lambda: v.__iadd__(xp.roll(u, 2, 0) + xp.roll(u, 1, 0) + xp.roll(u, -1, 1)))
    assert (profile.exchanges, profile.bytes_sent) == (1, 8 * 3 * 32)


@on_four_ranks
@pytest.mark.parametrize(
    ("line", "elements"),
    [
        ("u[:, -1] = u[:, -2]; u[:, 0] = u[:, 1]; u[-1] = 1", 0),
        ("u[:, -1] = u[:, 1]", 32),
        ("w = u.T * 2; w += u.T", 0),
        ("w = u[::2, ::4] + 1", 0),
        ("w = u + u.T", 0),
        ("w = u[:, 32:] + u[:, :32]", 32 * 32),
        ("w = u - u[:, :1]", 32),
        ("w = u.reshape(32, 2, 32, 2).sum((1, 3))", 0),
        ("np.linalg.norm(u), u[::-1].max(), np.vdot(u, u)", 0),
        ("w = np.pad(u, 1)", 0),
        ("mask = np.eye(64, dtype=bool); u[mask] = u[mask] * 2", 300),
        ("w = np.cumsum(u, 1)", 64),
    ],
)
def test_no_more_moves_than_must(xp, line, elements):
    names = {"np": xp, "u": xp.array(VALUES)}
    profile = counted(lambda: exec(line, names))
    assert profile.bytes_sent <= 8 * elements
    assert not profile.gathers


@pytest.mark.parametrize(
    "line",
    [
        "np.einsum('ni,ij,nj->n', a, a[:, ::-1], a)",
        "np.einsum('i,ij,j', a[0].astype('i1'), a, a[1])",
        "np.einsum('ab,bc,cd,d->a', a, a, a.astype('f4'), a[0])",
        "np.einsum('abc->ca', a.reshape(4, 32, 32)), np.einsum('ij->', a > 0)",
        "np.min([a, a.T, a * 2], axis=0), np.sum((a[0], a[1]), 0), np.all([a > 0, a < 3], 0)",
    ],
)
def test_einsum_and_reductions_of_lists_gather_nothing(xp, line):
    whole = np.rint(3 * VALUES)
    with dn.profile() as profile:
        ours = eval(line, {"np": xp, "a": xp.array(whole)})
    assert not profile.gathers
    assert_same(ours, eval(line, {"np": np, "a": whole}), layout=False)


@on_four_ranks
def test_a_product_moves_only_the_smaller_operand(xp):
    a, v = xp.array(VALUES), xp.array(VALUES[0])
    profile = counted(lambda: (a @ v, v @ a))
    assert profile.bytes_sent <= 8 * 4 * 64
    assert_same([a @ v, v @ a], [VALUES @ VALUES[0], VALUES[0] @ VALUES], close=True)


@pytest.mark.parametrize("length", [1, 7, 64, 97])
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_a_long_vector_is_transformed_with_no_gather(xp, name, length):
    x = VALUES.ravel()[:length]
    with dn.profile() as profile:
        result = getattr(xp.fft, name)(xp.array(x), length + 3, norm="ortho")
    assert not profile.gathers
    assert_same(result, getattr(np.fft, name)(x, length + 3, norm="ortho"), close=True)


@on_four_ranks
def test_a_spectral_step_takes_one_exchange_for_each_transform(xp):
    state, damping = [xp.array(VALUES)], xp.array(VALUES[:, :33])

    def step():
        state[0] = xp.fft.irfft2(xp.fft.rfft2(state[0]) * damping)

    step()
    assert counted(step).exchanges == 2


@pytest.mark.parametrize(
    "line",
    [
        "v[np.arange(4094)] = v[2:]; np.add.at(v, np.arange(4095), v[1:]); w = v",
        "w = a[k], a[:, k], a[k[:3]], a[k, 2:], a[[]], a[k.reshape(8, 8)], c[k % 4, :, k % 32]",
        "a[k] = a[::-1]; a[:, k] = v[:64]; np.maximum.at(a, k, a.T); a[[3, 3]] = a[:2]; w = a",
        "np.add.at(c, np.s_[:, k % 32], 1); np.subtract.at(a, [5, 5, 7], a[5]); w = a, c",
        "w = np.array([[1.0, 2], [3, 4]])[k % 2], np.argmax(a, 0, keepdims=1), c.T.argmax(0)",
        "w = a.astype('i1'); w[a > 0] = np.int64(300); w[k > 9] = w[0][None, None]",
    ],
)
@pytest.mark.parametrize("split_bytes", [0, 300])
def test_index_arrays_take_rows_and_may_overlap_their_values(device, line, split_bytes):
    def result(module):
        arrays = {"a": VALUES, "v": VALUES.ravel(), "c": VALUES.reshape(4, 32, 32), "k": index}
        names = {"np": module, **{name: module.array(x) for name, x in arrays.items()}}
        exec(line, names)
        return names["w"]

    dnp.configure(device, split_bytes)
    index = np.random.default_rng(2).integers(0, 64, 64)
    with dn.profile() as profile:
        ours = result(dnp)
    assert not profile.gathers
    assert_same(ours, result(np), layout=False)


def test_what_is_made_of_small_arrays_is_split_once_it_is_large(large):
    x = large.linspace(0, 1, 64)
    spread = large.broadcast_to(x, (64, 64))
    results = [*large.meshgrid(x, x), spread + 1, large.sqrt(spread), large.roll(spread, 1, 1)]
    assert {len(each.blocks) for each in results} == {len(large.ones((64, 64)).blocks)}


def test_a_step_is_not_planned_again_for_an_offset_that_moves(xp, monkeypatch):
    def run(module, steps):
        u, history = fields[module]
        for t in steps:
            for _ in range(12):
                u += module.roll(u, 1, 0) / 8 - module.roll(u, 1, 1) / 8
            history[t] = u[5] * history[t - 1]
            u /= u.max()

    fields = {module: (module.array(VALUES), module.ones((20, 64))) for module in (xp, np)}
    run(xp, range(1, 12))
    planned, make = [], SplitPlan.__init__
    monkeypatch.setattr(SplitPlan, "__init__", lambda *a: planned.append(a[3]) or make(*a))
    run(xp, range(12, 20))
    assert max(planned) <= 3
    run(np, range(1, 20))
    assert_same(*fields.values())


def test_a_route_is_kept_while_its_index_is_unchanged(xp, monkeypatch):
    made, make = [], routes.IndexRoute.__init__
    monkeypatch.setattr(routes.IndexRoute, "__init__", lambda *a: made.append(make(*a)))
    plain, places = VALUES.ravel().copy(), np.random.default_rng(1).integers(0, 4096, 3000)
    a, index = xp.array(plain), xp.array(places)
    for step in range(4):
        for x, i in ((a, index), (plain, places)):
            if step == 2:
                i[7] = 5
            x[i] = x[i] * 2 + np.arange(3000)
        assert_same(a, plain)
    assert len(made) == 4


DRAWS = """
random((50, 60)) | uniform(-1, 3, 999) | normal(2, 3, (7, 9, 30)) | standard_normal(999, 'f4')
integers(9, size=999) | integers(0, 9, 999, 'i4') | integers(9, size=999, dtype='u1')
poisson(np.arange(999))
integers(2, size=999, dtype='u1') | integers(-90, 99, (33, 31), 'i1') | integers(0, 2, 999, bool)
integers(0, 255, 999, 'u1', True) | integers(7, 40000, 999, 'u2') | integers(3, 4, 999, 'i2')
choice([-1, 1], (30, 30)) | choice(5, 999, p=[0.5, 0.5, 0, 0, 0]) | choice(999, 900, False)
gamma(0.3, size=999) | binomial(40, 0.4, 999) | random(999, 'f4') | exponential(size=999)
"""


@pytest.mark.parametrize("bits", ["PCG64", "MT19937"])
def test_random_numbers_are_numpys(xp, bits, monkeypatch):
    monkeypatch.setattr("dunnage.sharded.stores.sliced._SLAB_BYTES", 3000)
    monkeypatch.setattr("dunnage.numpy.namespace.draws._SLAB_NUMBERS", 301)

    def drawn(module):
        generator = module.random.Generator(getattr(np.random, bits)(3))
        module.random.seed(4)
        first = [generator.integers(9, dtype="i4"), module.random.randn(33, 31)]
        lines = DRAWS.strip().replace("\n", " | ").split(" | ")
        own = [eval(f"generator.{line}", {"generator": generator, "np": module}) for line in lines]
        legacy = module.random.rand(999), module.random.randint(7, size=999), module.random.normal()
        narrow = [
            module.random.randint(0, n, 999, t) for n, t in ((2, bool), (5, "i1"), (600, "u2"))
        ]
        return [*first, *own, *narrow, *legacy, module.random.rand()]

    assert_same(drawn(xp), drawn(np))


@pytest.mark.parametrize(
    "line",
    [
        "arange(999), arange(5, -900, -1.1)",
        "arange(0.1, 99, 0.3, dtype='f4'), arange(2.5, 999, dtype=int)",
        "linspace(-1, 0.3, 999), linspace(0, 1, 999, False, True)",
        "linspace(3, 3, 999), linspace(0, 1, 99, dtype='f4')",
        "eye(30, 40, -3), identity(30, int), fft.fftfreq(999, 0.1), fft.rfftfreq(999)",
    ],
)
def test_ranges_have_numpys_bits(xp, line):
    names = ("arange", "linspace", "eye", "identity", "fft")
    assert_same(*(eval(line, {n: getattr(module, n) for n in names}) for module in (xp, np)))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shared", [True, False])
def test_files_are_numpys_whether_or_not_all_ranks_can_open_them(
    xp, order, shared, tmp_path, monkeypatch
):
    if not shared:
        monkeypatch.setattr("dunnage.numpy.namespace.split.sources.all_can_open", lambda *a: False)
    plain = VALUES.reshape(8, 16, 32).copy(order)
    np.save(expected := io.BytesIO(), plain)
    with dn.profile() as profile:
        xp.save(tmp_path / "a", xp.array(plain))
        loaded = [xp.load(tmp_path / "a.npy"), xp.load(io.BytesIO(expected.getvalue()))]
    assert (tmp_path / "a.npy").read_bytes() == expected.getvalue()
    assert not profile.gathers
    assert_same(loaded, [plain] * 2)
    (tmp_path / "a.npy").write_bytes(expected.getvalue()[:-9])
    with pytest.raises(ValueError, match=r"could only read|cannot reshape"):
        xp.load(tmp_path / "a.npy")


@pytest.mark.parametrize("library", ["h5py", "zarr"])
def test_each_rank_reads_its_own_part_of_a_store(xp, library, tmp_path):
    module, a = pytest.importorskip(library), xp.array(VALUES)
    if library == "zarr":
        source = module.create_array(tmp_path / "a", shape=a.shape, dtype="f8", chunks=(10, 12))
        xp.store(a, source)
    else:
        with module.File(tmp_path / "a", "w") as file:
            xp.store(a, file.create_dataset("a", a.shape, "f8"))
        source = module.File(tmp_path / "a")["a"]
    with dn.profile() as profile:
        read = xp.array(source)
    assert profile.bytes_sent < 1000
    assert_same([read, source[...]], [VALUES] * 2)


def test_a_small_part_of_a_huge_array_is_gathered_alone(xp, monkeypatch):
    monkeypatch.setattr("dunnage.numpy.namespace.fallback._MIRRORED_BYTES", 0)
    monkeypatch.setattr("dunnage.numpy.namespace.protocols._PRINTED_BYTES", 0)
    a, plain = xp.array(VALUES), VALUES.copy()
    assert (repr(a), str(a)) == (repr(plain), str(plain))
    for module, x in ((xp, a), (np, plain)):
        module.put(x[:, 3], [0, 40], module.median(x[5]))
    assert_same(a, plain)
    with pytest.raises(ValueError, match="too large to gather"):
        xp.trim_zeros(a[5])


def test_after_a_failure_each_array_is_right_or_raises(xp, monkeypatch):
    kept, changed = xp.array(VALUES), xp.array(VALUES)
    xp.synchronize()
    with monkeypatch.context() as patch:
        patch.setattr(dn.memory.Arena, "take", lambda *a, **k: bytearray(1 << 62))
        changed[1:] += changed[:-1]
        new = kept * 2
        with pytest.raises(MemoryError):
            new.sum()
    for lost in (changed, new):
        with pytest.raises(MemoryError, match="could not be computed"):
            lost.sum()
    with pytest.raises(MemoryError):
        xp.empty(math.prod([10**5] * 3))
    assert_same(xp.roll(kept, 1, 0) * 2, np.roll(VALUES, 1, 0) * 2)
