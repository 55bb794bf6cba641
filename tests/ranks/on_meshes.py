import os
from pathlib import Path

import numpy as np
import pytest
from arrays import download, twin_of
from launching import world

import dunnage as dn

MESHES = Path(
    os.environ.get("DUNNAGE_TEST_MESHES", Path(__file__).parents[3] / "shared/data/meshes")
)


def mesh(name, size):
    """The edges, and each point's owner."""
    if name == "random":
        rng = np.random.default_rng(0)
        # With three ranks or more, the last has no points at all.
        return rng.integers(0, 300, (900, 2)), rng.integers(0, size - (size > 2), 300)
    if not (MESHES / name).exists():
        pytest.skip("needs the reference meshes")
    with np.load(MESHES / name) as file:
        return file["edges"].astype(int), file["part2" if size == 2 else "part8"].astype(int) % size


def ghosts_of(edges, owner, rank):
    ends = edges[(owner[edges] == rank).any(1)].ravel()
    return np.random.default_rng(rank).permutation(np.unique(ends[owner[ends] != rank]))


@pytest.mark.parametrize("name", ["random", "cylinder_2d.npz", "aerofoil_3d.npz"])
@pytest.mark.parametrize("constructor", ["from_ids", "from_lists"])
def test_a_partitioned_mesh(comm, device, name, constructor):
    edges, owner = mesh(name, world.size)
    everyones = [ghosts_of(edges, owner, rank) for rank in range(world.size)]
    owned, ghosts = np.flatnonzero(owner == world.rank), everyones[world.rank]
    if constructor == "from_ids":
        halo = dn.Halo.from_ids(owned * 2**40 - 7, dn.asarray(ghosts * 2**40 - 7, device), comm)
    else:
        send = {
            r: np.searchsorted(owned, g[owner[g] == world.rank]) for r, g in enumerate(everyones)
        }
        recv = {r: len(owned) + np.flatnonzero(owner[ghosts] == r) for r in range(world.size)}
        halo = dn.Halo.from_lists(send, recv, comm)
    points, whole = np.r_[owned, ghosts], np.random.default_rng(1).integers(0, 99, (len(owner), 3))
    with halo:
        wanted = [whole[points, 0].astype("f4"), whole[points].astype("i2"), whole[points].T * 1j]
        blank = np.arange(len(points)) < len(owned)
        hosts = [
            wanted[0] * blank,
            wanted[1] * blank[:, None],
            np.ascontiguousarray(wanted[2] * blank),
        ]
        fields = [twin_of(host, device) for host in hosts]
        halo.exchange(*fields[:2], dn.Field(fields[2], axis=-1))
        for field, values in zip(fields, wanted, strict=True):
            assert np.array_equal(dn.asarray(field, "cpu"), values)

        halo.accumulate(fields[2], axis=1)
        copies = 1 + np.bincount(np.concatenate(everyones), minlength=len(owner))[points] * blank
        assert np.array_equal(dn.asarray(fields[2], "cpu"), wanted[2] * copies)


def test_sums_have_the_same_bits_on_every_run_and_device(comm, device):
    # Every rank has many ghosts of the same few points, its own among them.
    ghosts = [np.random.default_rng(r).integers(0, 2 * world.size, 40) for r in range(world.size)]
    values = [
        np.random.default_rng(r).normal(size=42) * 10.0 ** (np.arange(42) % 9)
        for r in range(world.size)
    ]
    wanted = np.concatenate([v[:2] for v in values])
    for ids, terms in zip(ghosts, values, strict=True):
        np.add.at(wanted, ids, terms[2:])
    mine = np.arange(2) + 2 * world.rank
    with dn.Halo.from_ids(mine, ghosts[world.rank], comm) as halo:
        for _ in range(3):
            halo.accumulate(field := twin_of(values[world.rank], device))
            assert download(field) == wanted[mine].tobytes() + values[world.rank][2:].tobytes()
