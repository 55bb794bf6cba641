"""Any amount of data between all ranks, through the bounded buffers of a halo's links."""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import zip_longest
from typing import Any

from ..memory import Gpu
from ..packing import Transfer
from . import lingering
from .connections import Connections
from .library import mpi
from .links import FAILED, MPI, Link
from .ranks import Ranks

# Gives the selection for one turn. Two ranks list what passes between them in the same order.
Load = Callable[[], object]

# For less than this, mapping the other rank's memory is not worth while.
_SHARED_BYTES = 16 << 10


@cache
def _keyval() -> int:
    return int(mpi().Comm.Create_keyval())


class Courier:
    """One communicator's courier. It works on after that communicator has been freed."""

    def __init__(self, group: Ranks) -> None:
        self._connections = Connections(group, (), None)
        self._connections.belong_to(self)
        self.group = Ranks(self._connections.comm)
        self._parities: dict[int, int] = {}

    @classmethod
    def of(cls, comm: Any) -> "Courier":
        """This is collective. All that live on one rank alone share a courier."""
        group = Ranks(comm)
        if group.size == 1:
            return _alone()
        courier: Courier | None = comm.Get_attr(_keyval())
        if courier is None:
            courier = cls(group)
            comm.Set_attr(_keyval(), courier)
        return courier

    def swap(self, loads: Callable[[int], tuple[Iterable[Load], Iterable[Load]]]) -> None:
        """Meet each rank in turn. `loads(peer)` is what goes to it, and where its values land.

        A failure is raised on all ranks, once every turn has been taken.
        """
        group, errors = self.group, list[Exception]()
        for step in range(group.size):
            peer = (step - group.rank) % group.size
            if peer != group.rank:
                for outgoing, incoming in zip_longest(*loads(peer)):
                    self._turn(self._connections.link(peer), outgoing, incoming, errors)
        with group.together():
            if errors:
                raise errors[0]

    def _turn(
        self, link: Link, outgoing: Load | None, incoming: Load | None, errors: list[Exception]
    ) -> None:
        parity = self._parities[link.peer] = self._parities.get(link.peer, 0) ^ 1
        gpu = None
        try:
            source, target = (Transfer([f()] if f else [], "native") for f in (outgoing, incoming))
            gpu = _gpu_of(target)
            nbytes, sender = source.message.nbytes, _gpu_of(source) if outgoing else gpu
            way = self._connections.transport_for(sender) if nbytes >= _SHARED_BYTES else MPI
            message = link.outgoing(0, nbytes, way, sender, parity)
            if nbytes:
                source.relay(message.payload, unpacking=False)
        except Exception as error:
            errors.append(error)
            message = link.failure()
        message.seal()
        requests = [link.receive, message.request]
        mpi().Prequest.Startall(requests)
        mpi().Request.Waitall(requests)
        header, requests = link.header(), []
        payload = link.incoming(header, gpu, requests)
        mpi().Request.Waitall(requests)
        lingering.collect()
        if incoming and header.state != FAILED and not errors:
            try:
                target.relay(payload, unpacking=True)
            except Exception as error:
                errors.append(error)


@cache
def _alone() -> Courier:
    return Courier(Ranks(None))


def _gpu_of(transfer: Transfer) -> Gpu | None:
    return transfer.views[0].gpu if transfer.views else None
