"""The steps of whole programs: mpiexec -n 2 python benchmarks/programs.py [pad] [domain] [pencils]

With --device cuda:0 the peers are the same code in CuPy, staged through the host for MPI.
"""

import argparse
import importlib.util
from itertools import product

import numpy as np
from mpi4py import MPI
from timing import header, mpi_library, processor, row, slowest_rank

import dunnage as dn

comm = MPI.COMM_WORLD
say = row if comm.rank == 0 else lambda *cells: None


def timed(xp, contenders, rounds=21, before=lambda: None):
    wait = (lambda: None) if xp is np else xp.cuda.Device().synchronize
    finished = {name: lambda f=f: (f(), wait()) for name, f in contenders.items()}
    return slowest_rank(comm, finished, rounds, lambda: (before(), wait()))


def pad(xp, device):
    names = ["pad", "copy, exchange", "np.pad, exchange", "fold", "pad over copy and exchange"]
    header("cells a rank, float64", *names) if comm.rank == 0 else None
    for n, width, rule in [
        (128, 1, "wrap"),
        (128, 2, "wrap"),
        (128, 2, "reflect"),
        (64, 2, "wrap"),
    ]:
        pad_case(xp, n, width, rule)


def pad_case(xp, n, width, rule):
    whole = np.random.default_rng(0).random((comm.size * n, n, n))
    halo = dn.Halo.split(whole.shape, width, comm, (comm.size, 1, 1), rule == "wrap")
    x, boundary = xp.asarray(whole[halo.slices]), None if rule == "wrap" else rule
    u, spare = halo.pad(x, boundary), xp.empty_like(x)
    wanted = np.pad(whole, width, rule)[comm.rank * n :][: n + 2 * width]
    assert np.array_equal(dn.asarray(u, "cpu"), wanted)
    contenders = {
        "pad": lambda: halo.pad(x, boundary),
        "copy": lambda: (xp.copyto(spare, x), halo.exchange(dn.Field(u, boundary=boundary))),
        "np.pad": lambda: halo.exchange(dn.Field(xp.pad(x, width), boundary=boundary)),
        "fold": lambda: halo.fold(u, boundary),
    }
    times = timed(xp, contenders, 41)
    say(f"{n}^3, width {width}, {rule}", *times, times[0] / times[1])
    halo.close()


def trade(xp, ranks, index, fields):
    """Send each field's rows `index` to `ranks`, by argsort and Alltoallv."""
    order = xp.argsort(ranks.astype(np.uint8), kind="stable")
    order = order if index is None else index[order]
    sent = dn.asarray(xp.bincount(ranks, minlength=comm.size), "cpu")
    comm.Alltoall(sent, received := np.empty_like(sent))
    results = []
    for field in fields:
        values, width = dn.asarray(field.take(order, axis=0), "cpu"), field.size // len(field)
        result = np.empty((received.sum(), *field.shape[1:]), field.dtype)
        comm.Alltoallv([values, sent * width], [result, received * width])
        results.append(xp.asarray(result))
    return results


def by_hand(xp, position, velocity, ids, reach):
    """For unit cubes in a row along the first axis."""
    box = xp.asarray([comm.size, 1.0, 1.0])
    position -= xp.floor(position / box) * box
    moved = trade(xp, position[:, 0].astype(int), None, [position, velocity, ids])
    local = moved[0] - xp.asarray([comm.rank, 0, 0])
    low, high = local < reach, local >= 1 - reach
    either = low | high
    near = xp.flatnonzero(either[:, 0] | either[:, 1] | either[:, 2])
    sides, rim = (
        {-1: low[near].T.copy(), 0: xp.ones((3, len(near)), bool), 1: high[near].T.copy()},
        moved[0][near],
    )
    images, ranks = [], []
    for i, j, k in filter(any, product((-1, 0, 1), repeat=3)):
        wraps, rank = divmod(comm.rank + i, comm.size)
        images.append(
            rim[sides[i][0] & sides[j][1] & sides[k][2]] - box * xp.asarray([wraps, j, k])
        )
        ranks.append(xp.full(len(images[-1]), rank))
    return *moved, trade(xp, xp.concatenate(ranks), None, [xp.concatenate(images)])[0]


def domain(xp, device):
    names = ["Domain", "argsort, Alltoallv", "speed-up", "ghosts, % of particles", "reverse"]
    header("particles a rank", *names) if comm.rank == 0 else None
    for count in (10_000, 100_000, 1_000_000) + (10_000_000,) * (xp is not np):
        domain_case(xp, count)


