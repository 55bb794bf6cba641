"""A user's program for `mypy --strict`, which .ci/run checks against the installed wheel.

Each `type: ignore` marks a mistake that must be reported, since an unused one is an error.
"""

from typing import Any, assert_type

import jax
import numpy as np
import torch
from mpi4py import MPI
from numpy.typing import NDArray

import dunnage as dn
import dunnage.jax as dj
import dunnage.torch as dt
from dunnage.typing import ArrayT, Boundary, Comm, Selection, StreamLike

Floats = NDArray[np.float64]


def padded(halo: dn.Halo, x: ArrayT, walls: Boundary, stream: StreamLike = None) -> ArrayT:
    return halo.pad(x, walls, stream=stream)


def grids(comm: Comm, u: Floats, t: torch.Tensor, j: jax.Array) -> None:
    with dn.Halo.split((8, 8), [1, (2, 0)], comm, periodic=(True, False), multiple=2) as halo:
        assert_type(padded(halo, u, [0.0, ("edge", None)], dn.Stream()), Floats)
        assert_type(halo.pad(t, stream=torch.cuda.current_stream()), torch.Tensor)
        assert_type(halo.fold(j), jax.Array)
        assert_type(halo.pad(dn.Field(t, dtype=torch.float16)), torch.Tensor)
        assert_type(dt.pad(halo.coarsen(2), halo.part(t), "reflect"), torch.Tensor)
        assert_type(dj.pad(halo, j), jax.Array)
        assert_type(halo.gather(u, root=0), Floats | None)
        u[halo.at(0)] = u[halo.slices].sum()
        halo.exchange(u, dn.Field(t, axis=1, stagger=[0]))
        halo.plan(u).start().wait()
        halo.pad([1.0, 2.0])  # type: ignore[arg-type]
        halo.exchange(u, stream="fast")  # type: ignore[arg-type]


def ranks(u: Floats, t: torch.Tensor, group: torch.distributed.ProcessGroup) -> None:
    comm = dn.world()
    assert_type(comm.allreduce(1.5) + comm.rank, float)
    assert_type(comm.allreduce(u, "max"), Floats)
    assert_type(dt.allreduce(comm, t), torch.Tensor)
    route = dn.Route.from_ids([1, 2], t, group)
    assert_type(route.forward(t), torch.Tensor)
    assert_type(route.reverse(u, u, op="copy"), tuple[Floats, ...])
    assert_type(dn.Domain([1.0], MPI.COMM_WORLD).ghosts(t, 0.1), tuple[dn.Route, torch.Tensor])
    assert_type(dn.mpi.recv(MPI.COMM_WORLD, 0, u, t), MPI.Status)
    dn.Halo.from_graph([(0, 1)], comm="world")  # type: ignore[arg-type]


def messages(u: Floats, t: torch.Tensor) -> None:
    assert_type(rows := dn.take(t, [2, 0]), Selection)
    assert_type(dn.pack(u[:, 2:4]), NDArray[np.uint8])
    assert_type(dn.Plan(dn.cast(rows, "f2"), b"ab").pack(t), torch.Tensor)
    assert_type(dn.asarray(rows, "cpu"), NDArray[Any])
    dn.unpack(bytearray(8), dn.typed(u, dn.types.vector(1, 1, 1, dn.types.DOUBLE)))
    dn.unpack(rows, 3)  # type: ignore[arg-type]


def shards(u: Floats) -> None:
    a = dn.ShardedArray.from_array(u, ["cpu", ["cuda:0"]], (0, 1), [[1, 2], None], halo=1)
    a[..., 1:] = a.reshard(axis=1)
    assert_type(a.gather(), NDArray[Any])
    assert_type(a.map(lambda shard: "done"), list[str])


@dn.nbody.pairwise
def springs(target: Any, source: Any, *, stiffness: float) -> Any:
    return stiffness * (source.position - target.position)


def bodies_and_frames(u: Floats) -> None:
    springs.within(0.3, box=[1, 1, None])({"position": u}, stiffness=2.0)
    assert_type(dn.nbody.gravity(u, [1, 2], eps=0.1), tuple[NDArray[Any], NDArray[Any]])
    with dn.nbody.Simulation(dn.nbody.plummer(9), devices=["cpu"], comm=dn.world()) as run:
        assert_type(run.energy(), tuple[float, float])
    assert_type(dn.fec.LDGM().encode(u), NDArray[np.uint8])
    with dn.udp.Receiver() as rx, dn.udp.Sender(rx.address, loss="auto") as tx:
        assert_type(tx.send({"u": u}, meta={"step": 7}), int)
        tx.send(u, meta=print)  # type: ignore[arg-type]
