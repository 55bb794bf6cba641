"""NumPy's functions and methods, one line each: the same values, layouts, views and errors."""

import inspect
import re
import warnings

import numpy as np
import pytest
from like_numpy import assert_same

import dunnage as dn
import dunnage.numpy as dnp
from dunnage.numpy.namespace import table


def names_for(module):
    generator = np.random.default_rng(0)
    arrays = {
        "a": generator.normal(size=(24, 30)),
        "b": generator.normal(size=(24, 30)),
        "f": np.asfortranarray(generator.normal(size=(24, 30)).astype("f4")),
        "c": generator.normal(size=(6, 20, 3)),
        "v": generator.normal(size=300),
        "z": generator.normal(size=(12, 16)) + 1j * generator.normal(size=(12, 16)),
        "i": generator.integers(0, 20, 300),
        "k": generator.integers(-9, 9, (24, 30), "i2"),
        "s": generator.normal(size=(16, 16)) + 20 * np.eye(16),
    }
    return {"np": module, "numpy": np, **{name: module.array(x) for name, x in arrays.items()}}


def result_of(line, names):
    *statements, last = line.split("; ")
    for statement in statements:
        exec(statement, names)
    return eval(last, names)


def lines(text):
    return [line.strip() for line in text.replace(" | ", "\n").splitlines() if line.strip()]


