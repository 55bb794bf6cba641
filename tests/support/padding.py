"""Random split grids with boundary rules, and what `np.pad` of the global array says of them."""

from typing import NamedTuple

import numpy as np

import dunnage as dn

RULES = [None, 0, 7, -2, "edge", "symmetric", "reflect", "antisymmetric", "antisymmetric"]


class Padded(NamedTuple):
    """For each point: its global number or -1, its sign, its constant, and whether it wraps."""

    number: np.ndarray
    sign: np.ndarray
    constant: np.ndarray
    wraps: np.ndarray


class Case:
    def __init__(self, rng, size):
        axes = int(rng.integers(1, 4))
        self.ranks = [1] * axes
        for factor in {1: [], 4: [2, 2], 6: [2, 3]}.get(size, [size]):
            self.ranks[rng.integers(axes)] *= factor
        self.cells = rng.choice([1, 2, 3, 5, 7, 10], axes).tolist()
        self.widths = [tuple(rng.choice([0, 1, 1, 2, 3, 5], 2).tolist()) for _ in range(axes)]
        self.periodic, self.corners = (rng.random(axes) < 0.3).tolist(), bool(rng.random() < 0.8)
        self.stagger = tuple(np.flatnonzero(rng.random(axes) < 0.2).tolist())
        extras = [a in self.stagger and not self.periodic[a] for a in range(axes)]
        self.points = np.add(self.cells, extras).tolist()
        self.boundary = [tuple(self._rule(rng, a, w) for w in self.widths[a]) for a in range(axes)]

    def _rule(self, rng, axis, width):
        rule = RULES[rng.integers(len(RULES))]
        skips = rule == "reflect" or (rule == "antisymmetric" and axis in self.stagger)
        return "edge" if isinstance(rule, str) and width > self.points[axis] - skips else rule

    def halo(self, comm):
        return dn.Halo.split(self.cells, self.widths, comm, self.ranks, self.periodic, self.corners)

    def _side(self, whole, axis, high):
        """The ghosts on one side, from `np.pad`."""
        width = self.widths[axis][high] + (high and self.periodic[axis] and axis in self.stagger)
        rule = "wrap" if self.periodic[axis] else self.boundary[axis][high]
        mode = rule if isinstance(rule, str) else "edge"
        if rule == "antisymmetric":
            mode = "reflect" if axis in self.stagger else "symmetric"
        widths = [
            (width * (not high), width * high) if a == axis else (0, 0)
            for a in range(len(self.cells))
        ]
        places = np.arange(width) + high * self.points[axis]
        side = Padded(*(np.pad(each, widths, mode).take(places, axis) for each in whole))
        if rule == "antisymmetric":
            side.sign[...] *= -1
        elif rule == "wrap":
            side.wraps[...] = True
        elif not isinstance(rule, str):
            side.number[...], side.sign[...] = -1, 1
            side.constant[...] = np.nan if rule is None else rule
        return side

    def blocks(self, rank):
        """The owned points as slices of the global array, and the padded ones in the padded."""
        owned, padded = [], []
        for axis, at in enumerate(np.unravel_index(rank, self.ranks)):
            sizes = [
                len(part) for part in np.array_split(range(self.cells[axis]), self.ranks[axis])
            ]
            start, stop = sum(sizes[:at]), sum(sizes[: at + 1])
            owned.append(
                slice(start, self.points[axis] if start < stop == self.cells[axis] else stop)
            )
            padded.append(slice(start, stop + sum(self.widths[axis]) + (axis in self.stagger)))
        return tuple(owned), tuple(padded)

    def local(self, rank):
        """A rank's padded points, where NaN is the constant of those left alone; and its owned."""
        shape = self.points
        whole = Padded(
            np.arange(np.prod(shape)).reshape(shape),
            np.ones(shape, int),
            np.zeros(shape),
            np.zeros(shape, bool),
        )
        for axis in range(len(shape)):
            parts = (self._side(whole, axis, False), whole, self._side(whole, axis, True))
            whole = Padded(*(np.concatenate(each, axis) for each in zip(*parts, strict=True)))
        owned, padded = self.blocks(rank)
        own, ghost_axes = Padded(*(each[padded] for each in whole)), np.zeros((), int)
        for part, (low, _), length in zip(owned, self.widths, own.number.shape, strict=True):
            places = np.arange(length) - low
            ghost_axes = np.add.outer(
                ghost_axes, 1 * ((places < 0) | (places >= part.stop - part.start))
            )
        if not self.corners:
            own.number[ghost_axes > 1], own.constant[ghost_axes > 1] = -1, np.nan
        return own, ghost_axes == 0

    def _rounded(self, values, rank, own, wire):
        """Values take the wire's type if they come from another rank, or round the grid."""
        mine = np.arange(np.prod(self.points)).reshape(self.points)[self.blocks(rank)[0]]
        travels = (own.number >= 0) & (own.wraps | ~np.isin(own.number, mine))
        return np.where(travels, values.astype(wire or values.dtype).astype(values.dtype), values)

    def padded(self, whole, rank, before, wire=None):
        """`whole` has a first axis of components."""
        own, _ = self.local(rank)
        alone = np.isnan(own.constant)
        constants = np.where(alone, 0, own.constant).astype(whole.dtype)
        values = np.where(own.number < 0, constants, whole.reshape(len(whole), -1)[:, own.number])
        values = self._rounded(np.where(own.sign < 0, -values, values), rank, own, wire)
        return np.where(alone, before, values)

    def folded(self, everyones, wire=None):
        whole = np.zeros((len(everyones[0]), np.prod(self.points)), everyones[0].dtype)
        for rank, values in enumerate(everyones):
            own, _ = self.local(rank)
            values = self._rounded(np.where(own.sign < 0, -values, values), rank, own, wire)
            np.add.at(whole, (slice(None), own.number[own.number >= 0]), values[:, own.number >= 0])
        return whole.reshape(-1, *self.points)
