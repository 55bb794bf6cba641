"""Other ways to exchange halos between two ranks. Each function returns one exchange."""

import atexit
import itertools

import numpy as np
from mpi4py import MPI

import dunnage as dn

WIDTH = 2
LEAVING = {-1: slice(WIDTH, 2 * WIDTH), 0: slice(WIDTH, -WIDTH), 1: slice(-2 * WIDTH, -WIDTH)}
ARRIVING = {-1: slice(-WIDTH, None), 0: slice(WIDTH, -WIDTH), 1: slice(None, WIDTH)}

comm = MPI.COMM_WORLD
other = 1 - comm.rank


def messages():
    """The tag, the peer, and the regions sent and received, for a grid of 2 x 1 x 1 ranks."""
    for tag, way in enumerate(d for d in itertools.product((-1, 0, 1), repeat=3) if any(d)):
        regions = (tuple(cuts[side] for side in way) for cuts in (LEAVING, ARRIVING))
        yield tag, other if way[0] else comm.rank, *regions


def freed_at_exit(requests):
    atexit.register(lambda: [request.Free() for request in requests])


def started(requests):
    MPI.Prequest.Startall(requests)
    MPI.Request.Waitall(requests)


def grid_slices(fields):
    """26 messages, filled by slice copies. CuPy's fields are staged through pinned memory."""
    on_gpu = not isinstance(fields[0], np.ndarray)
    requests, packs, unpacks, downloads, uploads = [], [], [], [], []
    for tag, peer, sent, received in messages():
        shape = (len(fields), *fields[0][sent].shape)
        out, into = hosts = [dn.empty(shape, "f8", "pinned" if on_gpu else "cpu") for _ in range(2)]
        requests += [comm.Recv_init(into, peer, tag), comm.Send_init(out, peer, tag)]
        if on_gpu:
            import cupy as cp

            out, into = cp.empty(shape), cp.empty(shape)
            downloads.append((out, hosts[0]))
            uploads.append((into, hosts[1]))
        packs += [(part, field[sent]) for part, field in zip(out, fields, strict=True)]
        unpacks += [(field[received], part) for part, field in zip(into, fields, strict=True)]

    freed_at_exit(requests)

    def exchange():
        for dst, src in packs:
            dst[...] = src
        for there, host in downloads:
            there.get(out=host)
        started(requests)
        for there, host in uploads:
            there.set(host)
        for dst, src in unpacks:
            dst[...] = src
        if on_gpu:
            fields[0].device.synchronize()

    return exchange


def over_all(fields, datatype):
    places = [MPI.Get_address(field) for field in fields]
    whole = MPI.Datatype.Create_struct([1] * len(fields), places, [datatype] * len(fields))
    return [MPI.BOTTOM, 1, whole.Commit()]


def grid_datatypes(fields):
    def box(region):
        starts = [cut.indices(n)[0] for cut, n in zip(region, fields[0].shape, strict=True)]
        return MPI.DOUBLE.Create_subarray(fields[0].shape, fields[0][region].shape, starts)

    requests = []
    for tag, peer, sent, received in messages():
        requests.append(comm.Recv_init(over_all(fields, box(received)), peer, tag))
        requests.append(comm.Send_init(over_all(fields, box(sent)), peer, tag))
    freed_at_exit(requests)
    return lambda: started(requests)


def grid_numba(fields):
    """Loops written for this one grid: the two x slabs travel, and y and z wrap in place."""
    import numba

    @numba.njit
    def pack(fields, out):
        n = fields[0].shape[0] - 4
        for f, u in enumerate(fields):
            for side, i in enumerate((2, 3, n, n + 1)):
                for j in range(n):
                    row, packed = u[i, j + 2, 2:], out[f, side, j]
                    for k in range(n):
                        packed[k] = row[k]

    @numba.njit
    def unpack(fields, into):
        n = fields[0].shape[0] - 4
        for f, u in enumerate(fields):
            for side, i in enumerate((n + 2, n + 3, 0, 1)):
                for j in range(n):
                    row, packed = u[i, j + 2, 2:], into[f, side, j]
                    for k in range(n):
                        row[k] = packed[k]
            for i in range(n + 4):
                for j in range(2, n + 2):
                    row = u[i, j]
                    row[0], row[1], row[n + 2], row[n + 3] = row[n], row[n + 1], row[2], row[3]
                for ghost, owner in ((0, n), (1, n + 1), (n + 2, 2), (n + 3, 3)):
                    row, source = u[i, ghost], u[i, owner]
                    for k in range(n + 4):
                        row[k] = source[k]

    cells = len(fields[0]) - 2 * WIDTH
    out, into = np.empty((2, len(fields), 4, cells, cells))
    requests, fields = [comm.Recv_init(into, other), comm.Send_init(out, other)], tuple(fields)
    freed_at_exit(requests)
    return lambda: (pack(fields, out), started(requests), unpack(fields, into))


def grid_petsc(cells):
    """PETSc keeps the five fields interleaved, in a vector of its own."""
    from petsc4py import PETSc

    options = {"boundary_type": ["periodic"] * 3, "stencil_type": "box", "stencil_width": WIDTH}
    grid = PETSc.DMDA().create(3, 5, (cells, cells, 2 * cells), (1, 1, 2), **options)
    local = grid.createLocalVec()
    local.setRandom()
    return lambda: grid.localToLocal(local, local)


