import math
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from arrays import twin_of
from gravitation import close

import dunnage as dn
from dunnage.kernel import counts
from dunnage.nbody import math as m, pairwise

RNG = np.random.default_rng(0)
RECORD = np.dtype([("name", "S5"), ("kind", "i2"), ("position", ">f8", 3), ("q", "f4")])


def records(n):
    made = np.zeros(n, RECORD)
    made["kind"], made["position"], made["q"] = (
        RNG.integers(-2, 2, n),
        RNG.random((n, 3)),
        RNG.random(n),
    )
    return made


def lopsided(target, source, *, box, power=3):
    d = source.position - target["position"]
    d = d - box * m.rint(d / box)
    r = m.sqrt(m.dot(d, d))
    near = (r < 0.4) & ~(target.kind == source.kind)
    return {
        "force": m.where(near, source.q * d / r**power, 0),
        "count": near,
        "odd": [abs(d[0]) - target.q * 2, m.maximum(d[1], -source.q) * np.cos(d[2]), sum(d)],
        "powers": r**1.5 + r**-2 + 2.0**source.q + r**0.3 - m.floor(3 * d[0]) + m.minimum(r, 0.3),
    }


def by_loops(function, targets, sources, **constants):
    def body(record):
        fields = {name: np.asarray(record[name], float)[()] for name in ("kind", "position", "q")}
        return type("Body", (SimpleNamespace,), {"__getitem__": lambda s, n: fields[n]})(**fields)

    own, others = (
        list(map(body, each)) for each in (targets, targets if sources is None else sources)
    )
    rows = [
        [function(t, s, **constants) for j, s in enumerate(others) if sources is not None or i != j]
        for i, t in enumerate(own)
    ]
    return {key: np.array([np.sum([r[key] for r in row], 0) for row in rows]) for key in rows[0][0]}


@pytest.mark.parametrize("apart", [False, True])
def test_any_function_of_any_layout_agrees_with_loops(device, apart):
    targets, sources, box = records(71), records(45) if apart else None, np.array([1, 0.9, 0.7])
    columns = apart and {name: np.asfortranarray(sources[name]) for name in RECORD.names}
    sums = pairwise(lopsided)(twin_of(targets, device), columns or None, box=box)
    for key, expected in by_loops(lopsided, targets, sources, box=box).items():
        close(sums[key], expected, 1e-13)


@pytest.mark.parametrize("real", ["f8", "f4"])
def test_elementary_functions_are_numpys(device, real):
    wide = np.ldexp(
        RNG.random(500), RNG.integers(np.finfo(real).minexp - 20, np.finfo(real).maxexp, 500)
    )
    special = [
        0,
        -1,
        np.inf,
        -np.inf,
        np.nan,
        1,
        88.5,
        -103,
        709.5,
        -744,
        6381956970095103 * 2.0**797,
    ]
    with np.errstate(over="ignore"):
        x = [RNG.normal(size=500) * 30, RNG.normal(size=500), wide, -wide, special]
        x = np.concatenate(x).astype(real)
    names = ("exp", "log", "sin", "cos", "rsqrt")
    results = pairwise(lambda t, s: tuple(getattr(m, name)(t.x) for name in names))(
        {"x": dn.asarray(x, device)}, {"none": [0]}
    )
    eps, exact = np.finfo(real).eps, x.astype(np.longdouble)
    with np.errstate(all="ignore"):
        for name, result in zip(names, results, strict=True):
            actual, expected = dn.asarray(result, "cpu"), getattr(m, name)(exact).astype(real)
            least = np.finfo(real).smallest_subnormal
            np.testing.assert_allclose(actual, expected, 3 * eps, least, err_msg=name)


def each_of(function, device, **fields):
    """A function of a target alone, as it comes out of a sum over one source."""
    sums = pairwise(lambda t, s: function(t))
    fields = {name: dn.asarray(values, device) for name, values in fields.items()}
    return dn.asarray(sums(fields, {"none": [0]}), "cpu")


