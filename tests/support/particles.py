"""Random particles on all ranks, and what NumPy says a domain must do with them."""

from itertools import product

import numpy as np

import dunnage as dn


class Cloud:
    def __init__(self, rng, size):
        axes = int(rng.integers(1, 4))
        self.size, self.ranks, self.periodic = size, [1] * axes, rng.random(axes) < 0.6
        for factor in {1: [], 4: [2, 2]}.get(size, [size]):
            self.ranks[rng.integers(axes)] *= factor
        self.low = rng.choice([0, 0, -1.5, 0.1], axes)
        self.high = self.low + rng.choice([1, 3, 0.7, 12], axes)
        self.length, self.dtype = self.high - self.low, rng.choice(["f8", "f8", "f4"])
        self.reach = self.length * rng.choice([0, 0.05, 0.25, 0.5, 1, 1.3], axes)
        self.edges = [
            np.append(low + (high - low) * np.arange(n) / n, high)
            for low, high, n in zip(self.low, self.high, self.ranks, strict=True)
        ]
        huddled = rng.random() < 0.2
        self.positions = [self._drawn(rng, n, huddled) for n in rng.choice([0, 1, 40, 300], size)]

    def _drawn(self, rng, count, huddled):
        shape = (count, len(self.ranks))
        if huddled:
            return (self.low + 0.01 * rng.random(shape)).astype(self.dtype)
        boxes = rng.choice([0, 0, 0, 0, 1, -1, 37, -1000], shape)
        position = self.low + self.length * (rng.random(shape) + boxes)
        for along, edges, reach in zip(position.T, self.edges, self.reach, strict=True):
            marks = np.concatenate([edges, edges - reach, edges + reach]).astype(self.dtype)
            marks = np.concatenate([marks, np.nextafter(marks, -np.inf)])
            along[::3] = rng.choice(marks, len(along[::3]))
        return position.astype(self.dtype)

    def domain(self, comm):
        return dn.Domain(np.transpose([self.low, self.high]), comm, self.ranks, self.periodic)

    def check_wrapped(self, before, after):
        before, after = before.astype(float), after.astype(float)
        stays = ~self.periodic | ((before >= self.low) & (before < self.high))
        assert np.array_equal(after[stays], before[stays])
        assert (((after >= self.low) & (after < self.high)) | ~self.periodic).all()
        boxes = (after - before) / self.length
        assert np.allclose(boxes, np.rint(boxes), 0, 1e-6 if self.dtype == "f4" else 1e-12)

    def owners(self, position):
        pairs = zip(self.edges, position.T.astype(float), strict=True)
        places = [np.searchsorted(edges[1:-1], along, "right") for edges, along in pairs]
        return np.ravel_multi_index(places, self.ranks)

    def ghosts(self, everyones, rank, span=None):
        """Each ghost's number among all particles and its position, sorted."""
        position = np.concatenate(everyones)
        others = np.repeat(np.arange(self.size), list(map(len, everyones))) != rank
        ends = [] if span is None else span
        for edges, at, wraps in (
            zip(self.edges, np.unravel_index(rank, self.ranks), self.periodic, strict=True)
            if span is None
            else ()
        ):
            ends.append((edges if wraps else np.r_[-np.inf, edges[1:-1], np.inf])[at : at + 2])
        (low, high), rows = np.transpose(ends), []
        for boxes in product(*(range(-2, 3) if wraps else [0] for wraps in self.periodic)):
            images = position + (self.length * boxes).astype(self.dtype)
            near = ((images >= low - self.reach) & (images < high + self.reach)).all(axis=1)
            numbers = np.flatnonzero(near & (others | any(boxes)))
            rows += np.column_stack([numbers, images[numbers]]).tolist()
        return sorted(rows)
