"""Every ufunc, on every type, against NumPy; and the accuracy of the elementary functions."""

import numpy as np
import pytest
from like_numpy import assert_same

import dunnage as dn
from dunnage.expressions import has_operation

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

UFUNCS = sorted({f.__name__ for f in vars(np).values() if type(f) is np.ufunc and not f.signature})
ROUNDED = """arccos arccosh arcsin arcsinh arctan arctan2 arctanh cbrt cos cosh deg2rad degrees
exp exp2
expm1 float_power hypot log log10 log1p log2 logaddexp logaddexp2 power rad2deg radians sin sinh tan
tanh""".split()  # noqa: SIM905
# The sign of a zero that comes from two zeros is open.
EXTREMES = ("maximum", "minimum", "fmax", "fmin")


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        some = [
            low,
            low + 1,
            -65,
            -8,
            -3,
            -1,
            0,
            1,
            2,
            3,
            7,
            8,
            31,
            32,
            63,
            64,
            100,
            high - 1,
            high,
        ]
        return np.array([n for n in some if low <= n <= high], dtype)
    info = np.finfo(dtype)
    sizes = [
        0,
        info.smallest_subnormal,
        info.tiny,
        0.1,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        77.7,
        info.max,
        np.inf,
    ]
    return np.array([*sizes, *np.negative(sizes), np.nan], dtype)


def failures(check, cases):
    found = []
    for case in cases:
        try:
            check(case)
        except AssertionError as error:
            found.append(f"{case}: {str(error)[:600]}")
    return print(*found, sep="\n") or found


def ulps(ours, exact):
    """Where the exact value rounds to no finite number, ours must be the same."""
    rounded = exact.astype(ours.dtype)
    special = ~np.isfinite(rounded)
    np.testing.assert_array_equal(ours[special], rounded[special])
    zero = (exact == 0) & (ours == 0)
    assert (np.signbit(ours) == np.signbit(exact))[zero].all()
    step = np.spacing(abs(rounded) / 2).astype(exact.dtype) * 2
    step = np.maximum(
        np.where(abs(rounded) < 2 * np.finfo(ours.dtype).tiny, 0, step),
        np.finfo(ours.dtype).smallest_subnormal,
    )
    return (abs(ours - exact) / step)[~special].max(initial=0)


@pytest.mark.parametrize("code", ["?", "i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8"])
def test_each_ufunc_has_numpys_values_at_the_edges_of_each_type(xp, code):
    values = edge_values(np.dtype(code))
    grids = [each.ravel() for each in np.meshgrid(values, values)]
    ours, results = list(map(xp.array, grids)), {}
    for name in UFUNCS:
        ufunc = getattr(np, name)
        try:
            expected = ufunc(*grids[: ufunc.nin])
        except (TypeError, ValueError) as error:
            with pytest.raises(type(error)):
                ufunc(*ours[: ufunc.nin])
            continue
        if code[0] == "f" or name not in ROUNDED:
            results[name] = ufunc(*ours[: ufunc.nin]), expected

    def check(name):
        result, expected = results[name]
        if name in ROUNDED:
            assert result.dtype == expected.dtype
            error = ulps(np.asarray(result), expected.astype("g"))
            if error > 4 and name == "logaddexp":
                # Near 0, NumPy's own result has lost more than that.
                error = ulps(np.asarray(result), np.logaddexp(*grids, dtype="g"))
            assert error <= 4
        else:
            assert_same(*(x + 0 if name in EXTREMES else x for x in (result, expected)))

    assert not failures(check, results)


def whole_range(dtype, generator):
    """Any bits, and then more where the functions change most."""
    count = 30_000
    bits = generator.integers(0, 256, count * dtype.itemsize, "u1").view(dtype)
    near_one = 1 + generator.normal(size=count) * 10.0 ** generator.uniform(-16, 0, count)
    turns = generator.integers(1, 10**6, count) * (np.pi / 2)
    spread = [generator.uniform(-top, top, count) for top in (1, 4, 25, 110, 760, 1100)]
    return generator.permutation(
        np.concatenate([bits, near_one, -near_one, turns, *spread], dtype=dtype)
    )


@pytest.mark.parametrize("code", ["f4", "f8"])
@pytest.mark.parametrize("name", [name for name in ROUNDED if has_operation(name, "f")])
def test_a_fused_function_is_within_3_ulp_over_its_whole_range(xp, name, code):
    ufunc, generator = getattr(np, name), np.random.default_rng(0)
    operands = [whole_range(np.dtype(code), generator) for _ in range(ufunc.nin)]
    ours = list(map(xp.array, operands))
    with dn.profile() as profile:
        result = ufunc(*ours)
    assert (profile.kernels, profile.gathers) == (1, 0)
    assert ulps(np.asarray(result), ufunc(*(x.astype("g") for x in operands))) <= 3


@pytest.mark.parametrize("code", ["f4", "f8"])
def test_division_and_roots_have_numpys_bits_over_their_whole_range(xp, code):
    x, y = (whole_range(np.dtype(code), np.random.default_rng(seed))[:50_000] for seed in (1, 2))
    for work in (np.divide, np.floor_divide, np.remainder, np.fmod, lambda x, y: x * y + x / 8):
        assert_same(work(xp.array(x), xp.array(y)), work(x, y))
    for exponent in (0.5, 2, -1):
        assert_same(xp.array(x) ** exponent, x**exponent)


