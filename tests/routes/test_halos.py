"""Halos with no communicator, which need no MPI."""

import numpy as np
import pytest
from arrays import twin_of
from processes import output_of

import dunnage as dn


def test_no_mpi_is_loaded():
    code = """
        import sys, numpy as np, dunnage as dn
        u = np.pad(np.arange(6.0).reshape(2, 3), 3)
        dn.Halo.grid((2, 3), 3, periodic=True).exchange(u)
        print(np.array_equal(u, np.pad(u[3:-3, 3:-3], 3, "wrap")), "mpi4py" in sys.modules)
    """
    assert output_of(code) == "True False"


@pytest.mark.parametrize(
    ("op", "ufunc"), [("sum", np.add), ("min", np.minimum), ("max", np.maximum)]
)
@pytest.mark.parametrize("dtype", ["i1", "u4", "f4", "f8"])
def test_accumulating_rows_of_any_length(device, op, ufunc, dtype):
    halo = dn.Halo.from_ids([5, 6, 7], [7, 5, 7])
    for length in (1, 3, 7, 37, 131):
        host = np.random.default_rng(length).integers(-120, 120, (6, length)).astype(dtype)
        if dtype[0] == "f":
            host[0, 0] = host[5, -1] = np.nan
        halo.accumulate(there := twin_of(host, device), op=op)
        with np.errstate(invalid="ignore"):
            ufunc.at(host, [2, 0, 2], host[3:].copy())
        np.testing.assert_array_equal(dn.asarray(there, "cpu"), host)


@pytest.mark.parametrize("count", [2, 9, 50_000])
@pytest.mark.parametrize("step", [1, -3, 1 << 40])
def test_an_id_owned_twice_is_found_though_nobody_wants_it(count, step):
    rng = np.random.default_rng(count)
    owned = rng.permutation(count) * step
    ghosts = owned[:1]
    assert np.array_equal(dn.Halo.from_ids(owned, ghosts).pad(owned), np.append(owned, ghosts))
    for at in (1, count - 1, *rng.integers(1, count, 8)):
        with pytest.raises(ValueError, match=f"id {owned[at]} is owned twice"):
            dn.Halo.from_ids(np.insert(owned, rng.integers(count + 1), owned[at]), ghosts)


def test_fields_that_cannot_be_used():
    halo, u = dn.Halo.grid((2, 2), 1, periodic=True), np.zeros((4, 4))
    halo.exchange(u)
    u.flags.writeable = False
    for call, error, cause in [
        (lambda: halo.exchange(u), ValueError, "field 0 is read-only"),
        (lambda: halo.exchange(np.zeros((4, 5))), ValueError, r"with their ghosts make \(4, 4\)"),
        (lambda: halo.exchange(np.zeros(4)), ValueError, "no 2 mesh axes"),
        (lambda: halo.exchange(dn.Field(u + 0, stagger=[0])), ValueError, r"make \(5, 4\)"),
        (lambda: halo.exchange(dn.Field(u + 0, stagger=(True, False))), ValueError, "must list"),
        (lambda: halo.exchange(np.zeros((4, 4), object)), TypeError, "Python objects"),
        (lambda: halo.exchange(v := u + 0, v.T), ValueError, "share memory"),
        (lambda: halo.accumulate(v := u + 0, v), ValueError, "share memory"),
        (lambda: halo.accumulate(u.astype("?")), TypeError, "cannot be accumulated"),
        (lambda: halo.accumulate(u * 1j, op="min"), TypeError, "no min"),
        (lambda: halo.accumulate(u + 0, op="exchange"), ValueError, "op must be"),
        (
            lambda: dn.Halo.from_lists({0: [0]}, {0: [9]}).exchange(u + 0),
            ValueError,
            "name point 9",
        ),
        (lambda: (halo.close(), halo.close(), halo.exchange()), ValueError, "closed"),
    ]:
        with pytest.raises(error, match=cause):
            call()


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (lambda halo: halo.pad(np.ones((9, 4, 3))), "did you mean axis=1"),
        (lambda halo: halo.pad(np.ones((4, 3)), "replicate"), "here that is 'edge'"),
        (lambda halo: dn.Domain([10**400]), "too large for a float"),
    ],
)
def test_a_likely_slip_is_named(call, hint):
    with pytest.raises(ValueError, match=hint):
        call(dn.Halo.split((4, 3), 1))


def test_pythons_own_errors_name_the_public_class():
    with pytest.raises(TypeError, match=r"^Halo\.grid\(\) got"):
        dn.Halo.grid(3, 1, wrong=1)
    with pytest.raises(TypeError, match=r"^ShardedArray\.zeros\(\) missing"):
        dn.ShardedArray.zeros()


def test_ids_from_1_get_advice_that_works():
    edges = np.array([(1, 2), (2, 3)])
    with pytest.raises(ValueError, match="ids start at 0"):
        dn.Halo.from_graph(edges).part(np.zeros(3))
    with pytest.raises(ValueError, match="ids start at 0"):
        dn.Halo.from_graph(edges, 3)


@pytest.mark.parametrize("dtype", ["f2", "f4", "c16", "i8"])
def test_a_gpu_folds_in_one_launch_and_with_the_hosts_bits(gpu, dtype):
    halo = dn.Halo.split((5, 4, 3), 2, periodic=True)
    padded = (99 * np.random.default_rng(0).normal(size=(9, 8, 7, 2))).astype(dtype)
    twin = dn.asarray(padded, gpu)
    halo.accumulate(padded)
    with dn.profile() as p:
        halo.accumulate(twin)
    assert dn.asarray(twin, "cpu").tobytes() == padded.tobytes()
    packing = dn.profile()
    with packing:
        halo.exchange(twin)
    assert p.kernels <= packing.kernels + 1
