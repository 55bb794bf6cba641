"""The halo of blocks along one axis, of which a rank may hold several."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ..comm import Group
from ..layout import Move, pair
from .fields import Form
from .halo import Halo
from .patterns.grids import Axis
from .patterns.regions import Region
from .running.schedule import Messages, Operation, Schedule


class _End(NamedTuple):
    rank: int
    field: int
    region: Region


def block_halo(
    group: Group,
    edges: Sequence[int],
    owners: Sequence[int],
    width: tuple[int, int],
    periodic: bool,
) -> Halo:
    """Block b has the cells [edges[b], edges[b + 1]), and lies on the rank owners[b].

    The fields of an exchange are this rank's blocks with their ghosts, in order.
    """
    axis, first = Axis(tuple(edges), width, periodic), owners.index(group.rank)
    axis.check()
    crossings = [
        (
            _End(owners[stretch.owner], stretch.owner - first, (stretch.there,)),
            _End(owners[block], block - first, (stretch.here,)),
        )
        for block in range(len(owners))
        for stretch in axis.stretches(block, False)
        if stretch.is_ghost and group.rank in (owners[block], owners[stretch.owner])
    ]
    peers = sorted({end.rank for ends in crossings for end in ends} - {group.rank})
    scheduler = partial(_schedule, crossings, peers, group.rank)
    return Halo._over(group, 1, scheduler, peers, None)


def _schedule(
    crossings: list[tuple[_End, _End]],
    peers: list[int],
    rank: int,
    forms: Sequence[Form],
    operation: Operation,
) -> Schedule:
    slots = {peer: n for n, peer in enumerate([*peers, rank], len(forms))}
    sent, received = Messages(slots), Messages(slots)
    direct: list[Move] = []
    for src, dst in crossings:
        if src.rank == dst.rank:
            moves = pair(forms[src.field].layout(src.region), forms[dst.field].layout(dst.region))
            if moves is not None:
                direct += (move.between(src.field, dst.field) for move in moves)
                continue
        if src.rank == rank:
            sent.add(src.field, forms[src.field], {dst.rank: [src.region]})
        if dst.rank == rank:
            received.add(dst.field, forms[dst.field], {src.rank: [dst.region]})
    arriving = {0: [move.reversed() for move in received.moves]}
    return Schedule(rank, sent, received, direct, arriving, f"{operation} of {forms[0].agreed()}")
