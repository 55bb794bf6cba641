"""A mistake on one rank raises on the others, and hangs none."""

import contextlib

import numpy as np
import pytest
from arrays import download, twin_of
from launching import world

import dunnage as dn


@pytest.fixture
def last(comm):
    return world.rank == world.size - 1


@pytest.mark.parametrize(
    ("owned", "ghosts", "error", "cause"),
    [
        ([], [99], ValueError, r"id 99, a ghost on rank \d, has no owner"),
        ([0], [], ValueError, "id 0 is owned twice, by rank 0 and"),
        ([], [0.5], TypeError, "ghosts must hold integers"),
        ([], [[0]], TypeError, "flat list"),
    ],
)
def test_bad_ids(comm, last, owned, ghosts, error, cause):
    with pytest.raises(error, match=cause):
        dn.Halo.from_ids([world.rank, *owned * last], ghosts * last, comm)


@pytest.mark.parametrize(
    ("send", "recv", "error", "cause"),
    [
        ({0: [1, 2]}, {}, ValueError, "sends 2 point.s., but recv lists 0"),
        ({}, {0: [1]}, ValueError, "sends 0 point.s., but recv lists 1"),
        ({9: [1]}, {}, ValueError, "names rank 9"),
        ({0: [-1]}, {}, ValueError, "at least 0"),
        ({}, {0: [3, 3]}, ValueError, "point 3 twice"),
        ({0: [3]}, {0: [3]}, ValueError, "both send and recv"),
        ([[1]], {}, TypeError, "must map ranks"),
    ],
)
def test_bad_lists(comm, last, send, recv, error, cause):
    with pytest.raises(error, match=cause):
        dn.Halo.from_lists(send if last else {}, recv if last else {}, comm)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"ranks": (5, 1)}, ValueError, r"process grid of \(5, 1\) does not fit"),
        ({"width": -1}, ValueError, "at least 0"),
        ({"width": (1, 1, 1)}, ValueError, "width has 3 entries"),
        ({"shape": (4, 2.5)}, TypeError, "must be an integer"),
        ({"periodic": "yes"}, (TypeError, ValueError), "periodic"),
        ({"transport": "pigeon"}, ValueError, "'pigeon'"),
    ],
)
def test_a_bad_grid(comm, last, change, error, cause):
    with pytest.raises(error, match=cause):
        dn.Halo.grid(**{"shape": (4, 4), "width": 1, "comm": comm, **(change if last else {})})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"width": 2}, "width is"),
        ({"periodic": True}, "periodic is"),
        ({"shape": (4, 5)}, "equally many"),
    ],
)
def test_ranks_that_disagree_about_the_grid(comm, last, change, cause):
    if world.size > 1:
        arguments = {"shape": (4, 4), "width": 1, "comm": comm, "ranks": (world.size, 1)}
        with pytest.raises(ValueError, match=cause):
            dn.Halo.grid(**{**arguments, **(change if last else {})})


@pytest.mark.parametrize("transport", ["auto", "mpi"])
def test_fields_that_differ_between_ranks_give_no_ghosts(comm, last, device, transport):
    others = [rank for rank in range(world.size) if rank != world.rank]
    shape = (world.size, 2)

    def field(shape=shape, dtype="f8"):
        return twin_of(np.full(shape, world.rank + 1, dtype), device)

    with dn.Halo.from_ids([world.rank], others, comm, transport=transport) as halo:
        mistakes = [
            lambda: halo.exchange(field((world.size + 1, 2))),
            lambda: halo.exchange([1.0]),
            lambda: halo.accumulate(field(), op="mean"),
            lambda: halo.exchange(field(), stream="none"),
        ]
        differences = [
            lambda: halo.exchange(field(dtype="i8")),
            lambda: halo.exchange(field((world.size, 5000))),
            lambda: halo.exchange(field((2, world.size)), axis=1),
            lambda: halo.exchange(field(), field()),
            lambda: halo.accumulate(field()),
        ]
        for wrong in mistakes + differences * (world.size > 1):
            u = field()
            with pytest.raises(
                (ValueError, TypeError), match=None if last else f"rank {world.size - 1}"
            ):
                wrong() if last else halo.exchange(u)
            assert download(u) == download(field())
            # The halo is still in step.
            halo.exchange(u)
            assert (dn.asarray(u, "cpu")[:, 1] - 1).tolist() == [world.rank, *others]


def test_ranks_that_leave_with_an_error_do_not_hang_those_that_close(comm, gpu):
    with contextlib.suppress(ValueError), dn.Halo.grid((4,), 1, comm) as halo:
        for _ in range(4):
            halo.exchange(dn.empty(6, "f8", gpu))
        halo.exchange(dn.empty(6 + (world.rank == 0), "f8", gpu))
        assert world.rank > 1
    world.barrier()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_array_that_changes_its_type_in_place(comm, last):
    u = np.zeros(world.size)
    with dn.Halo.from_ids([world.rank], np.delete(range(world.size), world.rank), comm) as halo:
        halo.exchange(u)
        if last:
            u.dtype = np.int64
        with (
            pytest.raises(ValueError, match="differs")
            if world.size > 1
            else contextlib.nullcontext()
        ):
            halo.exchange(u)
