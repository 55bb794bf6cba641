"""A rank's set-up grows with its own peers, and only with the logarithm of the number of ranks."""

import math
import os

import numpy as np
import pytest
from routing import KINDS, random_model
from simulated_ranks import simulate

from dunnage.comm import Meeting
from dunnage.routes.patterns.boxes import Boxes
from dunnage.routes.patterns.grids import Grid
from dunnage.routes.patterns.ids import route_from_ids
from dunnage.routes.patterns.lists import to_ranks

MANY = int(os.environ.get("DUNNAGE_TEST_RANKS", "900"))
MAKERS = {
    "from_ids": route_from_ids,
    "to_ranks": lambda group, **given: to_ranks(Meeting(group), **given),
    "from_boxes": Boxes,
}


def grid(group, side, row, column):
    return Grid(group, None, (8, 8), 1, (side, side), False, True)


def ids(group, side, row, column):
    near = [
        r * side + c
        for r in range(max(row - 1, 0), min(row + 2, side))
        for c in range(max(column - 1, 0), min(column + 2, side))
    ]
    return route_from_ids(group, 4 * group.rank + np.arange(4), 4 * np.array(near))


def particles(group, side, row, column):
    rows, columns = (np.clip([n - 1, n, n + 1], 0, side - 1) for n in (row, column))
    return to_ranks(Meeting(group), np.add.outer(side * rows, columns).ravel(), None, None)


def boxes(group, side, row, column):
    have = [slice(8 * n, 8 * n + 8) for n in (row, column)]
    return Boxes(group, have, [slice(max(s.start - 1, 0), min(s.stop + 1, 8 * side)) for s in have])


def set_up(make, size):
    """On a square of ranks, each of which has the eight round it for peers."""
    side = math.isqrt(size)
    found, messages, nbytes = simulate(
        size, lambda group: make(group, side, *divmod(group.rank, side)).neighbours
    )
    for rank, peers in enumerate(found):
        row, column = divmod(rank, side)
        rows, columns = (range(max(n - 1, 0), min(n + 2, side)) for n in (row, column))
        assert peers == [r * side + c for r in rows for c in columns if (r, c) != (row, column)]
    return messages, nbytes


@pytest.mark.parametrize("make", [grid, ids, particles, boxes])
def test_a_rank_sends_little_more_among_many_than_among_few(make):
    few, many = set_up(make, 25), set_up(make, MANY)
    growth = math.log(MANY) / math.log(25)
    assert many[0] < 1.5 * growth * few[0]
    assert many[1] < 2 * growth * few[1] + 40 * math.isqrt(MANY) * math.log2(MANY)


def test_ten_thousand_ranks_that_pass_particles_on():
    messages, nbytes = set_up(particles, 10_000)
    assert messages < 50
    assert nbytes < 10_000


@pytest.mark.parametrize("size", [5, 6, 7, 13])
@pytest.mark.parametrize("kind", KINDS)
def test_patterns_on_any_number_of_ranks_equal_the_model(kind, size):
    for seed in range(6):
        model = random_model(kind, np.random.default_rng(seed), size)
        defaults = {"index": None, "size": None} if kind == "to_ranks" else {}
        patterns = simulate(
            size, lambda g, m=model, d=defaults: MAKERS[kind](g, **d | m.arguments[g.rank])
        )[0]
        starts = np.cumsum([0, *map(math.prod, model.source_shapes)])
        for rank, pattern in enumerate(patterns):
            origins = np.full(pattern.target_shape, -1)
            for peer, ((_, region),) in pattern.targets(()).items():
                numbers = np.arange(*starts[peer : peer + 2]).reshape(model.source_shapes[peer])
                ((_, theirs),) = patterns[peer].sources(())[rank]
                here, there = (np.ix_(*(p.values() for p in r)) for r in (region, theirs))
                origins[here] = numbers[there]
            assert np.array_equal(origins, model.origins[rank])
            assert pattern.repeats == model.repeats
