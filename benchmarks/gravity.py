"""Direct gravity: `python benchmarks/gravity.py [cpu] [gpu] [files]`. Rates count N^2 pairs."""

import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from timing import header, medians, processor, row

import dunnage as dn
from dunnage.nbody import Simulation, gravity, plummer

EPS = 0.02

# One thread for each body, and sources in shared-memory tiles, as textbooks have it.
TEXTBOOK = """
extern "C" __global__ void pull(const REAL4* bodies, REAL4* out, int n, REAL eps2) {
    __shared__ REAL4 tile[256];
    int i = blockIdx.x * 256 + threadIdx.x;
    REAL4 me = bodies[i], sum = {0, 0, 0, 0};
    for (int first = 0; first < n; first += 256) {
        tile[threadIdx.x] = bodies[first + threadIdx.x];
        __syncthreads();
        #pragma unroll 16
        for (int j = 0; j < 256; j++) {
            REAL4 other = tile[j];
            REAL x = other.x - me.x, y = other.y - me.y, z = other.z - me.z;
            REAL inverse = rsqrt(eps2 + x * x + y * y + z * z);
            REAL depth = other.w * inverse, weight = depth * inverse * inverse;
            sum.x += weight * x, sum.y += weight * y, sum.z += weight * z, sum.w -= depth;
        }
        __syncthreads();
    }
    out[i] = sum;
}
"""


def force_error(x, mass, acceleration):
    """Against long double, in norm, on 16 bodies."""
    chosen, x = np.linspace(0, len(x) - 1, 16).astype(int), x.astype(np.longdouble)
    squares = (((x - point) ** 2).sum(1) + EPS**2 for point in x[chosen])
    exact = np.array(
        [mass / (s * np.sqrt(s)) @ (x - p) for s, p in zip(squares, x[chosen], strict=True)]
    )
    return float(
        np.linalg.norm(dn.asarray(acceleration, "cpu")[chosen] - exact) / np.linalg.norm(exact)
    )


def on_threads(threads, function):
    return lambda: (dn.set_num_threads(threads), function())


def cpu(n=16_384):
    os.environ["NUMBA_NUM_THREADS"] = "1"
    import pytreegrav
    import rebound

    bodies, theirs = plummer(n), rebound.Simulation()
    theirs.integrator, theirs.softening, theirs.dt = "leapfrog", EPS, 1e-9
    for mass, (x, y, z) in zip(bodies.mass, bodies.position, strict=True):
        theirs.add(m=mass, x=x, y=y, z=z)
    contenders = {
        "REBOUND": lambda: theirs.steps(1),
        "pytreegrav": lambda: pytreegrav.Accel(bodies.position, bodies.mass, method="bruteforce"),
    }
    errors, pool = {}, ThreadPoolExecutor(2)
    for dtype in ("float64", "float32"):
        x = bodies.position.astype(dtype)
        errors[dtype] = force_error(x, bodies.mass, gravity(x, bodies.mass, EPS)[0])
        for threads in (1, 2):
            contenders[dtype, threads] = on_threads(
                threads, lambda x=x: gravity(x, bodies.mass, EPS)
            )
        contenders[dtype, "twice"] = on_threads(
            1, lambda x=x: list(pool.map(gravity, [x, x], [bodies.mass] * 2, [EPS] * 2))
        )
    rates = {name: n * n / time / 1e3 for name, time in medians(contenders, rounds=7).items()}
    print(f"{processor()}; N = {n:,}; G interactions/s. The peers compute no potential.")
    header(
        "precision",
        "REBOUND",
        "pytreegrav",
        "1 thread",
        "2 threads",
        "1 thread / REBOUND",
        "2 / 1",
        "two separate sums at once / 1",
        "force error",
    )
    for dtype, error in errors.items():
        peers, one, two = [rates["REBOUND"], rates["pytreegrav"]], rates[dtype, 1], rates[dtype, 2]
        row(
            dtype,
            *(peers if dtype == "float64" else ["", ""]),
            one,
            two,
            one / peers[0],
            two / one,
            2 * rates[dtype, "twice"] / one,
            f"{error:.0e}",
        )


def on_a_gpu(n, dtype):
    import cupy as cp

    bodies, name = plummer(n), {"float64": "double", "float32": "float"}[dtype]
    x, mass = cp.asarray(bodies.position, dtype), cp.asarray(bodies.mass, dtype)
    packed, out, others = cp.hstack([x, mass[:, None]]), cp.empty((n, 4), dtype), x + 1
    textbook = cp.RawKernel(TEXTBOOK.replace("REAL", name), "pull", options=("--use_fast_math",))
    arguments = (packed, out, np.int32(n), np.dtype(dtype).type(EPS**2))
    steps, simulation = 10 if n < 100_000 else 1, Simulation(bodies, devices="cuda:0", dtype=dtype)
    contenders = {
        "textbook": lambda: (
            textbook((n // 256,), (256,), arguments),
            cp.cuda.Device().synchronize(),
        ),
        "gravity": lambda: gravity(x, mass, EPS),
        "step": lambda: simulation.step(steps),
        "targets": lambda: gravity(x, mass, EPS, targets=others),
    }
    contenders["textbook"]()
    errors = [force_error(x.get(), bodies.mass, a) for a in (out[:, :3], gravity(x, mass, EPS)[0])]
    times = (
        medians(contenders, 0.1, 5)
        if n < 500_000
        else {key: timed(f) * 1e6 for key, f in contenders.items()}
    )
    times["step"] /= steps
    row(
        f"{n:,}",
        dtype,
        *(n * n / time / 1e3 for time in times.values()),
        *(f"{e:.0e}" for e in errors),
    )


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def gpu():
    print("G interactions/s")
    header(
        "N",
        "precision",
        "textbook",
        "gravity",
        "Simulation.step",
        "other targets",
        "textbook's error",
        "error",
    )
    for n in (16_384, 262_144, 1 << 20):
        for dtype in ("float64", "float32"):
            on_a_gpu(n, dtype)


def files():
    header("a million bodies", "MB", "seconds to write", "to read", "np.loadtxt")
    bodies = plummer(1_000_000)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("table.txt", "table.csv", "stoa", "bodies.npz"):
            path = Path(folder, name)
            writing = timed(lambda path=path: dn.nbody.write(path, bodies))
            readers = {"ours": partial(dn.nbody.read, path)}
            if name.startswith("table"):
                sign = "," if name.endswith("csv") else None
                readers["NumPy"] = partial(np.loadtxt, path, delimiter=sign, skiprows=1)
            ours, *numpy = (time / 1e6 for time in medians(readers, 0, 3).values())
            row(name, path.stat().st_size / 1e6, writing, ours, *numpy or [None])


if __name__ == "__main__":
    for part in sys.argv[1:] or ["cpu", "files"]:
        {"cpu": cpu, "gpu": gpu, "files": files}[part]()
