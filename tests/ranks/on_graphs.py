"""Meshes of mixed elements, which are dealt to the ranks in any way."""

from types import SimpleNamespace

import numpy as np
import pytest
from launching import world

import dunnage as dn


def padded(rows):
    width = max(map(len, rows), default=0)
    return np.array([[*row, *[-1] * (width - len(row))] for row in rows], "i4").reshape(
        len(rows), width
    )


def blocks(rows):
    starts = [n for n in range(len(rows)) if not n or len(rows[n]) != len(rows[n - 1])]
    return [np.array(rows[a:b], "u2") for a, b in zip(starts, [*starts[1:], None], strict=False)]


SPELLINGS = {
    "ragged": list,
    "ragged arrays": lambda rows: list(map(np.array, rows)),
    "padded": padded,
    "masked": lambda rows: np.ma.masked_equal(padded(rows).astype("u8"), 2**64 - 1),
    "blocks": blocks,
    "nested blocks": lambda rows: [each.tolist() for each in blocks(rows)],
    "meshio": lambda rows: [SimpleNamespace(type="cell", data=each) for each in blocks(rows)],
    "named blocks": lambda rows: [("cell", each) for each in blocks(rows)],
    "masked rows": lambda rows: list(np.ma.masked_equal(padded(rows).astype("u4"), 2**32 - 1)),
    "mapping": lambda rows: {str(n): each for n, each in enumerate(blocks(rows))},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("partitioned", [True, False])
def test_each_rank_gets_the_elements_of_its_points(comm, spelling, partitioned):
    for seed in range(8):
        random = np.random.default_rng([seed, world.size])
        points, count = random.choice([2, 9, 60]), random.choice([0, 2, 50, 50])
        rows = [random.integers(points, size=random.integers(1, 6)).tolist() for _ in range(count)]
        ranges = np.repeat(
            range(world.size), list(map(len, np.array_split(range(points), world.size)))
        )
        owner = random.integers(world.size, size=points) if seed % 2 else ranges
        cuts = [0, *sorted(random.integers(count + 1, size=world.size - 1)), count]
        given = rows[slice(*cuts[world.rank : world.rank + 2])] if partitioned else rows
        given, named = SPELLINGS[spelling](given), owner if seed % 2 else points
        with dn.Halo.from_graph(given, named, comm, partitioned=partitioned) as halo:
            own = [n for n, row in enumerate(rows) if (owner[row] == world.rank).any()]
            assert halo.element_ids.tolist() == own
            ids = halo.pad(halo.part(np.arange(points)))
            assert np.array_equal(ids, halo.ids)
            assert np.array_equal(ids[halo.owned], np.flatnonzero(owner == world.rank))
            assert set(ids) == {*ids[halo.owned], *(point for n in own for point in rows[n])}
            found = np.append(ids, -1)[halo.elements]
            assert found.tolist() == padded(rows)[own].tolist()


def test_a_polyhedron_is_one_element():
    cells = SimpleNamespace(type="polyhedron4", data=[[[0, 1, 2], [0, 1, 3], [1, 2, 3], [0, 2, 3]]])
    for given in cells, [cells]:
        assert dn.Halo.from_graph(given).elements.tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("elements", "words"),
    [
        ([[0, 1], [-2]], "names point -2"),
        ([[1, 2, 3], [1, 2]], "subtract 1"),
        ([[0, 1], [0.5]], "must hold integers"),
        ([[[[0, 1], [1, 2]]]], "a flat row"),
        ([0, 1], "a row of ids"),
        (np.array([[2**63, 0]], "u8"), "63 bits"),
    ],
)
def test_a_mistake_raises_on_all(comm, elements, words):
    with pytest.raises((TypeError, ValueError), match=words):
        dn.Halo.from_graph([] if world.rank else elements, 3, comm, partitioned=True)
