"""A private communicator with links over it, and their freeing."""

import atexit
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from ..memory import Gpu
from . import lingering
from .library import is_gpu_aware, mpi
from .links import GPU_AWARE, IPC, MPI, SHARED, TRANSPORTS, Link
from .ranks import Ranks

_open: set["Connections"] = set()
# The collector may run on any thread, so it only lists these, and the next constructor frees them.
_dropped: list["Connections"] = []


def chosen_transport(transport: str | None) -> str:
    name = os.environ.get("DUNNAGE_TRANSPORT") or "auto" if transport is None else transport
    if name not in ("auto", *TRANSPORTS):
        raise ValueError(f"the transport must be one of {['auto', *TRANSPORTS]}, not {name!r}")
    return name


class Connections:
    """This rank's links to some others. Making it is collective."""

    def __init__(self, group: Ranks, peers: Iterable[int], transport: str | None) -> None:
        with group.together():
            self._transport = chosen_transport(transport)
        while _dropped:
            _dropped.pop().free(politely=False)
        self.rank = group.rank
        self.links: dict[int, Link] = {}
        self.on_free: Callable[[], None] = lambda: None
        self.busy = self.freed = False
        self.comm: Any = group.comm.Dup() if group.size > 1 else None
        if self.comm is not None:
            node = self.comm.Split_type(mpi().COMM_TYPE_SHARED)
            self._nearby = set(node.allgather(group.rank))
            node.Free()
            _open.add(self)
        for peer in peers:
            self.link(peer)

    def belong_to(self, owner: object) -> None:
        if self.comm is not None:
            weakref.finalize(owner, _dropped.append, self).atexit = False

    def link(self, peer: int) -> Link:
        if peer not in self.links:
            self.links[peer] = Link(self.comm, peer, peer in self._nearby, self._transport == "ipc")
        return self.links[peer]

    def transport_for(self, gpu: Gpu | None) -> int:
        """The transport to try for values that all lie on `gpu`, or on the host."""
        if self._transport == "mpi":
            return MPI
        if gpu is None:
            return SHARED
        if self._transport == "gpu-aware":
            if not (gpu.simulated or is_gpu_aware()):
                raise ValueError(
                    "the transport is 'gpu-aware', but this MPI does not say that it is"
                )
            return GPU_AWARE
        return MPI if self._transport == "shared" else IPC

    def free(self, *, politely: bool) -> None:
        """Politely means waiting until the peers have let go of our GPU memory."""
        self.freed = True
        self.on_free()
        if self not in _open or mpi().Is_finalized():
            return
        _open.remove(self)
        unfinished = [request for link in self.links.values() for request in link.close()]
        if politely:
            mpi().Request.Waitall(unfinished)
        lingering.collect()
        self.links.clear()
        self.comm.Free()


@atexit.register
def _free_all() -> None:
    """Some MPIs complain of every request that is left when they shut down."""
    for connections in list(_open):
        if not connections.busy:
            connections.free(politely=False)
    lingering.give_up()


def _forget_all() -> None:
    _open.clear()
    _dropped.clear()
    lingering.forget()


os.register_at_fork(after_in_child=_forget_all)
