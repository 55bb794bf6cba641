"""A ShardedArray beside a NumPy model of it, and random things to do to both."""

import numpy as np
from arrays import BACKWARDS, PADDED, assign_values, expected_message, random_array
from launching import world

import dunnage as dn

DTYPES = ["f8", "u1", ">f4", "c16", "S5", PADDED, BACKWARDS]


def same(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert expected_message(actual) == expected_message(expected)


class Model:
    """Every rank draws the same numbers, and picks its own from those drawn for all."""

    def __init__(self, rng, devices, comm=None):
        self.pool, self.comm = devices, comm
        self.rank, self.size = (world.rank, world.size) if comm else (0, 1)
        shape = [rng.choice([0, 1, 2, 3, 5, 7, 11, 11]) for _ in range(rng.randint(1, 3))]
        self.values = random_array(shape, rng.choice(DTYPES), rng.randrange(99))
        self.array = dn.ShardedArray.from_array(self.values, comm=comm, **self.placement(rng))

    def placement(self, rng):
        devices = [
            [rng.choice(self.pool) for _ in range(rng.randint(1, 3))] for _ in range(self.size)
        ]
        ndim, several = self.values.ndim, rng.random() < 0.6
        axes = rng.sample(range(ndim), rng.randint(1, ndim) if several else 1)
        grid, left = [1] * len(axes), sum(map(len, devices))
        for factor in (2, 2, 2, 3, 3, 5, 7, 11):
            if not left % factor:
                grid[rng.randrange(len(axes))] *= factor
                left //= factor
        lengths, sizes, weights = [self.values.shape[axis] for axis in axes], [], []
        for count, length in zip(grid, lengths, strict=True):
            cuts = sorted(rng.randint(0, length) for _ in range(count - 1))
            sizes.append(np.diff([0, *cuts, length]))
            weights.append([rng.choice([0, 1, 2.5]) for _ in range(count - 1)] + [1])
        halo = [(rng.choice([0, 0, 1, 4]), rng.choice([0, 0, 2])) for _ in axes]
        periodic = [rng.random() < 0.5 for _ in axes]
        self.ghosts = dict(zip(axes, zip(halo, periodic, strict=True), strict=True))
        options = rng.choice([{}, {"grid": grid}, {"sizes": sizes}, {"weights": weights}])
        axes = [axis - ndim * rng.randint(0, 1) for axis in axes]
        options |= {"axis": axes, "halo": halo, "periodic": periodic}
        options = options if several else {name: value[0] for name, value in options.items()}
        return {"devices": devices[self.rank], **options}

    def key(self, rng, repeats):
        parts, listed = [], rng.choice(list(self.ghosts))
        for axis, n in enumerate(self.values.shape):
            bounds = [rng.choice([None, rng.randint(-n - 2, n + 2)]) for _ in range(2)]
            choices = [slice(None), slice(*bounds, rng.choice([None, 2, -1, -3]))]
            choices += [rng.randrange(-n, n)] if n else []
            if axis == listed:
                pick = rng.choices if repeats and n else rng.sample
                index = np.array(pick(range(n), k=rng.randint(0, n)), int) - n * rng.randint(0, 1)
                choices += [index.tolist(), np.array([rng.random() < 0.5 for _ in range(n)], bool)]
                choices += [index[: len(index) // 2 * 2].reshape(2, -1)]
            parts.append(rng.choice(choices))
        start = rng.randint(0, len(parts))
        if rng.random() < 0.4:
            parts[start : rng.randint(start, len(parts))] = [...]
        if rng.random() < 0.2:
            parts.insert(rng.randint(0, len(parts)), None)
        return tuple(parts)

    def read(self, rng):
        keys = [self.key(rng, True) for _ in range(self.size)]
        key = keys[self.rank * rng.randint(0, 1)]
        actual, expected = self.array[key], self.values[key]
        assert type(actual) is type(expected)
        same(actual, expected)

    def write(self, rng):
        key = self.key(rng, False)
        shape = [rng.choice([n, n, 1]) for n in np.shape(self.values[key])]
        value = random_array(shape[rng.randint(0, 1) :], self.values.dtype, rng.randrange(99))
        self.array[key] = dn.asarray(value, rng.choice(self.pool))
        places = np.arange(self.values.size).reshape(self.values.shape)[key]
        spread = np.broadcast_to(value, places.shape).ravel()
        assign_values(self.values.reshape(-1), spread, places.ravel())

    def reshard(self, rng):
        with self.array as old:
            self.array = old.reshard(**self.placement(rng))

    def assign_to_another(self, rng):
        shape, dtype = self.values.shape, self.values.dtype
        with self.array as old:
            self.array = dn.ShardedArray.empty(shape, dtype, comm=self.comm, **self.placement(rng))
            self.array[...] = old
            self.check_shards()
            self.values = old[...] = random_array(shape, dtype, rng.randrange(99))
            self.array[:] = old

    def adopt(self, rng):
        """Through arrays of our own, which lie backwards in memory, and back."""
        with self.array as old:
            own = [dn.empty(s.array.shape, old.dtype, s.device)[::-1] for s in old.shards]
            with dn.ShardedArray.from_shards(own, old.axis, old.grid, self.comm) as ours:
                ours[...] = old
                self.array = ours.reshard(**self.placement(rng))
            for array, shard in zip(own, old.shards, strict=True):
                same(dn.asarray(array, "cpu"), self.values[shard.slices])

    def gather(self, rng):
        root = rng.choice([None, rng.randrange(self.size)])
        whole = self.array.gather(rng.choice(self.pool), root=root)
        if root in (None, self.rank):
            same(dn.asarray(whole, "cpu"), self.values)
        else:
            assert whole is None

    def exchange(self, rng):
        self.array.exchange_halos()
        padded = self.values
        for axis, ((low, high), periodic) in self.ghosts.items():
            inside = np.moveaxis(padded, axis, 0)
            if periodic and len(inside):
                padded = inside[np.arange(-low, len(inside) + high) % len(inside)]
            else:
                padded = np.zeros((low + len(inside) + high, *inside.shape[1:]), inside.dtype)
                padded[low:][: len(inside)] = inside
            padded = np.moveaxis(padded, 0, axis)
        for shard in self.array.shards:
            box = list(shard.slices)
            for axis, (widths, _) in self.ghosts.items():
                box[axis] = slice(box[axis].start, box[axis].stop + sum(widths))
            same(dn.asarray(shard.padded, "cpu"), padded[tuple(box)])

    def restart(self, rng, path):
        with self.array as old:
            old.save(path)
        same(np.load(path), self.values)
        self.array = dn.ShardedArray.load(path, comm=self.comm, **self.placement(rng))
        self.values = self.values.astype(self.array.dtype)

    def check_shards(self):
        counts = world.gather(len(self.array.shards)) if self.comm else [len(self.array.shards)]
        assert sum(counts) == np.prod(self.array.grid)
        for number, shard in enumerate(self.array.shards, sum(counts[: self.rank])):
            expected = self.values[shard.slices]
            same(dn.asarray(shard.array, "cpu"), expected)
            if expected.size:
                last = [part.stop - 1 for part in shard.slices]
                assert self.array.locate(last) == (number, tuple(n - 1 for n in expected.shape))