EXACT = lines("""
np.zeros((40, 9), 'i2', 'F') | np.ones(300, bool) | np.full((20, 20), 2.5) | np.full((24, 30), a[0])
np.zeros_like(f) | np.ones_like(a.T, int) | np.full_like(k, 3.7, shape=(30, 30))
np.empty_like(c).shape
np.arange(400) | np.linspace(0, 1, 300) | np.eye(20, k=1) | np.indices((20, 30))
np.ndarray((30, 30)).shape
np.meshgrid(v, i) | np.meshgrid(v[:30], v[:9], indexing='ij') | np.mgrid[0:20, 0:1:30j]
np.ogrid[:200, :300]
np.fromfunction(lambda i, j: i * 2 + j, (30, 20)) | np.array([a, b])
np.array([[a, b], [b, f]], 'f4')
np.array(a.T) | np.array(a.T, order='C') | np.asarray(a) is a | np.ascontiguousarray(f)
np.asfortranarray(a)
np.array(v, ndmin=3) | np.copy(f) | f.copy() | np.astype(a, 'f2') | a.astype(int)
a.T | c.mT | a.reshape(-1, 4, 3) | a.T.reshape(-1) | f.reshape(30, 24, order='F') | f.ravel('K')
f.flatten()
np.moveaxis(c, 0, -1) | np.rollaxis(c, 2) | c.swapaxes(0, 1) | np.expand_dims(a, (0, 2)).squeeze()
np.flip(c, (0, 2)) | np.fliplr(a) | np.flipud(a) | np.rot90(a) | np.diagonal(a, 2)
np.matrix_transpose(c)
np.split(a, 3) | np.array_split(v, 7) | np.hsplit(a, 2) | np.vsplit(a, 2) | np.dsplit(c, 3)
np.unstack(c)
np.atleast_1d(v) | np.atleast_2d(v) | np.atleast_3d(a) | np.broadcast_to(v, (3, 300))
np.transpose(c, (1, 0, 2))
np.broadcast_arrays(v[:, None], i) | z.real | np.imag(z) | a.imag | z.view('f8') | a.view('u1')
z.conj()
np.lib.stride_tricks.sliding_window_view(v, 5)
np.lib.stride_tricks.as_strided(v, (10, 20), (16, 8))
np.ndim(a), np.shape(a), np.size(a), np.iscomplexobj(z)
np.result_type(k, f), np.can_cast(k, 'f4'), len(a)
np.shares_memory(a[::2], a[1::2]), np.may_share_memory(a[::2], a[1::2]), np.shares_memory(a, b)
a[3].base is a, a.base, a.T.flags.f_contiguous, a[1:].flags.owndata, a.flags['WRITEABLE'], a.nbytes
np.roll(a, 7) | np.roll(f, (1, -2), (0, 1)) | np.roll(np.roll(a, 5, 1)[:, ::-2] + 1, 3, 1)
np.concatenate([a, f], 1) | np.concatenate([f, f]) | np.concatenate((a, v), None) | np.append(v, i)
np.stack([a, b], -1) | np.hstack([v, i]) | np.vstack([a, k]) | np.dstack([a, b])
np.column_stack([v, i])
np.block([[a, b], [k, f]]) | np.tile(a, (2, 3)) | np.repeat(a, 3, 1) | np.repeat(v, i)
np.kron(a, k[:2, :2])
np.pad(a, 2) | np.pad(f, ((1, 2), (3, 0)), 'edge') | np.pad(a, 40, 'wrap') | np.pad(a, 3, 'reflect')
np.pad(k, 3, 'symmetric') | np.diff(a, 2, 0) | np.diff(i, prepend=0) | np.gradient(a, 0.1)
np.gradient(v, edge_order=2)
np.outer(v, i) | np.add.outer(v, i) | np.tril(a, 2) | np.triu(f) | np.cross(c, c[::-1])
np.polyval([1, 2, 3], v)
np.where(a > 0, a, k) | np.where(k, 1, 2.5) | np.clip(a, -1, b) | k.clip(0) | np.round(a, 2)
np.around(f)
np.nan_to_num(a / k) | np.isclose(a, a + 1e-9 * k) | np.allclose(a, b) | np.array_equal(a, a.copy())
np.select([a > 1, a < -1], [a, b], 7) | np.isposinf(a / k) | np.isneginf(a / k) | divmod(a, b)
k**2 | 2 ** abs(k)
a.max(), np.min(k), f.max(0), np.amin(c, (0, 2), keepdims=True), np.ptp(a, 1), np.amax(v, initial=9)
k.sum(), k.sum(0), np.prod(k[:3], 0), np.any(a > 2, 1), np.all(k)
np.count_nonzero(k, 0), np.trace(k)
np.sum(k, where=a > 0) | np.max(a, 1, where=k > 0, initial=-9) | np.bitwise_xor.reduce(i) | c.sum(2)
a[:, :9].sum(1)
np.fft.fftshift(a) | np.fft.ifftshift(v) | np.fft.fftfreq(300) | a[5, 7] | a[-1, -1].item()
a.item(77) | 3 in k
np.add(a, 1, out=b); b | np.multiply(a, k, out=f, where=k > 0); f | np.add(k, k, dtype='f4')
np.sum(k, 0, out=i[:30]); i
a[a > 0] = 0; a | a[k[:, 0] > 0] = b[0]; a | a[a > 0] += 1; a | v[i] = np.arange(300); v
a[i[:9], i[9:18]] = -1; a
a[:, i[:5]] = b[:, :5]; a | np.add.at(v, i, v.copy()); v | np.maximum.at(k, (i, i), 5); k
np.subtract.at(a, i, 1); a
np.copyto(a, k, where=b > 0); a | a.fill(2); a | z.imag = 1; z | a.flat[::31] = 0; a
a.shape = 8, 90; a
a[1:] = a[:-1]; a | a += a[::-1]; a | s[...] = s.T; s | np.split(a, 2)[1][...] = 4; a
v[:3] = [1, 2, 3]; v
np.array([i + 2**60, v], int) | a.flat == a[0, 0]
np.round(v, 2, out=v); v | v.round(1, v); v | np.round(z, 1) | np.round(k * 9, -1) | a.flat[37]
np.concatenate([a[:4], k[4:]], out=b); b | np.divmod(a, 3, out=(a, b)); a, b
np.add(f, 1, order='C')
np.sum(k, 0, out=v[:30]); v | a.view(np.ndarray) | a.flags == b.flags
""")
BY_LIBRARY = lines("""
v.take(i, out=v); v | np.take(v, i * 99, mode='wrap') | np.argmax(a, 0, i[:30]); i
np.histogram(i, [0, 3, 9.5, 19]) | np.histogram(f, 5, (-1, 1), True) | a.flat[a.ravel() > 0]
np.bincount(i) | np.bincount(i, v, 30) | np.histogram(v, 7) | np.cumsum(k, 1)
np.cumulative_sum(i, include_initial=True)
np.argmax(a), a.argmin(1) | np.nonzero(k) | np.where(a > 1) | np.flatnonzero(k)
np.searchsorted(np.sort(v), a)
np.sort(f, 0) | np.argsort(i, stable=True) | v.sort(); v | np.isin(k, i) | np.take(a, i, 1)
np.compress(v > 0, i)
a[a > 0] | a[i] | a[i, -i] | c[:, i[:4], 1:] | np.take_along_axis(a, abs(k), 1) | list(v[:3])
repr(np.tile(a, (4, 4)))
""")
CLOSE = lines("""
np.histogram(a, 4, weights=b) | np.fft.fft(z.copy(), None, -1, None, z); z
a.sum(), f.sum(1), a.mean(), np.mean(f, 0), np.std(a, 1, ddof=1), np.var(z)
z.sum(0), np.average(v, weights=i)
np.linalg.norm(a), np.linalg.norm(v, 1), np.linalg.norm(z, axis=0)
np.linalg.vector_norm(c), np.linalg.matrix_norm(c)
a @ b.T | v @ v | np.dot(a, b[0]) | np.vdot(z, z) | np.inner(a, b) | np.vecdot(z, z)
np.tensordot(a, b.T, 1) | s @= s; s
np.einsum('ij,kj->ik', a, b) | np.trapezoid(a) | np.sinc(a) | np.angle(z) | np.cumsum(v)
np.cumprod(c, 1) | np.arcsinh(a)
np.fft.fft2(z) | np.fft.ifft(z, axis=0) | np.fft.rfftn(c) | np.fft.irfft(np.fft.rfft(f))
np.fft.hfft(z, norm='ortho')
np.linalg.solve(s, s[0]) | np.linalg.inv(s) | np.linalg.det(s) | np.linalg.cholesky(s @ s.T)
np.linalg.eigvalsh(s)
""")
GATHERING = lines("""
rows = [a, (b, 1), f, k]; np.random.default_rng(0).shuffle(rows); rows | a.flat[::7] = v; a
np.any(a, ()) | np.var(v[0, ...]) | np.cross(c[0, 0], [1, 0, 0])
np.put_along_axis(a, i[:3], -9, None); a | np.dot(a, np.ones(30, object)).astype(float) | bytes(k)
np.dot(a, np.ma.masked_less(b[0], 0)).mask | v == np.array(['a']) | np.sum(k, np.array(0))
np.array(['2020'], 'M8[D]') + i | m = np.ma.masked_array(v, v < 0); v[0] = 7; m *= 2; v
np.frombuffer(bytes(4004), offset=4).reshape(20, 25).T
numpy.lib.stride_tricks.as_strided(a[:, 0], (9, 2), (240, 240))
np.median(a, 0) | np.unique(k, return_counts=True) | np.linalg.qr(s) | np.interp(v, [0, 1], [2, 3])
a.tolist() | np.r_[v, 1] | k.astype(str)
np.fill_diagonal(s, 0); s | np.put(a, i, v); a | np.place(a, k > 0, v); a
a.byteswap(True); a.view('i8') | np.cov(a)
np.random.seed(1); np.random.shuffle(v); v | np.random.default_rng(1).normal(a)
np.random.RandomState(2).rand(30, 30)
np.einsum('ii->i', s)[...] = 1; s | d = np.diag(a); a += 1; d | np.trim_zeros(v)[...] = 3; v
np.ma.array(a)[0] = 1; a
m = np.ma.array(a); a += 1; m.data.sum() > 700
w = np.nditer(v, op_flags=['readwrite']); next(w)[...] = 5; v
a.view('V8')[0] = b.view('V8')[1]; a | v.resize(400, refcheck=False); v | np.maximum.accumulate(v)
np.add.reduceat(v, i)
""")
WRONG = lines("""
a + v | a[24] | a[0, 0, 0] | a[i + 20] | a[v > 0] | a[1.5] | a[...] = v; a | k += a; k | k + 70_000
k[0] = 70_000; k
k ** -1 | k ** k | a.reshape(7) | a.sum(2) | a[:0].max() | bool(a) | int(v) | a @ a | ~a
np.concatenate([a, v])
np.zeros(-1) | np.zeros((2.5, 300)) | np.broadcast_to(v, (3, 300))[0] = 1; v | a.T.shape = -1; a
np.roll(a, 1, 2) | hash(a)
a.astype(int, casting='safe') | a[i] = v; a | np.bincount(k[0]) | np.linalg.cholesky(-s)
a[0, 0] = v; a | k[0] = np.nan; k
a.flags.writeable = False; a += 1; a | np.asarray(a, 'f4', copy=False) | np.take(v, i + 290)
i[:2].item() | del v[0]; v
np.zeros(10**15)
""")