def anywhere(real, count):
    limits = np.finfo(real)
    powers = RNG.integers(limits.minexp - limits.nmant, limits.maxexp, count)
    return np.ldexp(RNG.uniform(-1, 1, count), powers).astype(real)


SPECIAL = [0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 2.5, 1e30, -1e30, 1e-40, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("real", ["f8", "f4"])
def test_powers_are_numpys(device, real):
    wide, limit = abs(anywhere(real, 2000)), np.log(np.finfo(real).max)
    near = 1 + RNG.normal(size=2000) * 10.0 ** RNG.integers(-6, 0, 2000) / 5
    x = np.concatenate([wide, near, np.repeat(SPECIAL, len(SPECIAL))]).astype(real)
    with np.errstate(all="ignore"):
        y = RNG.uniform(-1.1, 1.1, 4000) * limit / np.log(x[:4000])
        y = np.concatenate([y, SPECIAL * len(SPECIAL)]).astype(real)
        wanted = np.power(x.astype(np.longdouble), y).astype(real)
    found = each_of(lambda t: t.x**t.y, device, x=x, y=y)
    np.testing.assert_allclose(found, wanted, np.finfo(real).eps, np.finfo(real).smallest_subnormal)


@pytest.mark.parametrize("real", ["f8", "f4"])
def test_a_power_that_a_float_can_hold_is_exact(device, real):
    most = 2 ** (np.finfo(real).nmant + 1)
    x, n = np.array([(x, n) for x in range(-99, 99) for n in range(54) if abs(x) ** n < most]).T
    found = each_of(lambda t: t.x**t.n, device, x=x.astype(real), n=n.astype(real))
    assert found.tolist() == (x**n).tolist()
    assert each_of(lambda t: m.floor(2**t.n), device, n=np.arange(50)).tolist() == [
        2**n for n in range(50)
    ]


@pytest.mark.parametrize("power", [-0.5, 1.5, -2.5, 0.3, 17, -101, np.inf])
def test_constant_powers_have_numpys_special_values(power):
    x = np.array(SPECIAL)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(each_of(lambda t: t.x**power, "cpu", x=x), x**power, 1e-15)


@pytest.mark.parametrize("real", ["f8", "f4"])
def test_remainders_are_exact_for_any_quotient(device, real):
    x, y = (
        np.concatenate([anywhere(real, 3000), RNG.normal(size=1000), edge]).astype(real)
        for edge in (np.repeat(SPECIAL, len(SPECIAL)), SPECIAL * len(SPECIAL))
    )
    x[3000:3500] = y[3000:3500] * RNG.integers(-9, 9, 500)
    with np.errstate(all="ignore"):
        for function in (np.remainder, np.floor_divide):
            found = each_of(lambda t, f=function: f(t.x, t.y), device, x=x, y=y)
            np.testing.assert_array_equal(found, function(x, y))


def test_exact_guards_hold(device):
    @pairwise
    def guarded(t, s):
        squared = m.dot(s.x - t.x, s.x - t.x)
        flags = m.where(t.flag, s.flag, ~s.flag) & t.flag
        return m.sqrt(m.maximum(squared, 1e-9) - squared), m.minimum(1 / (s.k - t.k), 5), flags

    fields = {"x": RNG.random((20, 3)), "k": np.ones(20), "flag": np.arange(20) < 3}
    sums = guarded({name: dn.asarray(array, device) for name, array in fields.items()})
    for actual, expected in zip(
        sums, (np.zeros(20), np.full(20, 95), 2 * fields["flag"]), strict=True
    ):
        close(actual, expected, 0)
    with pytest.raises(OverflowError, match="'id'"):
        pairwise(lambda t, s: t.id == s.id)({"id": 2**60 + np.arange(3)})


def test_the_two_directions_share_their_work():
    nodes = dn.nbody.newton._program(True).nodes
    assert [sum(node[0] == name for node in nodes) for name in ("quick_rsqrt", "-")] == [1, 3]


def test_new_constants_and_sizes_compile_nothing_and_globals_are_read_anew():
    scale = [1.5]
    pairwise(lambda target, source: source.x)({"x": np.ones(3)})  # Moving three numbers in.

    @pairwise
    def spring(target, source, *, stiffness):
        return scale[0] * stiffness * (source.x - target.x)

    assert spring({"x": [0.0, 1.0]}, stiffness=2).tolist() == [3, -3]
    before, scale[0] = counts.total(), 0.5
    assert spring({"x": [0.0, 1.0, 5.0]}, stiffness=3).tolist() == [9, 4.5, -13.5]
    assert counts.total() == before


def test_empty_sets_and_precision(device):
    ones = pairwise(lambda t, s: t.x * 0 + 1)
    x = dn.asarray(np.zeros(3, "f4"), device)
    close(ones({"x": x}, {"x": x[:0]}), [0, 0, 0], 0)
    assert (ones({"x": x[:0]}).shape, ones({"x": x[:1]}).dtype) == ((0,), "f4")
    ids = pairwise(lambda t, s: (s.id - t.id) * (t.x + 1))
    close(ids({"x": x[:2], "id": np.array([2**30, 2**30 + 1], "i4")}), [1, -1], 0)
    with pytest.raises(OverflowError, match="float32"):
        pairwise(lambda t, s: t.x * 1e60)({"x": x})


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda t, s: 1 if t.x > s.x else 0, "use where"),
        (lambda t, s: math.sqrt(t.x), "in place of math"),
        (lambda t, s: np.tanh(t.x), "np.tanh cannot be traced"),
        (lambda t, s: np.linalg.norm(t.v), "np.norm cannot be traced"),
        (lambda t, s: t.y, "no field 'y'"),
        (lambda t, s: t.v + t.v[:2], "2 and 3 components"),
        (lambda t, s: t.x & s.x, "takes conditions"),
        (lambda t, s: t.x >> 2, "unsupported operand"),
        (lambda t, s: t.v[3], "IndexError"),
        (lambda t, s: t.z, "complex128"),
        (lambda t, s: None, "not None"),
        (lambda t, s, k: 1, "missing 1 required"),
    ],
)
def test_what_cannot_be_traced_points_at_its_line(function, cause):
    line = f"line {function.__code__.co_firstlineno} of .*test_pairwise.py"
    with pytest.raises(TypeError, match=f"{line}: .*{cause}"):
        pairwise(function)({"x": np.ones(2), "v": np.ones((2, 3)), "z": np.ones(2, complex)})


def test_bad_sets_are_refused():
    one = pairwise(lambda t, s: 1)
    with pytest.raises(ValueError, match="one length"):
        one({"x": np.ones(2), "y": np.ones(3)})
    with pytest.raises(TypeError, match="mapping of arrays"):
        one(np.ones((4, 3)))


def test_an_example_agrees_with_its_own_numpy(device):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/jerk.py"))
    assert example["largest_error"](216, device) < 1e-12


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_remainders_and_whole_quotients_are_numpys(device, dtype):
    x = np.array([0, 1, -1, 0.3, 7.5, -7.5, 6, -1e-20, 1000.1], dtype)
    function = pairwise(lambda a, b: (a.x % b.y, a.x // b.y, 7 % b.y, np.mod(a.x, 2), 7 // b.y))
    for y in np.array([0.1, -0.1, 3, -2.5], dtype):
        found = function({"x": dn.asarray(x, device)}, {"y": np.array([y])})
        for ours, theirs in zip(found, (x % y, x // y, 7 % y, x % 2, 7 // y), strict=True):
            np.testing.assert_array_equal(dn.asarray(ours, "cpu"), theirs)
