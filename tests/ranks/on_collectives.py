"""A communicator's collectives against NumPy: on one node, on several, and in messages alone."""

import functools
import logging
import random
import time

import numpy as np
import pytest
from launching import fresh_communicator, world

import dunnage as dn
from dunnage.comm.collectives import messages

FUNCTIONS = {"sum": np.add, "min": np.minimum, "max": np.maximum}


@pytest.fixture(params=["one node", "two a node", "messages"])
def ranks(request, comm, monkeypatch):
    if request.param == "two a node":
        monkeypatch.setattr("dunnage.comm.nodes.this_node", lambda: world.rank % 2)
    monkeypatch.setenv("DUNNAGE_TRANSPORT", "mpi" if request.param == "messages" else "auto")
    monkeypatch.setattr(messages, "_PART_BYTES", 100_000 // 64 * 64)
    with fresh_communicator(comm) as made:
        yield made


def host(array):
    return dn.asarray(array, "cpu")


def values(rank, shape, dtype="f8"):
    """Small whole numbers, so that no order of additions rounds."""
    return np.random.default_rng(rank).integers(0, 9, shape).astype(dtype)


def combined(op, *form):
    return functools.reduce(FUNCTIONS[op], [values(rank, *form) for rank in range(world.size)])


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "bfloat16", "c16", "u1", "i8"])
def test_sums_of_every_size(ranks, dtype):
    dtype = pytest.importorskip("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype
    for count in (0, 1, 5, 7, 97, 131, 1025, 16384, 70_001):
        for op in ["sum"] if dtype == "c16" else FUNCTIONS:
            found = ranks.allreduce(values(world.rank, count, dtype), op)
            assert found.dtype == dtype
            assert np.array_equal(found, combined(op, count, dtype))


@pytest.mark.parametrize("count", [3, 50_000])
def test_all_get_the_same_bits_and_nan_wins(ranks, count):
    x = np.random.default_rng(world.rank).normal(size=count) * 10.0 ** (5 * world.rank)
    assert len({*world.gather(ranks.allreduce(x).tobytes()), ranks.allreduce(x).tobytes()}) == 1
    x[world.rank % 2 :: 2][:1] = np.nan
    for op in ("min", "max"):
        assert np.isnan(ranks.allreduce(x, op)).sum() == min(world.size, 2)


def test_containers_travel_together(ranks, device):
    x, y = values(world.rank, (3, 4)), values(world.rank, 5, "f4")
    tree = {"x": dn.asarray(x, device).T, "rest": (y, [world.rank, 0.5]), "none": []}
    tree = dict(sorted(tree.items(), key=lambda item: item[0], reverse=world.rank % 2))
    found = ranks.allreduce(tree)
    assert (list(found), type(found["x"])) == (list(tree), type(tree["x"]))
    assert np.array_equal(host(found["x"]), combined("sum", (3, 4)).T)
    assert np.array_equal(found["rest"][0], combined("sum", 5, "f4"))
    assert found["rest"][1:] == ([sum(range(world.size)), world.size / 2],)
    assert ranks.allreduce([]) == []
    with dn.profile() as one:
        ranks.allreduce(y)
    with dn.profile() as many:
        ranks.allreduce([y] * 9)
    assert many.exchanges == one.exchanges


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2), (50_000,)])
def test_broadcast(ranks, device, shape):
    for root in {0, world.size - 1}:
        x = dn.asarray(values(world.rank, shape), device)
        for given in (x, x if world.rank == root else None):
            found = ranks.broadcast(given, root)
            assert type(found) is type(x)
            assert found is not x
            assert np.array_equal(host(found), values(root, shape))
        assert ranks.broadcast(10**999 + world.rank, root) == 10**999 + root
        assert ranks.broadcast(0 if world.rank == root else None, root) == 0


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("scale", [1, 9000])
def test_gather(ranks, device, axis, scale):
    parts = [
        np.moveaxis(values(rank, (scale * (rank % 3), 2, 3), "i4"), 0, axis)
        for rank in range(world.size)
    ]
    for root in (None, world.size - 1):
        found = ranks.gather(dn.asarray(parts[world.rank], device), root, axis)
        if root in (None, world.rank):
            assert np.array_equal(host(found), np.concatenate(parts, axis))
        else:
            assert found is None
    assert ranks.gather(world.rank).tolist() == list(range(world.size))


def test_a_barrier_waits_for_the_last_rank(ranks, folder):
    time.sleep(0.1 * (world.rank == world.size - 1))
    (folder / str(world.rank)).touch()
    ranks.barrier()
    assert len(list(folder.iterdir())) == world.size


def test_split(comm):
    with dn.Communicator(comm) as ranks, ranks.split(world.rank % 2) as half:
        alike = range(world.rank % 2, world.size, 2)
        assert half.gather(world.rank).tolist() == list(alike)
        with half.split(0) as same:
            assert same.allreduce(world.rank) == sum(alike)
        assert dn.Halo.split(9, 1, half.native).ranks == (len(alike),)
        rest = ranks.split(7 if world.rank else None)
        assert (rest and (rest.rank, rest.size)) == (
            (world.rank - 1, world.size - 1) if world.rank else None
        )
        if world.library == "mpi":
            assert ranks.split(0, -world.rank).rank == world.size - 1 - world.rank