def check(line, device, **options):
    ours = names_for(dnp)
    with warnings.catch_warnings(action="ignore"):
        expected = result_of(line, names_for(np))
        with dn.profile() as profile:
            result = result_of(line, ours)
    # CuPy lays out the results of its functions in its own way.
    assert_same(result, expected, layout=device == "cpu" or line in EXACT, **options)
    return profile.gathers


@pytest.mark.parametrize("line", EXACT + BY_LIBRARY + CLOSE)
def test_it_gives_numpys_result_with_no_gather(xp, device, line):
    gathers = check(line, device, close=line in CLOSE)
    assert not gathers


def test_split_arrays_gather_only_to_sort_search_and_solve():
    dnp.configure("cpu,cpu,cpu", 0)
    for line in EXACT + BY_LIBRARY + CLOSE + GATHERING:
        close = line not in EXACT + BY_LIBRARY or "bincount" in line or ".sum(" in line
        gathers = check(line, "split", close=close, note=line)
        assert not gathers or line in GATHERING or re.search(r"sort|isin|linalg.[cdeis]", line), (
            line
        )


@pytest.mark.parametrize("line", GATHERING)
def test_any_other_function_runs_in_numpy_and_loses_no_write(xp, device, line):
    check(line, device, close=True)


@pytest.mark.parametrize("split_bytes", [1024, 1 << 20])
def test_small_and_large_arrays_mix(device, split_bytes):
    dnp.configure(device, split_bytes)
    for line in EXACT + BY_LIBRARY + CLOSE + GATHERING:
        check(line, device, close=line in CLOSE + GATHERING or ".sum(" in line, note=line)


