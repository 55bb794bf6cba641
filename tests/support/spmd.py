"""Problems for the frameworks: an image and a graph, split between the ranks of this job."""

import numpy as np
from launching import world

import dunnage as dn

# With four ranks, one has no rows of the image and no points of the graph.
ROWS, COLUMNS, POINTS = 3, 6, 9


def image_halo(comm, periodic=False):
    return dn.Halo.split((ROWS, COLUMNS), 1, comm, (world.size, 1), periodic)


def graph_route(comm):
    """The route that gathers each edge's point, and this rank's points and edges."""
    rng = np.random.default_rng(1)
    owners, ends = rng.integers(min(world.size, 3), size=(2, POINTS)), rng.integers(6, size=POINTS)
    points, edges = (np.flatnonzero(each == world.rank) for each in owners)
    return dn.Route.from_ids(points, ends[edges], comm), points, edges, ends


def total(value):
    return sum(world.gather(np.asarray(value)))


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def assert_close(found, wanted, tolerance=1e-11):
    np.testing.assert_allclose(np.asarray(found), np.asarray(wanted), tolerance, tolerance)
