"""Pack and unpack the halo of five 3-D fields, check the result, and time it beside NumPy."""

import itertools
import statistics
import timeit

import numpy as np

import dunnage as dn

CELLS, WIDTH, FIELDS = 128, 2, 5

# On a periodic grid, what leaves by one side arrives in the ghost layer of the other.
LEAVING = {-1: slice(WIDTH, 2 * WIDTH), 0: slice(WIDTH, -WIDTH), 1: slice(-2 * WIDTH, -WIDTH)}
ARRIVING = {-1: slice(-WIDTH, None), 0: slice(WIDTH, -WIDTH), 1: slice(None, WIDTH)}
DIRECTIONS = [d for d in itertools.product((-1, 0, 1), repeat=3) if any(d)]


def regions(fields, cuts):
    return [field[cuts[x], cuts[y], cuts[z]] for x, y, z in DIRECTIONS for field in fields]


def with_dunnage(fields):
    send, receive = dn.Plan(*regions(fields, LEAVING)), dn.Plan(*regions(fields, ARRIVING))
    message = send.pack()
    return lambda: receive.unpack(send.pack(message))


def with_numpy(fields):
    leaving, arriving = regions(fields, LEAVING), regions(fields, ARRIVING)
    parts = [np.empty(region.shape) for region in leaving]

    def exchange():
        for part, region in zip(parts, leaving, strict=True):
            part[...] = region
        for part, region in zip(parts, arriving, strict=True):
            region[...] = part

    return exchange


def measure(prepare, interiors, device):
    """The microseconds of one exchange, once it has been seen to fill the ghosts."""
    fields = [dn.asarray(np.pad(interior, WIDTH), device) for interior in interiors]
    exchange = prepare(fields)
    exchange()
    for field, interior in zip(fields, interiors, strict=True):
        if not np.array_equal(dn.asarray(field, "cpu"), np.pad(interior, WIDTH, mode="wrap")):
            raise SystemExit(f"Wrong ghosts on {device}")
    return 1e6 * statistics.median(timeit.repeat(exchange, number=5, repeat=9)) / 5


def main():
    interiors = np.random.default_rng(0).random((FIELDS, CELLS, CELLS, CELLS))
    print(f"The halo of {FIELDS} float64 fields of {CELLS}^3 cells, {WIDTH} wide: 26 regions each.")
    print("Times are for one pack and one unpack. Every ghost is checked against np.pad.\n")
    baseline = measure(with_numpy, interiors, "cpu")
    print(f"{'NumPy':28}{baseline:10,.0f} us")
    for device, label in [("cpu", f"cpu, {dn.get_num_threads()} thread(s)"), ("cuda:0", "cuda:0")]:
        try:
            time = measure(with_dunnage, interiors, device)
        except dn.DeviceError as error:
            print(f"Dunnage on {label}: skipped; {error}")
        else:
            print(f"{'Dunnage on ' + label:28}{time:10,.0f} us {baseline / time:6.1f}x")


if __name__ == "__main__":
    main()
