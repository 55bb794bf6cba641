from itertools import accumulate, product

import numpy as np
import pytest
from arrays import BACKWARDS, PADDED, expected_message, random_array, twin_of
from padding import Case
from simulated_ranks import simulate

import dunnage as dn
from dunnage.routes import Axis
from dunnage.routes.boundaries import rules_of
from dunnage.routes.patterns.grids import Grid
from dunnage.routes.patterns.topology import least_halo


@pytest.mark.parametrize("rule", ["edge", "symmetric", "reflect"])
def test_every_small_axis_reads_what_np_pad_does_and_only_from_known_neighbours(rule):
    cuts = [sizes for n in (1, 3) for sizes in product(range(3), repeat=n) if any(sizes)]
    for sizes, width, staggered in product(cuts, product(range(5), repeat=2), (False, True)):
        axis, points = Axis((0, *accumulate(sizes)), width, False), sum(sizes) + staggered
        if rule != "edge" and max(width) > points - (rule == "reflect"):
            with pytest.raises(ValueError, match="can fill"):
                axis.check_rules(0, staggered, (rule, rule))
            continue
        axis.check_rules(0, staggered, (rule, rule))
        whole = np.pad(np.arange(points), width, rule).tolist()
        for block, size in enumerate(sizes):
            found = []
            for each in axis.stretches(block, staggered, (rule, rule)):
                assert each.owner in axis.owners(block)
                assert block in axis.near(each.owner)
                found += (each.there.values() - width[0] + axis.edges[each.owner]).tolist()
            assert found == whole[axis.edges[block] :][: size + staggered + sum(width)]


@pytest.mark.parametrize("size", [2, 6])
def test_no_two_values_of_a_round_meet_in_one_point(size):
    """A GPU adds them all at once, but the simulated one would hide the race."""
    for seed in range(25):
        case = Case(np.random.default_rng(seed), size)
        arguments = (case.cells, case.widths, case.ranks, case.periodic, case.corners, True)
        rules = rules_of(case.boundary, len(case.cells), np.dtype(float))
        for grid in simulate(size, lambda group, a=arguments: Grid(group, None, *a))[0]:
            seen = set()
            for turn, peer, number, within, into in grid.contributions(case.stagger, rules):
                home = (turn, peer, number) if turn < 0 else turn
                for region in (into, within) if turn < 0 else (into,):
                    for point in product(*(points.values().tolist() for points in region)):
                        assert (home, point) not in seen
                        seen.add((home, point))


@pytest.mark.parametrize(
    ("shape", "widths", "size", "grid"),
    [
        ((100, 10), (2, 2), 4, (4, 1)),
        ((10, 100), (2, 2), 6, (1, 6)),
        ((64, 64), (2, 2), 4, (2, 2)),
        ((64, 64, 64), (2, 2, 2), 12, (3, 2, 2)),
        ((64, 64), (8, 2), 4, (1, 4)),
        ((2, 64), (0, 2), 8, (2, 4)),
    ],
)
def test_the_process_grid_has_the_least_halo_that_leaves_no_rank_idle(shape, widths, size, grid):
    assert least_halo(size, shape, widths, True) == grid


@pytest.mark.parametrize("dtype", ["?", "u1", ">f4", "S5", "M8[s]", PADDED, BACKWARDS])
def test_any_type_is_padded_with_zeros_and_mirrors(device, dtype):
    x, wanted = random_array((3, 4), dtype), np.zeros((7, 8), dtype)
    wanted[2:5] = x[:, [2, 1, 0, 1, 2, 3, 3, 3]]
    padded = dn.Halo.split(x.shape, 2).pad(twin_of(x, device), [0, ("reflect", "edge")])
    assert expected_message(dn.asarray(padded, "cpu")) == expected_message(wanted)


@pytest.mark.parametrize("dtype", ["i1", "u2", ">i8", "f2", "bfloat16", ">f4", "c16", ">c8"])
def test_signs_change_in_any_number_type_and_in_long_rows(device, dtype):
    dtype = pytest.importorskip("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype
    x = np.random.default_rng(0).integers(-99, 99, (70, 300)).astype(dtype)
    wanted = np.pad(
        np.pad(x, [(40, 40), (0, 0)], constant_values=3), [(0, 0), (40, 40)], "symmetric"
    )
    wanted[:, :40], wanted[:, -40:] = -wanted[:, :40], -wanted[:, -40:]
    halo = dn.Halo.split(x.shape, 40)
    padded = halo.pad(twin_of(x.T.copy(), device).T, [3, "antisymmetric"])
    assert np.array_equal(dn.asarray(padded, "cpu"), wanted)


def test_each_call_has_its_own_rules():
    halo, x, rules = dn.Halo.split(2, 1), np.array([1.0, 2.0]), [[5, 6]]
    for boundary, ends in [
        (0, "0 0"),
        (-0.0, "-0 -0"),
        (None, "0 0"),
        (1, "1 1"),
        (rules, "5 6"),
    ] * 3:
        assert "{:g} {:g}".format(*halo.pad(x, boundary)[::3]) == ends
    rules[0][1] = "edge"
    assert halo.pad(x, rules).tolist() == [5, 1, 2, 2]
    with pytest.raises(ValueError, match="uint8 cannot hold"):
        halo.pad(x.astype("u1"), np.int64(300))
    with pytest.raises(TypeError, match="changes signs"):
        halo.pad(x > 1, "antisymmetric")


def test_pad_and_fold_take_an_out_and_refuse_other_shapes():
    halo, padded = dn.Halo.split(3, 1, periodic=True), np.zeros(5)
    assert halo.pad(np.arange(3.0), out=padded) is padded
    assert halo.fold(padded, out=np.full(3, 9.0)).tolist() == [0, 1, 4]
    with pytest.raises(ValueError, match="with no ghosts"):
        halo.pad(padded)
    with pytest.raises(ValueError, match="shares memory"):
        halo.pad(padded[halo.owned], out=padded)
    with pytest.raises(ValueError, match="use from_ids"):
        dn.Halo.from_lists({}, {}).pad(padded)
    with pytest.raises(ValueError, match="only a grid's"):
        dn.Route.to_ranks([0]).forward(dn.Field(np.ones(1), boundary="edge"))


def test_a_route_rounds_to_the_wires_type_both_ways(device):
    route, x = dn.Route.from_ids([0, 1], [1, 1, 0]), np.array([2049.0, 1e-9])
    y = route.forward(dn.Field(twin_of(x, device), dtype="f2"))
    assert dn.asarray(y, "cpu").tolist() == [0, 0, 2048]
    back = route.reverse(dn.Field(twin_of(np.array([2049.0, 1, 3]), device), dtype="f2"))
    assert dn.asarray(back, "cpu").tolist() == [3, 2049]