def grid_ghex(fields):
    """GHEX gets the fields in Fortran's order, which is its own. C's order is no faster."""
    from ghex.context import make_context
    from ghex.structured import regular
    from ghex.structured.cartesian_sets import UnitRange

    cells, context = len(fields[0]) - 2 * WIDTH, make_context(comm)
    plane = UnitRange(0, cells) * UnitRange(0, cells)
    own = plane * UnitRange(comm.rank * cells, (comm.rank + 1) * cells)
    domain = regular.DomainDescriptor(comm.rank, own)
    halos = regular.HaloGenerator(plane * UnitRange(0, 2 * cells), (WIDTH,) * 3, (True,) * 3)
    pattern = regular.make_pattern(context, halos, [domain])
    exchanger = regular.make_communication_object(context)
    described = [regular.make_field_descriptor(domain, u.T, (WIDTH,) * 3, u.shape) for u in fields]
    buffers = [pattern(field) for field in described]
    # Those refer to these, without keeping them alive.
    return lambda kept=(context, pattern, described): exchanger.exchange(buffers).wait()


def mesh_numpy(fields, sent, owned):
    out, into = np.empty((len(fields), len(sent))), np.empty((len(fields), len(fields[0]) - owned))
    requests = [comm.Recv_init(into, other), comm.Send_init(out, other)]
    packs = list(zip(fields, out, strict=True))
    unpacks = [(field[owned:], part) for field, part in zip(fields, into, strict=True)]

    freed_at_exit(requests)

    def exchange():
        for field, part in packs:
            field.take(sent, 0, part, "clip")
        started(requests)
        for ghosts, part in unpacks:
            ghosts[:] = part

    return exchange


def mesh_datatypes(fields, sent, owned):
    ghosts = MPI.DOUBLE.Create_indexed([len(fields[0]) - owned], [owned])
    picks = MPI.DOUBLE.Create_indexed_block(1, sent.tolist())
    requests = [
        comm.Recv_init(over_all(fields, ghosts), other),
        comm.Send_init(over_all(fields, picks), other),
    ]
    freed_at_exit(requests)
    return lambda: started(requests)


def bare_sendrecv(sent, received, rewritten=False):
    """Bytes that never change stay in the receiver's cache, as no real halo's do."""
    out, into = np.ones(sent), np.ones(received)
    if rewritten:
        return lambda: (out.fill(2), comm.Sendrecv(out, other, 0, into, other, 0))
    return lambda: comm.Sendrecv(out, other, 0, into, other, 0)


def mesh_petsc(fields, wanted_there, owned):
    """A star forest, which broadcasts each field from its roots to its leaves."""
    from petsc4py import PETSc

    forest = PETSc.SF().create()
    remote = np.stack([np.full(len(wanted_there), other), wanted_there], 1)
    forest.setGraph(owned, None, remote.astype(PETSc.IntType))
    parts = [(MPI.DOUBLE, field[:owned], field[owned:], MPI.REPLACE) for field in fields]

    def exchange():
        for part in parts:
            forest.bcastBegin(*part)
        for part in parts:
            forest.bcastEnd(*part)

    return exchange


def ids_petsc(owned, ghosts, total):
    """A star forest from global ids, by PETSc's own way through a directory in a dense layout."""
    from petsc4py import PETSc

    share = total // comm.size

    def forest(ids):
        star = PETSc.SF().create(comm)
        star.setGraph(share, None, np.column_stack(np.divmod(ids, share)).astype(PETSc.IntType))
        return star

    def run():
        homes, unit = np.empty((share, 2), PETSc.IntType), MPI.INT.Create_contiguous(2).Commit()
        places = np.column_stack([np.full(len(owned), comm.rank), np.arange(len(owned))])
        places, found = places.astype(PETSc.IntType), np.empty((len(ghosts), 2), PETSc.IntType)
        told, asked, result = forest(owned), forest(ghosts), PETSc.SF().create(comm)
        told.reduceBegin(unit, places, homes, MPI.REPLACE)
        told.reduceEnd(unit, places, homes, MPI.REPLACE)
        asked.bcastBegin(unit, homes, found, MPI.REPLACE)
        asked.bcastEnd(unit, homes, found, MPI.REPLACE)
        result.setGraph(len(owned), None, found)
        result.setUp()
        for star in (told, asked, result):
            star.destroy()
        unit.Free()
        return found

    assert np.array_equal(run(), np.column_stack([np.full(len(ghosts), other), range(len(ghosts))]))
    return run


def migrate_numpy(ranks, fields):
    order = np.argsort(ranks.astype(np.uint16), kind="stable")
    counts = np.bincount(ranks, minlength=comm.size)
    comm.Alltoall(counts, coming := np.empty_like(counts))
    results = []
    for field in fields:
        results.append(np.empty((coming.sum(), *field.shape[1:]), field.dtype))
        width = field[0].size
        comm.Alltoallv([np.take(field, order, 0), counts * width], [results[-1], coming * width])
    return results