@pytest.mark.parametrize("line", WRONG)
def test_an_error_is_numpys_and_changes_nothing(xp, line):
    theirs, ours = names_for(np), names_for(dnp)
    with pytest.raises(Exception) as expected:  # noqa: PT011
        result_of(line, theirs)
    with pytest.raises(MemoryError if "10**15" in line else expected.type) as error:
        result_of(line, ours)
    if expected.type is IndexError:
        assert str(error.value) == str(expected.value)
    for name in "akvs":
        assert_same(ours[name], theirs[name])


@pytest.mark.parametrize("module", ["", "fft", "linalg", "random", "lib.stride_tricks", "testing"])
def test_every_public_name_is_there(module):
    theirs, ours = (
        __import__(f"{root}.{module}".strip("."), fromlist=["_"])
        for root in ("numpy", "dunnage.numpy")
    )
    for name in getattr(theirs, "__all__", [n for n in dir(theirs) if n[0] != "_"]):
        original = getattr(theirs, name)
        if inspect.isfunction(original):
            assert inspect.signature(getattr(ours, name)) == inspect.signature(original)
        assert callable(getattr(ours, name)) == callable(original)


def test_every_attribute_of_an_array_is_there():
    names = [name for name in dir(np.ndarray) if name[0] != "_" and hasattr(np.eye(2), name)]
    assert not [name for name in names if not hasattr(dnp.eye(2), name)]


def test_numpys_own_functions_dispatch_to_ours(xp):
    a = xp.ones((20, 30))
    with dn.profile() as profile:
        results = [
            np.roll(a, 1, 0),
            np.sin(a),
            np.stack([a, a]),
            np.ones(9, like=a),
            np.ones(30) + a,
        ]
    assert {type(result) for result in results} == {xp.ndarray}
    assert profile.gathers == 0


def test_the_table_names_no_function_twice():
    lists = (table.VIEWS, table.FUSED, table.GROWING, table.THROUGH_DELEGATED, table.DELEGATED)
    names = " ".join(lists).split() + [name for own in table.OWN.values() for name in own]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("devices", ["cpu,cpu,cpu", "sim:0"])
@pytest.mark.parametrize(
    "line",
    [
        "a[k.T] = v.T",
        "a[k.T] = v.T.copy()",
        "a[k.transpose(1, 0, 2)[::-1]] = v.transpose(1, 0, 2)",
        "a[k[0].T] = v[0, 0]",
        "a[k[0].T] = v[0, :, :1].T",
        "a.reshape(3, 4)[k.T % 3, k.T // 3] = v.T",
        "a.reshape(3, 4)[k.T % 3, k % 4] = v.T",
        "a.reshape(3, 4)[1, k.T % 4] = v.T",
        "a.reshape(1, 12)[:, k.T] = v.T",
        "a.reshape(6, 2)[k.T % 6] = v.T[..., None]",
        "a[k.T.astype('i2')] = v.T.astype('f4')",
        "np.subtract.at(a, k.T, v.T)",
        "a[...] = -0.0; np.add.at(a, k.ravel(), (k.ravel() % 3 - 1.0) * 0); a = np.signbit(a)",
    ],
)
@pytest.mark.parametrize("split_bytes", [0, 90])
def test_a_repeated_index_leaves_numpys_value(devices, line, split_bytes):
    def result(module):
        random = np.random.default_rng(5)
        arrays = {"k": random.integers(11, size=(5, 5, 5)), "v": random.random((5, 5, 5))}
        names = {"np": module, "a": module.zeros(12)}
        exec(line, names := names | {name: module.array(x) for name, x in arrays.items()})
        return names["a"]

    dnp.configure(devices, split_bytes)
    assert_same(result(dnp), result(np))
