"""Choosing which parts run each loop's indices, and placing new arrays to match their operands.

A loop's share is the distribution of its indices over the parts.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...expressions import Accumulator
from ...layout import Distribution
from ..forms import Form, Ints, dense_form, memory_order
from ..fusion import Access, FusedLoop, StorageView, item_size
from .outlines import BUFFERED, GHOSTS, OWN, Task, check_size, copy_loop
from .placements import (
    BlockPlacement,
    Parts,
    bounds_of,
    counted,
    cut_at,
    dense_strides,
    edges_of,
    filled,
    picked,
    placement_of,
    spread,
    whole,
)
from .reaches import covered_axes, margins_for, reach_of, share_for

# The number of partial results that one part combines, at each level of a reduction tree.
_FAN_IN = 16
_USUAL_MARGIN = 8


def usual_placement(form: Form, parts: Parts, split_bytes: int) -> BlockPlacement:
    small = form.nbytes < split_bytes
    return placement_of(form, whole(form.shape) if small else spread(form.shape, parts))


class Aligning:
    """Turns loops into tasks, and gives each new base a placement.

    If a base's placement does not suit a loop, it is copied into an extra base. `latest` maps each
    base to its newest copy.
    """

    def __init__(
        self, roots: Sequence[tuple[Form, BlockPlacement | None]], parts: Parts, split_bytes: int
    ) -> None:
        self._parts, self._split_bytes = parts, split_bytes
        self._forms = [form for form, _ in roots]
        self.placements: list[Any] = [placement for _, placement in roots]
        self.latest = list(range(len(roots)))
        # The bases whose margins cannot grow: given ones, and the targets of sums.
        self.fixed = {n for n, placement in enumerate(self.placements) if placement is not None}
        self.tasks: list[Task] = []
        self._statement = 0
        self._expected: dict[Ints, Distribution] = {}

    def wall_of(self, view: StorageView) -> object:
        """A key for the parts that hold the view.

        None if every part that holds the base has some.
        """
        placement = self.placements[view.base] or self._usual(view.base)
        reach = reach_of(
            Access(view.base, view.offset, view.strides, view.code), view.shape, placement
        )
        share = reach and share_for(reach, view.shape, placement.distribution)
        return (
            view
            if share is None
            else None
            if _nonempty_blocks(share) == _nonempty_blocks(placement.distribution)
            else share
        )

    def expect(self, loop: FusedLoop) -> None:
        """Note the share of a loop that writes an existing array, so its temporaries can match."""
        stores = range(loop.loads, loop.loads + len(loop.results))
        old = [n for n in stores if self.placements[loop.accesses[n].base] is not None]
        for _, share, _ in self._candidates(loop, old, ()):
            self._expected.setdefault(loop.shape, share)

    def placement(self, base: int) -> BlockPlacement:
        if self.placements[base] is None:
            self.placements[base] = self._usual(base)
        return self.placements[base]  # type: ignore[no-any-return]

    def _usual(self, base: int) -> BlockPlacement:
        return usual_placement(self._forms[base], self._parts, self._split_bytes)

    def _new_base(self, placement: BlockPlacement | None, form: Form) -> int:
        self.placements.append(placement)
        self._forms.append(form)
        self.latest.append(len(self.latest))
        return self.latest[-1]

    def _renamed(self, loop: FusedLoop) -> FusedLoop:
        accesses = (a._replace(base=self.latest[a.base]) for a in loop.accesses)
        return loop._replace(accesses=tuple(accesses))

    def add(self, loop: FusedLoop, moved: Sequence[int], statement: int, as_it_lies: bool) -> None:
        loop, self._statement = self._renamed(loop), statement
        for load in loop.accesses[: loop.loads]:
            self.placement(load.base)
        loop, share, chosen = self._choose_share(loop)
        stores = loop.accesses[loop.loads :][: len(loop.results)]
        for store in stores:
            if self.placements[store.base] is None:
                self.placements[store.base] = self._derived(store, share, chosen)
        for load in () if as_it_lies else loop.accesses[: loop.loads]:
            self._bring(load._replace(base=self.latest[load.base]), loop, share, chosen)
        self._finish(self._renamed(loop), share, chosen, [self.latest[base] for base in moved])

    def _finish(
        self, loop: FusedLoop, share: Distribution, chosen: bool, moved: Sequence[int]
    ) -> None:
        later, first = [], len(loop.accesses) - len(loop.sums)
        accesses = list(loop.accesses)
        for n, (name, node) in enumerate(loop.sums, first):
            accesses[n], again = self._sum(
                loop, accesses[n], name, loop.nodes[node][1], share, chosen
            )
            later += again
        loop = loop._replace(accesses=tuple(accesses))
        ways = tuple(
            self._way(access, share, n < loop.loads) if n < first else OWN
            for n, access in enumerate(accesses)
        )
        check_size(loop, self.placements, ways, self._parts)
        self.tasks.append(Task(loop, share, ways, tuple(moved), self._statement))
        for each, own_share in later:
            self._finish(each, own_share, chosen, ())

    def _choose_share(self, loop: FusedLoop) -> tuple[FusedLoop, Distribution, bool]:
        """The loop, its share, and whether that follows a `chosen` distribution.

        The loop's axes may be rearranged.
        """
        stores = loop.accesses[loop.loads :][: len(loop.results)]
        for store in stores:
            small = self._forms[store.base].nbytes < self._split_bytes
            if small or self._axes(store, loop.shape) is None:
                self.placement(store.base)
        old = [n for n, a in enumerate(stores, loop.loads) if self.placements[a.base] is not None]
        axes = range(len(loop.shape) if len(old) == len(stores) else 0)
        free = [axis for axis in axes if loop.reduced[axis] or not loop.sums]
        if found := list(self._candidates(loop, old, free))[:1]:
            return found[0]
        covering = [n for n, a in enumerate(loop.accesses[: loop.loads]) if all(a.strides)]
        found = [each for each in self._candidates(loop, covering, free) if each[1].axes]
        if found:
            best = max(map(_rating, found))
            equals = list({each[:2]: each for each in found if _rating(each) == best}.values())
            expected, first = self._expected.get(loop.shape), equals[0][1]
            if len(equals) > 1 and expected and _are_near(expected, first):
                return loop, expected, equals[0][2]
            # Of a stencil's shifted slices, follow the middle one.
            return sorted(equals, key=lambda each: sum(map(sum, each[1].edges)))[len(equals) // 2]
        for n, store in enumerate(stores, loop.loads):
            self.placement(store.base)
            if found := list(self._candidates(loop, [n], ())):
                return found[0]
        small = 8 * math.prod(loop.shape) < self._split_bytes
        return loop, whole(loop.shape) if small else spread(loop.shape, self._parts), False

    def _candidates(
        self, loop: FusedLoop, numbers: Sequence[int], free: Sequence[int]
    ) -> Iterator[tuple[FusedLoop, Distribution, bool]]:
        """The shares that keep each of these accesses local. The `free` axes may be rearranged."""
        for n in numbers:
            placement = self.placements[loop.accesses[n].base]
            own, reach = loop, reach_of(loop.accesses[n], loop.shape, placement)
            share = reach and share_for(reach, loop.shape, placement.distribution)
            if share is None and free:
                own = _following(loop, n, placement, free)
                reach = reach_of(own.accesses[n], own.shape, placement)
                share = reach and share_for(reach, own.shape, placement.distribution)
            if share is not None:
                yield own, share, placement.chosen

    def _axes(self, access: Access, shape: Ints) -> dict[int, int] | None:
        root = self.placements[access.base] or self._usual(access.base)
        if item_size(access.code) != root.itemsize:
            return None
        return covered_axes(reach_of(access, shape, root), shape, root.distribution.shape)

    def _derived(self, access: Access, share: Distribution, chosen: bool) -> BlockPlacement:
        """A placement that follows the share, for a base that the access covers.

        Along reduced axes, the owners of the first non-empty blocks get it.
        """
        usual, axes = self._usual(access.base), self._axes(access, share.shape)
        if axes is None or self._forms[access.base].nbytes < self._split_bytes:
            return usual
        edges = {axes[n]: each for n, each in edges_of(share).items() if n in axes}
        owners = picked(share, {n: filled(share, n)[0] for n in share.axes if n not in axes})
        distribution = cut_at(usual.distribution.shape, edges, owners)
        return usual._replace(distribution=distribution, chosen=chosen) if edges else usual

    def _margins(self, access: Access, share: Distribution) -> Ints | None:
        placement = self.placements[access.base]
        distribution, reach = placement.distribution, reach_of(access, share.shape, placement)
        margins = reach and margins_for(reach, share, distribution)
        for axis, sizes in zip(distribution.axes, distribution.sizes, strict=True):
            most = max(2, min(_USUAL_MARGIN, max(sizes) // 4), max(sizes) // 64)
            if margins is None or margins[axis] > most:
                return None
        return margins

    def _way(self, access: Access, share: Distribution, loading: bool) -> int:
        margins, room = self._margins(access, share), self.placements[access.base].margins
        if margins is None or any(map(int.__gt__, margins, room if loading else [0] * len(room))):
            return BUFFERED
        return GHOSTS if any(margins) else OWN

    def _bring(self, load: Access, loop: FusedLoop, share: Distribution, chosen: bool) -> None:
        """Give an operand the margins that it needs, or move it to a `chosen` distribution."""
        base, old = load.base, self.placements[load.base]
        if (margins := self._margins(load, share)) is not None:
            new = old._replace(margins=tuple(map(max, margins, old.margins)))
            if base not in self.fixed:
                self.placements[base] = old = new
        else:
            alone = sum(self.latest[a.base] == base for a in loop.accesses) == 1
            follows = chosen and alone and not old.chosen and old.distribution.axes
            follows = follows and len(self._axes(load, loop.shape) or ()) == len(loop.shape)
            new = self._derived(load, share, chosen) if follows else old
        if new != old:
            copy = self._new_base(new, self._forms[base])
            self.latest = [copy if each == base else each for each in self.latest]
            each = copy_loop(new, base, copy)
            self._finish(each, next(self._candidates(each, [1], ()))[1], chosen, ())

    def _sum(
        self,
        loop: FusedLoop,
        target: Access,
        name: str,
        code: str,
        share: Distribution,
        chosen: bool,
    ) -> tuple[Access, list[tuple[FusedLoop, Distribution]]]:
        """The access to which each part writes its sums.

        If those are only partial results, also the loop that combines them, with its share.
        """
        if self.placements[target.base] is None:
            self.placements[target.base] = self._derived(target, share, chosen)
            self.fixed.add(target.base)
        axes = [axis for axis, reduced in enumerate(loop.reduced) if reduced]
        placement, blocks = self.placements[target.base], counted(share, axes)
        reach = reach_of(target, loop.shape, placement)
        own = reach and share_for(reach, blocks.shape, placement.distribution)
        if own and all(blocks.shape[n] == 1 for n in axes) and _same_blocks(own, blocks):
            return target, []
        # Partial results are laid out in the loop's axis order, but with the reduced axes first.
        code, order = Accumulator(name, code).partial_code, memory_order(loop.reduced)
        form = dense_form(blocks.shape, np.dtype(code), order)
        base = self._new_base(placement_of(form, blocks), form)
        self.fixed.add(base)
        strides = tuple(s * (n > 1) for n, s in zip(form.shape, form.strides, strict=True))
        kept = tuple(s * (not reduced) for s, reduced in zip(strides, loop.reduced, strict=True))
        accesses = Access(base, 0, strides, code), target
        again = FusedLoop(
            blocks.shape, loop.reduced, (("load", code, 0),), accesses, (), ((name, 0),)
        )
        last = own is not None and math.prod(blocks.shape[n] for n in axes) <= _FAN_IN
        return Access(base, 0, kept, code), [
            (again, own if own and last else _grouped(blocks, axes))
        ]


def _rating(candidate: tuple[FusedLoop, Distribution, bool]) -> tuple[bool, int]:
    _, share, chosen = candidate
    return chosen, _nonempty_blocks(share)


def _nonempty_blocks(share: Distribution) -> int:
    return math.prod(len(filled(share, axis)) for axis in share.axes)


def _are_near(first: Distribution, second: Distribution) -> bool:
    if (first.shape, first.axes, first.grid, first.owners) != (
        second.shape,
        second.axes,
        second.grid,
        second.owners,
    ):
        return False
    return bool(np.abs(bounds_of(first)[1] - bounds_of(second)[1]).max() <= 2)


def _same_blocks(first: Distribution, second: Distribution) -> bool:
    """Whether they differ only in empty blocks."""

    def busy(each: Distribution) -> object:
        places = {axis: filled(each, axis) for axis in each.axes}
        edges = [(n, sorted(set(e))) for n, e in edges_of(each).items() if len(places[n]) > 1]
        return edges, picked(each, places)

    return first is second or busy(first) == busy(second)


def _grouped(blocks: Distribution, axes: Sequence[int]) -> Distribution:
    """The share for one level of a reduction tree: along these axes, the owner of the first block
    in each group of up to `_FAN_IN` takes the whole group."""
    edges, places, room = edges_of(blocks), {}, _FAN_IN
    for axis in reversed([axis for axis in blocks.axes if axis in axes]):
        length = blocks.shape[axis]
        places[axis] = filled(blocks, axis)[:: (step := min(room, length))]
        edges[axis], room = (*range(0, length, step), length), room // step
    return cut_at(blocks.shape, edges, picked(blocks, places))


def _following(
    loop: FusedLoop, number: int, placement: BlockPlacement, free: Sequence[int]
) -> FusedLoop:
    """An equivalent loop, in which the `free` axes run forwards through the base of access
    `number`, and are split where that base's rows end."""
    steps = dense_strides(placement.distribution.shape, placement.itemsize)
    jumping = {jump[0] for access in loop.accesses for jump in access.jumps}
    # For each new axis: the old axis, the new length, and how many old steps make one new step.
    axes, offsets = [], [access.offset for access in loop.accesses]
    for axis, length in enumerate(loop.shape):
        stride, factor, own = loop.accesses[number].strides[axis], 1, []
        if axis in free and axis not in jumping and stride:
            if stride < 0:
                ends = ((length - 1) * access.strides[axis] for access in loop.accesses)
                offsets, factor = list(map(int.__add__, offsets, ends)), -1
            for step in reversed(steps):
                count, rest = divmod(step, stride * factor)
                if not rest and 1 < count < length and not length % count:
                    own.append((axis, count, factor))
                    length, factor = length // count, factor * count
        axes += [(axis, length, factor), *reversed(own)]
    loop = loop.with_axes([axis for axis, _, _ in axes])
    accesses = (
        a._replace(offset=at, strides=tuple(s * n[2] for s, n in zip(a.strides, axes, strict=True)))
        for a, at in zip(loop.accesses, offsets, strict=True)
    )
    return loop._replace(shape=tuple(length for _, length, _ in axes), accesses=tuple(accesses))
