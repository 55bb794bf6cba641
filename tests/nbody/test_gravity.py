import os

import numpy as np
import pytest
from arrays import twin_of
from gravitation import close, mixed_bodies, reference_gravity
from processes import output_of

import dunnage as dn
from dunnage.nbody import gravity, plummer

TOLERANCE = {"f8": 1e-14, "f4": 1e-6}


@pytest.fixture(params=["f8", "f4"])
def real(request):
    return request.param


@pytest.mark.parametrize("n", [0, 1, 2, 33, 256, 513, 1100])
def test_forces_agree_with_long_double(device, real, n):
    bodies = plummer(n, n)
    x, mass = bodies.position.astype(real), bodies.mass * np.linspace(0.1, 2, n)
    results = gravity(dn.asarray(x, device), mass, G=3)
    for actual, expected in zip(results, reference_gravity(x, mass), strict=True):
        assert (actual.dtype, getattr(actual, "device", "cpu")) == (real, device)
        close(actual, 3 * expected, TOLERANCE[real])


def test_many_launches_give_the_same_sums(device, real, monkeypatch):
    for name, value in {"_CPU_TASKS": 20, "_GPU_TASKS": 10, "_MOST_SPAN": 40}.items():
        monkeypatch.setattr(f"dunnage.pairs.tiles.summing.{name}", value)
    bodies = plummer(1234)
    x = bodies.position.astype(real)
    for targets in (None, x[:300] + 1):
        actual = gravity(dn.asarray(x, device), bodies.mass, 0.1, targets=targets)[0]
        close(actual, reference_gravity(x, bodies.mass, 0.1, targets)[0], TOLERANCE[real])


@pytest.mark.parametrize("ni", [0, 1, 100, 301])
def test_massless_bodies_the_first_ni_and_other_targets(device, real, ni):
    bodies = mixed_bodies(301)
    x, mass = bodies.position.astype(real), bodies.mass
    x[np.flatnonzero(mass == 0)[:2]] = 0.5
    columns = twin_of(x.T.copy(), device).T
    for n, actual in enumerate(gravity(columns, dn.asarray(mass, device), ni=ni)):
        close(actual, reference_gravity(x, mass)[n][:ni], TOLERANCE[real])
    for n, actual in enumerate(gravity(columns, mass, 0.05, targets=x[:ni])):
        close(actual, reference_gravity(x, mass, 0.05, x[:ni])[n], TOLERANCE[real])


def test_massless_bodies_are_no_sources(monkeypatch):
    seen = []
    mutual = dn.pairs.Summing.mutual
    monkeypatch.setattr(
        "dunnage.pairs.tiles.summing.Summing.mutual",
        lambda *a: (seen.append(a[2].count), mutual(*a)),
    )
    x = np.random.default_rng(0).random((200_000, 3))
    acceleration, _ = gravity(x, np.arange(200_000) < 2)
    assert seen == [2]
    close(acceleration[2:], reference_gravity(x[:2], np.ones(2), targets=x[2:])[0], 1e-14)
    assert not gravity(x, np.zeros(200_000))[0].any()


@pytest.mark.parametrize(
    ("length", "mass", "g"), [(3e22, 2e45, 6.674e-8), (1e-18, 1e-27, 6.674e-11)]
)
def test_physical_units_neither_overflow_nor_vanish(device, real, length, mass, g):
    bodies = plummer(50)
    x, masses = (bodies.position * length).astype(real), bodies.mass * mass
    results = gravity(dn.asarray(x, device), masses, 0.01 * length, g)
    for actual, expected in zip(results, reference_gravity(x, masses, 0.01 * length), strict=True):
        close(actual, g * expected, TOLERANCE[real])


def test_the_bits_do_not_depend_on_the_threads():
    bodies, before, results = plummer(5000), dn.get_num_threads(), []
    for threads in (1, 3):
        dn.set_num_threads(threads)
        results.append(gravity(bodies.position, bodies.mass)[0].tobytes())
    dn.set_num_threads(before)
    assert results[0] == results[1]


@pytest.mark.parametrize("level", ["x86-64-v2", "x86-64-v3"])
def test_narrower_vectors(level):
    if dn.kernel.vector_bytes() < 32:
        pytest.skip("needs AVX2")
    script = f"""
import os, sys
os.environ["DUNNAGE_CPU"] = {level!r}
sys.path.append({os.path.dirname(os.path.dirname(__file__)) + "/support"!r})
import dunnage as dn, gravitation
b = gravitation.mixed_bodies(400)
for real, tolerance in {TOLERANCE}.items():
    x = b.position.astype(real)
    expected = gravitation.reference_gravity(x, b.mass)[0]
    gravitation.close(dn.nbody.gravity(x, b.mass)[0], expected, tolerance)
print("agrees")
"""
    assert "agrees" in output_of(script)


X = np.array([[0.0, 0, 0], [1, 2, 3], [5, 5, 5], [1, 2, 3]])


@pytest.mark.parametrize(
    ("x", "mass", "options", "error", "cause"),
    [
        (X, [0, 1, 1, 1], {}, ValueError, r"body 1 and body 3 are both at \(1.0, 2.0, 3.0\)"),
        (X, [1, 1, 1, 0], {}, ValueError, "body 3 and body 1"),
        (X[:3], [1, 1, 1], {"targets": X[2:]}, ValueError, "target 0 and body 2"),
        (X, [1, -1, 1, 1], {}, ValueError, r"mass\[1\] is -1.*negative"),
        (X, [1, 1, np.nan, 1], {}, ValueError, r"mass\[2\] is nan"),
        (np.where(X == 5, np.inf, X), [1] * 4, {}, ValueError, r"position\[2\].*not finite"),
        (X[:3].astype("f4"), [1e30] * 3, {"G": 1e20}, OverflowError, "body 0.*overflows float32"),
        (X[:3].astype("f4"), [1e30, 1e-30, 1], {}, OverflowError, "too far apart"),
        (X.T, [1] * 3, {}, ValueError, r"\(n, 3\)"),
        (X, [1] * 3, {}, ValueError, "mass has the shape"),
        (X.astype("f2"), [1] * 4, {}, TypeError, "float16"),
        (X, [1] * 4, {"ni": 5}, ValueError, "only 4 bodies"),
        (X, [1] * 4, {"eps": -1}, ValueError, "eps"),
        (X, [1] * 4, {"ni": 1, "targets": X}, ValueError, "not both"),
    ],
)
def test_bad_input_is_refused(device, x, mass, options, error, cause):
    with pytest.raises(error, match=cause):
        gravity(dn.asarray(x, device), mass, **options)


def test_a_plummer_sphere_is_seeded_and_in_equilibrium():
    bodies = plummer(8000, 3)
    assert np.array_equal(bodies.position, plummer(8000, 3).position)
    assert dn.nbody.Simulation(bodies, eps=0).energy() == pytest.approx((0.25, -0.5), rel=0.03)
    assert np.median(np.linalg.norm(bodies.position, axis=1)) == pytest.approx(0.7686, rel=0.04)