def domain_case(xp, count):
    rng = np.random.default_rng(comm.rank)
    # As in a Lennard-Jones liquid: a density of 0.8442, and a reach of 2.8. Of all, 2% leave.
    reach, start = 2.8 * (0.8442 / count) ** (1 / 3), rng.random((count, 3))
    start = xp.asarray(start + rng.uniform(-0.04, 0.04, (count, 3)) + [comm.rank, 0, 0])
    position, velocity, ids = start.copy(), xp.asarray(rng.random((count, 3))), xp.arange(count)
    box = dn.Domain([comm.size, 1, 1], comm, (comm.size, 1, 1), True)

    def ours():
        moved = box.migrate(position).forward(position, velocity, ids)
        route, shift = box.ghosts(moved[0], reach)
        return *moved, route.forward(moved[0]) + shift

    def theirs():
        return by_hand(xp, position, velocity, ids, reach)

    *moved, ghosts = ours()
    xp.copyto(position, start)
    *wanted, images = theirs()
    assert all((a == b).all() for a, b in zip(moved, wanted, strict=True))
    assert (xp.sort(ghosts, axis=0) == xp.sort(images, axis=0)).all()
    times = timed(xp, {"ours": ours, "theirs": theirs}, 15, lambda: xp.copyto(position, start))
    routes = []
    (back,) = timed(
        xp,
        {"reverse": lambda: routes.pop().reverse(ghosts, out=moved[1])},
        7,
        lambda: routes.append(box.ghosts(moved[0], reach)[0]),
    )
    say(f"{count:,}", *times, times[1] / times[0], 100 * len(ghosts) / count, back)


def pencils(xp, device):
    names = ["b[...] = a", "mpi4py-fft", "speed-up", "3-D FFT", "mpi4py-fft", "speed-up"]
    if xp is not np:
        names = ["b[...] = a", "a copy of the shard", "3-D FFT", "its local FFTs"]
    header("complex128", *names) if comm.rank == 0 else None
    for n, axis in [(64, 1), (128, 1), (256, 1), (256, 2)]:
        pencil_case(xp, device, n, axis)


def pencil_case(xp, device, n, axis):
    fft = xp.fft if xp is not np else importlib.import_module("scipy.fft")
    x = np.random.default_rng(0).random((n, n, n, 2)).view(complex)[..., 0]
    a = dn.ShardedArray.from_array(x, device, (0, 1), comm=comm, grid=(comm.size, 1))
    b = a.reshard(axis=(axis, 3 - axis))
    first, second = (xp.asarray(each.shards[0].array) for each in (a, b))

    def local(array, axes):
        # As mpi4py-fft does with SciPy's transform.
        array[...] = fft.fftn(array, axes=axes)

    def whole():
        local(first, (1, 2))
        b[...] = a
        local(second, (0,))

    def reset():
        dn.copy(first, x[a.shards[0].slices])

    whole()
    assert np.allclose(dn.asarray(second, "cpu"), np.fft.fftn(x)[b.shards[0].slices])
    contenders = {"assign": lambda: b.__setitem__(..., a)}
    if xp is not np:
        contenders["copy"] = lambda: xp.copyto(second.reshape(-1), first.reshape(-1))
        contenders |= {"whole": whole, "local": lambda: (local(first, (1, 2)), local(second, (0,)))}
        return say(f"{n}^3, axis 0 to {axis}", *timed(xp, contenders, 11, reset))
    from mpi4py_fft import PFFT

    peer = PFFT(comm, x.shape, ((0,), (3 - axis, axis)), complex, grid=(-1,), backend="scipy")
    source, target = peer.forward.input_array, peer.forward.output_array
    source[...] = x[peer.local_slice(False)]
    peer.forward(normalize=False)
    assert np.allclose(target, second)
    contenders["transfer"] = lambda: peer.transfer[0].forward(source, target)
    contenders |= {"whole": whole, "peer": lambda: peer.forward(normalize=False)}
    times = timed(xp, contenders, 11, lambda: (reset(), np.copyto(source, first)))
    return say(
        f"{n}^3, axis 0 to {axis}", *times[:2], times[1] / times[0], *times[2:], times[3] / times[2]
    )


def main():
    parts = {"pad": pad, "domain": domain, "pencils": pencils}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default, all that can run")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    dn.set_num_threads(1)
    if comm.rank == 0:
        print(f"{processor()}; {options.device}; {mpi_library()}; {comm.size} ranks; milliseconds")
    if options.device == "cpu" and not importlib.util.find_spec("mpi4py_fft"):
        if "pencils" in options.parts:
            parser.error("pencils needs its peer, mpi4py-fft")
        del parts["pencils"]
    for name in options.parts or parts:
        parts[name](dn.array_module(options.device), options.device)


if __name__ == "__main__":
    main()
