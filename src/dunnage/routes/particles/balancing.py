"""Recursive bisection. The ranks add up histograms of their particles, which stay where they are.

All nodes of a level are cut at once. Each narrows a histogram down along every axis, and then takes
the axis along which its particles spread the most, since that cut makes the fewest ghosts.
"""

import math
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ...comm import Group
from ...kernel import (
    Float,
    Int,
    Kernel,
    Pointer,
    Type,
    Value,
    Words,
    f32,
    f64,
    i64,
    signed,
    unsigned,
)
from ...memory import Array, View
from ...packing import asarray
from .binning import table_on
from .kernels import Particles, interval_of
from .parts import Bisection
from .positions import Positions

_BINS = 64
# Coordinates are clipped to this, so that their differences are finite.
_FARTHEST = 1e300
# A cut is accepted once its imbalance is within this fraction of one part's weight.
_TOLERANCE = 2**-11
# The widest axis is chosen unless another balances better by this fraction of a part's weight.
_BETTER = 0.01
_MAGNITUDE = (1 << 63) - 1


def _sortable(bits: Any) -> Any:
    """A float's bits as an integer that compares as the float does, and back."""
    return bits ^ ((bits >> 63) & _MAGNITUDE)


def _weight(k: Kernel, words: Pointer, n: Value, type: Type | None) -> Value:
    if type is None:
        return k.constant(1.0, f64)
    return (
        (k.pointer(words[4]) + n * words[5]).load(type, 1 if k.threads == 1 else type.size).to(f64)
    )


def _clipped(xs: list[Value]) -> list[Value]:
    return [x.maximum(-_FARTHEST).minimum(_FARTHEST) for x in xs]


def survey(
    k: Kernel,
    found: Pointer,
    count: Int,
    words: Words,
    *,
    real: Type,
    periodic: tuple[bool, ...],
    weight: Type | None,
) -> None:
    """Find whether any position is bad, and the extremes of the weights and of each axis.

    All are maxima: a minimum is found as the maximum of the negatives.
    """
    particles = Particles(k, words, real, len(periodic))
    for n in k.parallel(count):
        xs, bad, _ = particles.in_box(particles.read(n), periodic)
        own = _weight(k, words, n, weight)
        values = [(own == own).select(own, math.inf), *_clipped(xs)]
        values = [bad.to(i64).to(f64), *(y for x in values for y in (x, -x))]
        for at, x in enumerate(values):
            most, key = found.of(i64) + at, _sortable(x.bits_as(i64))
            with k.when(key > most[0]):
                most.relaxed("max", key)


def histograms(
    k: Kernel,
    sums: Pointer,
    edges: Pointer,
    count: Int,
    levels: Int,
    heaviest: Float,
    units: Float,
    words: Words,
    *,
    real: Type,
    periodic: tuple[bool, ...],
    weight: Type | None,
) -> None:
    """A histogram for each node and axis. Weights become integers, which sum in any order."""
    particles = Particles(k, words, real, len(periodic))
    for n in k.parallel(count):
        xs = particles.in_box(particles.read(n), periodic)[0]
        own = (_weight(k, words, n, weight) / heaviest * units).rint().to(i64)
        leaf = particles.descend(xs, levels)[0]
        for axis, x in enumerate(_clipped(xs)):
            row = leaf * len(xs) + axis
            ends = edges.of(f64) + row * (_BINS + 1)
            with k.when((x >= ends[0]) & (x < ends[_BINS])):
                at = interval_of(k, x, ends, k.constant(_BINS - 1))
                (sums.of(i64) + (row * _BINS + at)).relaxed("add", own)


def _edges(low: float, high: float) -> NDArray[np.float64]:
    edges = np.linspace(low, high, _BINS + 1).clip(low, high)
    if low <= 0 < high:
        # Zero gets a bin to itself, since narrowing down to it would take 180 passes.
        edges[1:3] = 0, np.nextafter(0, 1)
    return np.sort(edges)


