import copy
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from melting import LAMMPS_MELT

import dunnage as dn
from dunnage.nbody import math as m, pairwise


@pairwise
def probe(target, source, *, scale=2.0):
    d = source.position - target.position
    weight = scale * source.charge / (1 + m.dot(d, d))
    return {"count": 1, "pull": weight * d * target.size, "image": source.position}


def by_numpy(bodies, cutoff, box, ghosts=None):
    x, every = bodies["position"].astype("f8"), [bodies, *filter(None, [ghosts])]
    sources, charge = (np.concatenate([each[k] for each in every]) for k in ("position", "charge"))
    d = sources - x[:, None]
    for axis, length in enumerate(box):
        d[..., axis] -= length * np.rint(d[..., axis] / length) if length else 0
    with np.errstate(over="ignore"):
        squared = (d * d).sum(2)
    near = (squared < cutoff**2) & ~np.eye(*squared.shape, dtype=bool)
    d = np.where(near[..., None], d, 0)
    weight = 2 * charge / (1 + squared) * bodies["size"][:, None]
    images = near[..., None] * (x[:, None] + d)
    return {"count": near.sum(1), "pull": (weight[..., None] * d).sum(1), "image": images.sum(1)}


def on(device, fields):
    return fields and {key: dn.asarray(value, device) for key, value in fields.items()}


def check(near, device, bodies, cutoff, box, ghosts=None, tolerance=1e-11):
    found = on("cpu", near(on(device, bodies), on(device, ghosts)))
    wanted = by_numpy(bodies, cutoff, box, ghosts)
    np.testing.assert_array_equal(found["count"], wanted["count"])
    for key, value in wanted.items():
        np.testing.assert_allclose(
            found[key], value, tolerance, tolerance * (1 + found["count"].max(initial=0))
        )
    return found


def bodies_in(rng, count, sizes):
    x = rng.uniform(-1, 2, (count, len(sizes))) * sizes
    clump = rng.random(count) < rng.choice([0, 0, 0.2, 0.9])
    x[clump] = rng.normal(0, rng.choice([0.05, 1]), x[clump].shape)
    return {"position": x, "charge": rng.random(count), "size": rng.random(count)}


BOXES = [(0,), (1,), (1, 0), (1, 1), (0, 0, 0), (1, 0, 1), (1, 1, 1)]


@pytest.mark.parametrize("periodic", BOXES, ids=str)
def test_the_sums_are_those_of_all_pairs(device, periodic):
    for seed in range(12):
        rng = np.random.default_rng([seed, *periodic])
        sizes = rng.choice([2, 2.9, 3.1, 4.5, 9, 66.5, 1e4], len(periodic))
        box = [size if ring else None for size, ring in zip(sizes, periodic, strict=True)]
        near = probe.within(1, box, rng.choice([0, 0.3, 2]))
        bodies = bodies_in(rng, rng.choice([0, 1, 2, 33, 400]), sizes)
        ghosts = bodies_in(rng, rng.choice([0, 90]), sizes) if seed % 3 == 0 else None
        bodies["position"][:1, box.index(None) if None in box else 0] += (
            1e200 * (None in box) * (seed % 2)
        )
        for change in ("none", "drift", "drift", "jump", "wrap", "reorder", "fewer"):
            x = bodies["position"]
            x += rng.uniform(-0.06, 0.06, x.shape) * (change == "drift")
            x[-1:] += 1.5 * (change == "jump")
            x %= sizes if change == "wrap" and None not in box else np.inf * np.sign(x)
            chosen = (
                rng.permutation(len(x)) if change == "reorder" else slice(change == "fewer", None)
            )
            bodies = {key: value[chosen] for key, value in bodies.items()}
            check(near, device, bodies, 1, box, ghosts)


def test_float32_and_a_clump_too_dense_for_lists(device):
    rng = np.random.default_rng(0)
    bodies = {key: value.astype("f4") for key, value in bodies_in(rng, 1500, [20, 20, 20]).items()}
    bodies["position"][:1100] = rng.uniform(-0.2, 0.2, (1100, 3))
    found = check(probe.within(1, 20, 0.1), device, bodies, 1, [20] * 3, tolerance=1e-4)
    assert found["pull"].dtype == np.float32
    assert found["count"].max() > 1024


def test_a_lattice_with_pairs_exactly_at_the_cutoff_and_on_the_edges(device):
    x = np.indices((6, 5)).reshape(2, -1).T.astype(float)
    count = pairwise(lambda target, source: 1)
    for cutoff, neighbours in ((1, 0), (1.0000001, 4), (2, 8), (2.5, 20)):
        found = count.within(cutoff, (6, 5))({"position": dn.asarray(x, device)})
        assert set(dn.asarray(found, "cpu")) == {neighbours}
    assert count.within(1.5)({"position": np.arange(4)}).tolist() == [1, 2, 2, 1]