@pytest.mark.parametrize(
    ("usual", "odd", "text"),
    [
        ("barrier()", "allreduce(1.0)", "the call is"),
        ("gather(x)", "broadcast(x)", "the call is"),
        ("allreduce(x)", "allreduce(np.ones(99_999))", "shape is"),
        ("allreduce({'a': x})", "allreduce({'b': x})", "the structure is"),
        ("allreduce([x, x])", "allreduce([x, x.astype('f4')])", "dtype of array 1 is"),
        ("broadcast(x)", "broadcast(x, 1)", "root is"),
        ("broadcast(x)", "broadcast(x[:1])", "the root has float64 of shape"),
        ("broadcast(None, last)", "broadcast(None, last)", "None on the root"),
        ("gather(x)", "gather(x.T)", "shape is"),
        ("gather(x)", "gather('text')", "number or an array"),
        ("gather(x)", "gather(x, axis=5)", "axis 5"),
        ("split(0)", "split('red')", "color"),
    ],
)
@pytest.mark.parametrize("practised", [False, True])
def test_calls_that_differ_raise_on_all_ranks_and_leave_them_in_step(
    ranks, usual, odd, text, practised
):
    if world.size == 1:
        pytest.skip("one rank differs from no other")
    names = {"ranks": ranks, "np": np, "x": np.ones((2, 3)), "last": world.size - 1}
    for call in ("broadcast(x)", "broadcast(x, 1)", "broadcast(x[:1])", "gather(x)") * practised:
        eval(f"ranks.{call}", names)
    with pytest.raises((TypeError, ValueError, IndexError), match=text):
        eval(f"ranks.{odd if world.rank == world.size - 1 else usual}", names)
    assert ranks.allreduce(1.0) == world.size


def test_random_calls_with_random_delays(ranks):
    shared, own = random.Random(0), random.Random(world.rank)
    for turn in range(150):
        time.sleep(own.choice([0] * 9 + [0.002]))
        count, root = shared.choice([1, 6, 200, 20_000, 40_000]), shared.randrange(world.size)
        x = np.full(count, turn + world.rank, "f8")
        if shared.random() < 0.7:
            assert (ranks.allreduce(x) == world.size * turn + sum(range(world.size))).all()
        else:
            assert (ranks.broadcast(x, root) == turn + root).all()


def test_broadcasts_and_gathers_whose_forms_come_and_go(ranks):
    shared = random.Random(1)
    for turn in range(120):
        dtype, root = shared.choice(["f8", "i8", ">f8"]), shared.choice([0, world.size - 1])
        lengths = [shared.choice([2, 2, 2, 0, 20_000]) for _ in range(world.size)]
        parts = [(np.arange(n) + 7 * turn + rank).astype(dtype) for rank, n in enumerate(lengths)]
        given = [shared.choice([None, np.zeros_like(parts[root])]) for _ in parts]
        given[root] = parts[root]
        found = ranks.broadcast(given[world.rank], root)
        assert (found.dtype.kind, found.tolist()) == (parts[0].dtype.kind, parts[root].tolist())
        found = ranks.gather(parts[world.rank], reader := shared.choice([None, root]))
        if reader in (None, world.rank):
            assert np.array_equal(found, np.concatenate(parts))
        else:
            assert found is None


def test_no_call_is_taken_for_an_earlier_one_of_as_many_bytes(ranks):
    for dtype in ["M8[s]", "M8[ns]", "U2", "S8", [("a", "f8")], [("b", "i8")], "<f8", "<i8"] * 2:
        for own in (ranks.broadcast, ranks.gather):
            found = own(np.ones(5, "i8").view(np.dtype(dtype).newbyteorder("=")))
            assert found.dtype == dtype
            if found.dtype.names:
                found.dtype.names = ("renamed",)
            del found
    for first, others in [(2, 3), (3, 2), (2, 2)]:
        found = ranks.gather(np.zeros((others if world.rank else first, 0)))
        assert found.shape == (first + others * (world.size - 1), 0)


def test_a_repeated_broadcast_or_gather_takes_one_round(comm):
    with dn.Communicator(comm) as ranks:
        x = np.arange(4.0)
        for _ in range(2):
            with dn.profile() as p:
                ranks.broadcast(None if world.rank else x), ranks.gather(x)
        assert p.exchanges == 2 * (world.size > 1)


def test_a_profile_counts_rounds_and_bytes(comm, device):
    with dn.Halo.grid((5, 8), (1, 0), comm, (world.size, 1), periodic=True) as halo:
        u = dn.asarray(np.ones((7, 8)), device)
        plan, several = halo.plan(u), world.size > 1
        for _ in range(4):
            halo.exchange(u)
        with dn.profile() as p:
            halo.exchange(u), halo.exchange(u), plan.run()
        assert (p.exchanges, p.bytes_sent, p.gathers) == (3 * several, 3 * 128 * several, 0)
        with dn.profile() as p:
            halo.gather(u[1:-1])
        assert p.gathers == 1


def test_the_log_says_which_transports_were_chosen(comm, caplog):
    with caplog.at_level(logging.INFO, "dunnage"), dn.Halo.split(9, 1, comm) as halo:
        for _ in range(6):
            halo.pad(np.ones(halo.shape))
            world.barrier()
    assert caplog.text.count("by shared: it is on this node") == len(halo._runner.peers)