class _Search:
    """The search for one node's cut along one axis. `edges` are those of its next histogram."""

    def __init__(self, ranks: int, low: float, high: float) -> None:
        self._ranks, self._below, self.done = ranks, 0, False
        self.edges = _edges(low, high)
        # The coordinates tried so far, in rising order, and the weight that lies below each.
        self._places, self._weights = np.empty(0), np.empty(0, np.int64)

    def narrow(self, sums: NDArray[np.int64], heaviest: float) -> None:
        weights = np.cumsum([self._below, *sums])
        self._places = np.sort(np.append(self._places, self.edges))
        self._weights = np.sort(np.append(self._weights, weights))
        self.part = self._weights[-1] / self._ranks
        self._wanted = self.part * (self._ranks // 2)
        at = np.clip(np.searchsorted(weights, self._wanted, "right") - 1, 0, _BINS - 1)
        low, high = self.edges[at : at + 2]
        # Particles with equal coordinates cannot be separated.
        tied = np.nextafter(low, high) == high
        self.done = bool(tied or sums[at] <= max(heaviest, self.part * _TOLERANCE))
        self.edges = _edges(low, low if self.done else high)
        self._below = weights[at]

    def spread(self) -> float:
        if not self._weights[-1]:
            return float(np.ptp(self._places))
        quartiles = self._weights[-1] * np.array([0.25, 0.75])
        return float(np.ptp(np.interp(quartiles, self._weights, self._places)))

    def miss(self) -> float:
        return float(np.abs(self._weights - self._wanted).min())

    def cut(self) -> float:
        """The cut goes in the middle of a gap, so that no lattice plane lies on it."""
        best = self._weights[np.abs(self._weights - self._wanted).argmin()]
        low, high = self._places[self._weights == best][[0, -1]]
        return float(np.clip(low + (high - low) / 2, low, high))


def _choice(searches: list[_Search], heaviest: float) -> tuple[int, float]:
    enough = min(each.miss() for each in searches) + max(heaviest, searches[0].part * _BETTER)
    good = [axis for axis, each in enumerate(searches) if each.miss() <= enough]
    axis = max(good, key=lambda axis: searches[axis].spread())
    return axis, searches[axis].cut()


class Balancing:
    """Making one checks this rank's particles. `bisection` is collective."""

    def __init__(self, positions: Positions) -> None:
        self._positions, weights = positions, positions.weights
        self._structure = {**positions.structure, "weight": _type_of(weights, positions.view)}
        start = np.full(3 + 2 * len(positions.parts.cuts), _sortable(np.array(-np.inf).view("i8")))
        most = _sortable(self._run(survey, positions.parts, start, positions.count)).view("f8")
        if most[0] > 0:
            raise positions.unusable()
        if most[1] == math.inf or most[2] > 0:
            raise ValueError("weights must be finite, and not negative")
        self._most = most[1:]

    def _run(self, kernel: Any, parts: Any, start: NDArray[np.int64], *arguments: Any) -> Any:
        """Run a kernel on a table of integers that starts as `start`, and return that table."""
        positions, weights = self._positions, self._positions.weights
        processor = positions.processor
        tables = [
            table_on(x, processor.gpu) if isinstance(x, np.ndarray) else x
            for x in (start, *arguments)
        ]
        owners = positions.owners_table(parts)
        words = [*positions.words, owners.address]
        words += (0, 0) if weights is None else (weights.address, *weights.strides)
        given = [x.address if isinstance(x, View) else x for x in tables]
        task = processor.loop(kernel, positions.count, *given, words=words, **self._structure)
        processor.run([task], (tables, owners, weights))
        processor.wait()
        if processor.gpu is None:
            return start
        return asarray(cast(Array, tables[0]), "cpu").view(np.int64).reshape(start.shape)

    def bisection(self, group: Group) -> Bisection:
        count, most = group.reduce((self._positions.count, self._most), _merged_surveys)
        cuts, tree = self._positions.parts.cuts, list[tuple[int, float]]()
        box = [(axis.edges[0], axis.edges[-1]) for axis in cuts]
        extents = np.column_stack([-most[3::2], np.nextafter(most[2::2], np.inf)]) if count else box
        # The heaviest particle weighs `units`, which keeps the total weight below 2**62.
        heaviest, units = most[0] if most[0] > 0 else 1.0, float(1 << 61 - count.bit_length())
        while len((parts := Bisection(cuts, tree, group.rank, group.size)).leaves) < group.size:
            nodes = [
                [
                    _Search(max(len(ranks), 1), *np.clip(ends, *span))
                    for ends, span in zip(extents, spans, strict=True)
                ]
                for ranks, spans in parts.leaves
            ]
            searches = [each for node in nodes for each in node]
            while not all(each.done for each in searches):
                edges = np.array([each.edges for each in searches])
                zeros = np.zeros((len(searches), _BINS), np.int64)
                arguments = (edges, self._positions.count, parts.levels, heaviest, units)
                sums = group.reduce(self._run(histograms, parts, zeros, *arguments), np.add)
                for each, own in zip(searches, sums, strict=True):
                    if not each.done:
                        each.narrow(own, units)
            tree += [
                _choice(node, units) if len(ranks) > 1 else (0, -math.inf)
                for node, (ranks, _) in zip(nodes, parts.leaves, strict=True)
            ]
        return parts


def _merged_surveys(first: Any, second: Any) -> Any:
    return first[0] + second[0], np.maximum(first[1], second[1])


def _type_of(weights: View | None, position: View) -> Type | None:
    if weights is None:
        return None
    dtype = weights.dtype
    if weights.shape != position.shape[:1]:
        raise ValueError(f"weights needs the shape {position.shape[:1]}, not {weights.shape}")
    if weights.gpu is not position.gpu:
        raise ValueError("weights must be on the positions' device")
    if not dtype.isnative or not (dtype.kind in "biu" or dtype.char in "fd"):
        raise TypeError(f"weights must hold float32, float64, integers or booleans, not {dtype}")
    if weights.gpu and any(n % dtype.itemsize for n in (weights.address, *weights.strides)):
        raise ValueError("on a GPU, weights must be aligned to their type; pass a copy")
    if dtype.kind == "f":
        return f32 if dtype.itemsize == 4 else f64
    return (signed if dtype.kind == "i" else unsigned)(dtype.itemsize)