def test_the_bits_depend_on_neither_threads_nor_earlier_calls(device):
    rng, before = np.random.default_rng(3), dn.get_num_threads()
    bodies, used = on(device, bodies_in(rng, 6000, [4, 4, 4])), probe.within(1, 12)
    used(on(device, bodies_in(rng, 500, [1, 1, 1])))
    try:
        dn.set_num_threads(1)
        first = on("cpu", copy.copy(used)(bodies))
        dn.set_num_threads(4)
        np.testing.assert_equal(on("cpu", used(bodies)), first)
    finally:
        dn.set_num_threads(before)


def test_neighbours_are_kept_until_a_body_has_moved_half_the_skin(device, monkeypatch):
    searches, real = [], dn.pairs.cells.neighbours.Lists
    monkeypatch.setattr(
        "dunnage.pairs.cells.neighbours.Lists", lambda *a: searches.append(1) or real(*a)
    )
    near, bodies = probe.within(1, 5, 0.4), bodies_in(np.random.default_rng(0), 99, [5, 5])
    for move, wanted in ((0, 1), (0.19, 1), (5, 1), (0.02, 2), (0.1, 2)):
        bodies["position"][7, 0] += move
        check(near, device, bodies, 1, [5, 5])
        assert len(searches) == wanted


def test_the_melt_follows_lammps_with_a_skin(device):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/lennard_jones.py"))
    (box, x, v), dt = example["crystal"](5), example["DT"]
    parts = {name: example[name].__wrapped__ for name in ("force", "energy")}
    both = dn.nbody.pairwise(lambda a, b: {name: part(a, b) for name, part in parts.items()})
    near = both.within(2.5, box, 0.3)
    sums = on("cpu", near(on(device, {"position": x})))
    for step in range(1, 41):
        v += dt / 2 * sums["force"]
        x += dt * v
        sums = on("cpu", near(on(device, {"position": x})))
        v += dt / 2 * sums["force"]
        if step in LAMMPS_MELT:
            found = (1.5 * np.square(v).mean(), sums["energy"].mean(), 3 * (x % box * v).mean())
            assert found == pytest.approx(LAMMPS_MELT[step], rel=1e-11)


def test_on_a_stream_the_results_are_ordered_after_it(gpu):
    bodies, stream = bodies_in(np.random.default_rng(0), 99, [5, 5]), dn.Stream(gpu)
    near = probe.within(1, 5, 0.4)
    for _ in range(3):
        bodies["position"][0] += 0.15
        check(partial(near, stream=stream), gpu, bodies, 1, [5, 5])


def test_out_is_filled_or_refused(device):
    bodies, near = bodies_in(np.random.default_rng(0), 30, [2, 2]), probe.within(1)
    out = {
        key: dn.empty(shape, "f8", device)
        for key, shape in {"image": (30, 2), "pull": (30, 2), "count": 30}.items()
    }
    assert near(on(device, bodies), out=out)["pull"] is out["pull"]
    check(lambda *sets: out, device, bodies, 1, [None] * 2)
    for wrong in (
        [],
        out | {"count": out["pull"][:, 0]},
        out | {"count": dn.empty(30, "f4", device)},
    ):
        with pytest.raises(ValueError, match="out must"):
            near(on(device, bodies), out=wrong)


def test_ghosts_need_only_a_sources_fields(device):
    rng = np.random.default_rng(0)
    bodies, ghosts = bodies_in(rng, 50, [2]), bodies_in(rng, 9, [2])
    del ghosts["size"]
    check(probe.within(1), device, bodies, 1, [None], ghosts)


def test_bad_input_is_refused(device):
    bodies, near = bodies_in(np.random.default_rng(0), 5, [3, 3]), probe.within(1, 3, 0.5)
    for arguments, cause in [
        ((0,), "must be positive"),
        ((np.nan,), "cutoff must be finite"),
        ((1, [5, 1.9]), "over half of the box's length 1.9"),
        ((1, [5] * 4), "1 to 3 axes"),
        ((1, None, -1), "skin must be at least 0"),
    ]:
        with pytest.raises(ValueError, match=cause):
            probe.within(*arguments)
    for call, cause in [
        (lambda: probe.within(1, [3] * 3)(bodies), "3 lengths, but position has 2"),
        (lambda: near({"position": np.zeros((2, 4))}), "1 to 3 components, not 4"),
        (lambda: near({"x": np.zeros(2)}), "needs the field 'position'"),
        (lambda: near(bodies, {"position": np.zeros((1, 2))}), "ghosts have no field 'charge'"),
        (lambda: near(bodies, {"position": np.zeros((1, 3))}), r"\(1, 3\) for ghosts"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    check(near, device, bodies, 1, [3, 3])
    for value in (np.nan, -np.inf):
        bodies["position"][3, 1] = value
        with pytest.raises(ValueError, match=r"the position of body 3 is .*not finite"):
            near(on(device, bodies))
