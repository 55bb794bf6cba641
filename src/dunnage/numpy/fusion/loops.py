"""One kernel's work, for a CPU or a GPU: a loop nest with an expression graph inside it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ...expressions import Node, TypedGraph, cost_of
from ..forms import Ints, memory_order
from .dataflow import FlowStep, Read
from .grouping import StatementGroup
from .maps import Access, Map, StorageView, access_of, composed, identity, item_size


class TooLargeError(Exception):
    """A target cannot take this many statements as one kernel."""


class FusedLoop(NamedTuple):
    """The axes go from the slowest to the fastest, and the `sums` are over the `reduced` ones.

    The accesses are the loads, then a store for each of `results`, then a target for each sum. A
    sum is a reduction's name and a node. `constants` has the numbers of the words that hold them.
    """

    shape: Ints
    reduced: tuple[bool, ...]
    nodes: tuple[Node, ...]
    accesses: tuple[Access, ...]
    results: tuple[int, ...]
    sums: tuple[tuple[str, int], ...] = ()
    constants: Ints = ()

    @property
    def loads(self) -> int:
        return len(self.accesses) - len(self.results) - len(self.sums)

    @property
    def cost(self) -> int:
        """The rough number of instructions for one index."""
        operations = (node for node in self.nodes if node[0] not in ("load", "constant"))
        costs = (cost_of(node[0], self.nodes[node[-1]][1][0]) for node in operations)
        return sum(costs) + len(self.accesses)

    def with_axes(self, axes: Sequence[int]) -> "FusedLoop":
        """The loop with only these axes, in this order. -1 adds a new axis of length 1."""

        def moved(access: Access) -> Access:
            jumps = sorted((axes.index(axis), *rest) for axis, *rest in access.jumps)
            strides = tuple((*access.strides, 0)[axis] for axis in axes)
            return access._replace(strides=strides, jumps=tuple(jumps))  # type: ignore[arg-type]

        return self._replace(
            shape=tuple((*self.shape, 1)[axis] for axis in axes),
            reduced=tuple((*self.reduced, False)[axis] for axis in axes),
            accesses=tuple(map(moved, self.accesses)),
        )

    def merged(self) -> "FusedLoop":
        """The loop with neighbouring axes merged, where each access can walk them as one."""
        shape, kept = list(self.shape), list(range(len(self.shape)))
        jumping = {jump[0] for access in self.accesses for jump in access.jumps}
        for slow, fast in pairwise(range(len(shape))):
            even = all(a.strides[slow] == a.strides[fast] * self.shape[fast] for a in self.accesses)
            if even and self.reduced[slow] == self.reduced[fast] and not jumping & {slow, fast}:
                shape[fast] *= shape[slow]
                kept.remove(slow)
        return self._replace(shape=tuple(shape)).with_axes(kept or [-1])


def loop_of(group: StatementGroup) -> FusedLoop:
    """The group's loop, without its axes of length 1."""
    graph, axes = TypedGraph(), len(group.shape)
    loads: dict[Access, int] = {}
    constants: dict[int, int] = {}
    values: dict[tuple[FlowStep, Map], int] = {}

    def read_at(read: Read, map: Map) -> int:
        if read.writer is not None:
            known = values.get((read.writer, composed(map, read.route, group.shape)))
            if known is not None:
                return known
        access = access_of(read.view, composed(map, read.turn, group.shape), axes)
        return graph.add("load", access.code, loads.setdefault(access, len(loads)))

    for step in sorted(group.members, key=lambda step: step.number):
        call = step.call
        for map in group.members[step]:
            nodes = []
            for given, operand in zip(step.operands, call.operands, strict=True):
                if isinstance(given, Read):
                    nodes.append(graph.cast(read_at(given, map), operand.code))
                    continue
                for word in range(given, given + operand.words):
                    constants.setdefault(word, len(constants))
                nodes.append(graph.add("constant", operand.code, constants[given]))
            plain = call.name == "cast" or call.reduced
            node = nodes[0] if plain else graph.add(call.name, call.code, *nodes)
            values[step, map] = graph.cast(node, step.target.code)

    own = identity(group.shape)
    stores: dict[Access, int] = {}
    sums: dict[Access, tuple[str, int]] = {}
    for step in reversed(group.stored):
        access = access_of(step.target, own, axes)
        if step.call.reduced:
            sums[access] = step.call.name, values[step, own]
        else:
            stores[access] = values[step, own]
    reduced = tuple(axis in group.reduced for axis in range(axes))
    accesses, results = (*loads, *stores, *sums), tuple(stores.values())
    loop = FusedLoop(
        group.shape,
        reduced,
        tuple(graph.nodes),
        accesses,
        results,
        tuple(sums.values()),
        tuple(constants),
    )
    return loop.with_axes(group.order)


def copies_around(view: StorageView, nbytes: int, source: int, target: int) -> Iterator[FusedLoop]:
    """Loops that copy a base's bytes outside a view, which must have no negative strides."""
    unit = min(item_size(view.code), 8)
    while nbytes % unit or view.offset % unit or any(stride % unit for stride in view.strides):
        unit //= 2
    axes = [axis for axis in memory_order(view.strides) if view.shape[axis] > 1]
    shape, strides = ([each[axis] for axis in axes] for each in (view.shape, view.strides))
    span, gaps = item_size(view.code), []
    for level in reversed(range(len(axes))):
        counts = (*shape[:level], shape[level] - 1)
        gaps.append((view.offset + span, counts, strides[: level + 1], strides[level] - span))
        span += strides[level] * (shape[level] - 1)
    end = view.offset + span
    if view.offset == nbytes - end:
        gaps.append((0, (2,), [end], view.offset))
    else:
        gaps += [(0, (), [], view.offset), (end, (), [], nbytes - end)]
    for offset, counts, steps, length in gaps:
        if length:
            code, sizes = f"u{unit}", (*counts, length // unit)
            accesses = tuple(
                Access(base, offset, (*steps, unit), code) for base in (source, target)
            )
            yield FusedLoop(sizes, (False,) * len(sizes), (("load", code, 0),), accesses, (0,))
