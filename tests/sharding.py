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
        axis = rng.randrange(-self.values.ndim, self.values.ndim)
        devices = [
            [rng.choice(self.pool) for _ in range(rng.randint(1, 3))] for _ in range(self.size)
        ]
        count, length = sum(map(len, devices)), self.values.shape[axis]
        cuts = sorted(rng.randint(0, length) for _ in range(count - 1))
        shares = rng.choice(
            [
                {},
                {"sizes": np.diff([0, *cuts, length])},
                {"weights": [rng.choice([0, 1, 2.5]) for _ in range(count - 1)] + [1]},
            ]
        )
        self.halo = (rng.choice([0, 0, 1, 4]), rng.choice([0, 0, 2]))
        self.periodic = rng.random() < 0.5
        ghosts = {"halo": self.halo, "periodic": self.periodic}
        return {"devices": devices[self.rank], "axis": axis, **shares, **ghosts}

    def key(self, rng, repeats):
        parts = []
        for axis, n in enumerate(self.values.shape):
            bounds = [rng.choice([None, rng.randint(-n - 2, n + 2)]) for _ in range(2)]
            choices = [slice(None), slice(*bounds, rng.choice([None, 2, -1, -3]))]
            choices += [rng.randrange(-n, n)] if n else []
            if axis == self.array.axis:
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

    def gather(self, rng):
        root = rng.choice([None, rng.randrange(self.size)])
        whole = self.array.gather(rng.choice(self.pool), root=root)
        if root in (None, self.rank):
            same(dn.asarray(whole, "cpu"), self.values)
        else:
            assert whole is None

    def exchange(self, rng):
        self.array.exchange_halos()
        axis = self.array.axis
        length = self.values.shape[axis]
        widths = [self.halo if a == axis else (0, 0) for a in range(self.values.ndim)]
        places = np.arange(-self.halo[0], length + self.halo[1])
        if self.periodic and length:
            padded = np.take(self.values, places % length, axis)
        else:
            padded = np.zeros(np.sum(widths, 1) + self.values.shape, self.values.dtype)
            np.moveaxis(padded, axis, 0)[self.halo[0] :][:length] = np.moveaxis(
                self.values, axis, 0
            )
        for shard in self.array.shards:
            rows = range(shard.start, shard.stop + sum(self.halo))
            same(dn.asarray(shard.padded, "cpu"), np.take(padded, rows, axis))

    def restart(self, rng, path):
        with self.array as old:
            old.save(path)
        same(np.load(path), self.values)
        self.array = dn.ShardedArray.load(path, comm=self.comm, **self.placement(rng))
        self.values = self.values.astype(self.array.dtype)

    def check_shards(self):
        axis = self.array.axis
        assert sum(self.array.sizes) == self.values.shape[axis]
        for shard in self.array.shards:
            expected = np.take(self.values, range(shard.start, shard.stop), axis)
            same(dn.asarray(shard.array, "cpu"), expected)