def test_logarithms_and_powers_are_exact_where_they_can_be(xp):
    counts = np.arange(-20, 23.0)
    assert_same(xp.log10(xp.array(10 ** counts[20:])), counts[20:])
    assert_same(xp.log2(xp.exp2(xp.array(counts * 40))), counts * 40)
    assert_same(xp.array(counts) ** 5, counts**5)


@pytest.mark.parametrize("code", ["c8", "c16"])
def test_complex_functions_are_near_numpys_and_have_its_special_values(xp, code):
    parts = [0, -0.0, 0.3, -1, 2.5, 90, -710, 710, np.inf, -np.inf, np.nan]
    z = np.array([complex(a, b) for a in parts for b in parts], code)
    grids = [each.ravel() for each in np.meshgrid(z, z)]
    z = np.concatenate(
        [z, np.prod(np.random.default_rng(0).normal(size=(3, 999, 2)) @ [1, 1j], 0)], dtype=code
    )

    def check(ufunc):
        operands = grids if ufunc.nin == 2 else [z]
        ours, theirs = np.asarray(ufunc(*map(xp.array, operands))), ufunc(*operands)
        assert ours.dtype == theirs.dtype
        finite = np.isfinite(theirs)
        for part in (np.real, np.imag):
            special = ~np.isfinite(part(theirs))
            np.testing.assert_array_equal(
                part(ours)[special], part(theirs)[special], ufunc.__name__
            )
        info = np.finfo(code)
        # Some of NumPy's own results are far from exact.
        references = theirs.astype("G"), ufunc(*(x.astype("G") for x in operands)).astype("G")
        near = [abs(ours - each) <= 4 * info.eps * abs(each) + info.tiny for each in references]
        assert (near[0] | near[1])[finite].all(), [
            x[finite & ~near[0] & ~near[1]] for x in operands
        ]

    ufuncs = [getattr(np, name) for name in UFUNCS]
    assert not failures(
        check, [f for f in ufuncs if any(t.startswith("D" * f.nin + "-") for t in f.types)]
    )


TYPES = ["?", "i1", "u1", "i2", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("source", TYPES)
def test_casts_have_numpys_bits(xp, source):
    values = np.array([0, 1, 2.5, 3.5, 100.9, 127, 1e-8, 0.999]).astype(source).repeat(5)
    for target in TYPES:
        given = values
        if source[0] in "?iu" or target[0] in "?fc":
            given = np.concatenate([values, edge_values(values.real.dtype)], dtype=source)
        assert_same(xp.array(given).astype(target), given.astype(target), note=target)


@pytest.mark.parametrize("code", ["f4", "f8", "c16"])
@pytest.mark.parametrize(("shape", "axis"), [((400_000,), None), ((7, 50_000), 1), ((9000, 40), 0)])
def test_a_sum_is_at_least_as_accurate_as_numpys(xp, code, shape, axis):
    values = (np.random.default_rng(0).random(shape) + 0.1).astype(code)
    exact = values.astype("G").sum(axis)
    errors = [np.max(abs(np.asarray(x.sum(axis)) - exact)) for x in (xp.array(values), values)]
    assert errors[0] <= max(errors[1], np.spacing(np.max(abs(values.sum(axis)))) / 2)


def test_a_product_does_not_overflow_where_numpys_does_not(xp):
    for values in (
        np.arange(20_000.0),
        np.tile([2, 0.5], 10_000),
        np.tile([1e200, 1e-200], (40, 6)).T,
    ):
        for work in (np.prod, np.cumprod, lambda x: x.prod(0), lambda x: (x + 0j).prod()):
            assert_same(work(xp.array(values)), work(values), close=True, layout=False)


def test_another_librarys_ufunc_is_not_taken_for_numpys_of_that_name(xp):
    special = pytest.importorskip("scipy.special")
    seen, values = [], np.linspace(-1, 1, 50)
    assert_same(special.expm1(xp.array(values)), special.expm1(values))
    with dn.profile() as profile:
        kept = special.exp2(xp.array(values))
    assert (profile.kernels, kept.dtype) == (0, float)
    np.frompyfunc(lambda x, y: seen.append(x), 2, 1)(xp.array(values), 1)
    assert seen == values.tolist()


def test_subnormal_numbers_are_not_taken_for_zeros(xp):
    tiny = np.array([0, 3, 0, 9, 1, -2], "f4").repeat(50) * np.float32(1e-42)
    for work in (np.nonzero, np.argmax, np.argmin, np.cumsum, np.sort, lambda x: np.isin(x, x[:1])):
        assert_same(work(xp.array(tiny)), work(tiny), layout=False)


def test_a_sum_has_the_same_bits_on_any_number_of_threads(xp):
    values, before = (
        xp.array(np.random.default_rng(0).normal(size=(900, 700))),
        dn.get_num_threads(),
    )
    try:
        sums = [
            dn.set_num_threads(n) or np.asarray(values.sum(0) * values.sum()) for n in (1, 2, 5)
        ]
    finally:
        dn.set_num_threads(before)
    assert_same(sums[1:], sums[:2])
