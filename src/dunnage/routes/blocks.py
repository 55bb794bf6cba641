"""The halo of a grid of blocks, of which a rank may hold several."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from ..comm import Group
from ..layout import Move, pair_layouts
from .fields import Form
from .halo import Halo
from .patterns.axes import NOBODY, Axis
from .patterns.regions import Points, Region
from .running.schedule import Messages, Operation, Schedule


class _End(NamedTuple):
    rank: int
    field: int
    region: Region


def block_halo(
    group: Group, shape: Sequence[int], axes: Mapping[int, Axis], owners: Sequence[int]
) -> Halo:
    """Block b, counted row-major over the `axes` that are cut, lies on the rank owners[b].

    The fields of an exchange are this rank's blocks with their ghosts, in order.
    """
    for axis in axes.values():
        axis.check()

    def region(parts: Sequence[Points]) -> Region:
        cut = dict(zip(axes, parts, strict=True))
        return tuple(cut.get(a, Points(0, length)) for a, length in enumerate(shape))

    crossings = [
        (src._replace(region=region(src.region)), dst._replace(region=region(dst.region)))
        for src, dst in _crossings(list(axes.values()), owners, group.rank)
    ]
    peers = sorted({end.rank for ends in crossings for end in ends} - {group.rank})
    scheduler = partial(_schedule, crossings, peers, group.rank)
    return Halo._over(group, len(shape), scheduler, peers, None)


def _crossings(
    axes: Sequence[Axis], owners: Sequence[int], rank: int
) -> Iterator[tuple[_End, _End]]:
    """Where each ghost box that concerns this rank comes from, and where it lies."""
    grid, first = [len(axis.edges) - 1 for axis in axes], owners.index(rank)
    mine = np.transpose(np.unravel_index(range(first, first + owners.count(rank)), grid)).tolist()
    for place in sorted({p for own in mine for p in product(*map(Axis.near, axes, own))}):
        block = int(np.ravel_multi_index(place, grid))
        for box in product(
            *(axis.stretches(at, False) for axis, at in zip(axes, place, strict=True))
        ):
            source, here, there, ghostly, _ = zip(*box, strict=True)
            if any(ghostly) and NOBODY not in source:
                owner = int(np.ravel_multi_index(source, grid))
                if rank in (owners[block], owners[owner]):
                    src = _End(owners[owner], owner - first, there)
                    yield src, _End(owners[block], block - first, here)


def _schedule(
    crossings: list[tuple[_End, _End]],
    peers: list[int],
    rank: int,
    forms: Sequence[Form],
    operation: Operation,
) -> Schedule:
    slots = {peer: n for n, peer in enumerate([*peers, rank], len(forms))}
    sent, received = Messages(slots, True), Messages(slots, False)
    direct: list[Move] = []
    for src, dst in crossings:
        if src.rank == dst.rank:
            moves = pair_layouts(
                forms[src.field].layout(src.region), forms[dst.field].layout(dst.region)
            )
            if moves is not None:
                direct += (move.between(src.field, dst.field) for move in moves)
                continue
        if src.rank == rank:
            sent.add(src.field, forms[src.field], {dst.rank: [src.region]})
        if dst.rank == rank:
            received.add(dst.field, forms[dst.field], {src.rank: [dst.region]})
    arriving = {0: [move.reversed() for move in received.moves]}
    return Schedule(rank, sent, received, direct, arriving, f"{operation} of {forms[0].agreed()}")
