"""Unchanged NumPy programs under `dunnage.numpy`, beside NumPy or CuPy, and `jax.jit`.

python benchmarks/unchanged.py [--device cuda:0] [--threads 1] [kernels] [programs] [small] [first]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec

import numpy
import numpy_programs
from numpy_programs import KERNELS, PROGRAMS, finite_volumes

import dunnage as dn
import dunnage.numpy as dnp


class Runner:
    def __init__(self, np, program, n):
        self.np, (self.fields, self.step) = np, program(np, n)

    def run(self, steps):
        start = time.perf_counter()
        self.advance(steps)
        return (time.perf_counter() - start) / steps

    def advance(self, steps):
        for _ in range(steps):
            self.fields = self.step(*self.fields)
        if self.np is dnp:
            dnp.synchronize()
        elif self.np is not numpy:
            self.np.cuda.Device().synchronize()

    def values(self):
        return [dn.asarray(x, "cpu") for x in self.fields]


class JaxRunner(Runner):
    """It compiles a step, or the whole loop, in each spelling, and keeps the quickest."""

    def __init__(self, np, program, n):
        super().__init__(np, program, n)
        self.fields, jax, times = list(self.fields), sys.modules["jax"], {}

        def step(fields):
            return list(self.step(*fields))

        for spelling in numpy_programs.JAX_SPELLINGS:
            numpy_programs.jax_spelling = spelling
            once = jax.jit(lambda fields: step(fields), donate_argnums=0)
            loop = jax.jit(
                lambda fields, steps: jax.lax.fori_loop(0, steps, lambda _, x: step(x), fields),
                donate_argnums=0,
            )
            for self.way in (partial(repeated, once), loop):
                self.run(1)
                times[self.way] = self.run(8 if program in KERNELS else 2)
        self.way = min(times, key=times.get)

    def advance(self, steps):
        self.fields = sys.modules["jax"].block_until_ready(self.way(self.fields, steps))


def repeated(step, fields, steps):
    for _ in range(steps):
        fields = step(fields)
    return fields


def race(program, n, steps):
    """The seconds of a step for each module."""
    peers = MODULES if program in KERNELS or options.jax_programs else MODULES[:2]
    runners = [
        (JaxRunner if np.__name__ == "jax.numpy" else Runner)(np, program, n) for np in peers
    ]
    for runner in runners:
        runner.run(2)
    for ours, theirs in zip(runners[0].values(), runners[1].values(), strict=True):
        assert abs(ours - theirs).max() <= 1e-9 * abs(theirs).max(), program.__name__
    del ours
    # A peer that is many times slower takes fewer steps.
    counts = [steps, max(1, min(steps, int(0.5 / runners[1].run(1)))), steps][: len(runners)]
    runners[0].run(steps)
    times = [list(map(Runner.run, runners, counts)) for _ in range(3)]
    return list(map(statistics.median, zip(*times, strict=True)))


def table(title, cases):
    names = [np.__name__ for np in MODULES]
    print(f"\n{title:28}{'us a step':>12}", *(f"{f'over {name}':>16}" for name in names[1:]))
    ratios = []
    for program, n, steps in cases:
        if options.only and program.__name__ not in options.only.split(","):
            continue
        ours, *others = race(program, n, steps)
        dn.release_memory()
        ratios.append([other / ours for other in others])
        figures = (f"{ratio:16.2f}" for ratio in ratios[-1])
        print(f"{f'{program.__name__}, {n}':28}{ours * 1e6:12,.0f}", *figures, flush=True)
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"{'geometric mean':40}", *(f"{mean:16.2f}" for mean in means))


def kernels(plane, cube, steps):
    return [(each, cube if each.__name__ == "heat" else plane, steps) for each in KERNELS]


def copy_rate(n):
    a, b = (MODULES[1].ones((n, n)) for _ in range(2))
    copying = Runner(
        MODULES[1], lambda np, n: ([a, b], lambda a, b: (np.copyto(a, b), (a, b))[1]), n
    )
    print(f"A copy of {n} x {n} takes {min(copying.run(10) for _ in range(3)) * 1e6:,.0f} us")


def first_step():
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("an empty", "a full"):
            command = [sys.executable, __file__, "once", "--device", options.device]
            command += ["--threads", str(options.threads)]
            seconds = subprocess.check_output(
                command, env={**os.environ, "DUNNAGE_CACHE_DIR": folder}
            )
            print(f"The first finite-volume step with {cache} kernel cache: {float(seconds):.2f} s")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tables", nargs="*", default=["kernels", "programs", "small", "first"])
parser.add_argument("--device", default="cpu")
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--only", help="names of programs, with commas between them")
parser.add_argument("--no-jax", action="store_true")
parser.add_argument("--jax-programs", action="store_true", help="JAX takes minutes to compile them")
options = parser.parse_args()
GPU = options.device != "cpu"
if not GPU:
    # XLA takes a thread for each core that it may use.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
dn.set_num_threads(options.threads)
dnp.configure(options.device)
if options.tables == ["once"]:
    first = Runner(dnp, finite_volumes, 2048)
    dnp.synchronize()
    sys.exit(print(first.run(1)))
MODULES = [dnp, dn.array_module(options.device)]
if find_spec("jax") and not options.no_jax:
    os.environ.update(JAX_ENABLE_X64="1", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    os.environ["JAX_PLATFORMS"] = "cuda" if GPU else "cpu"
    MODULES.append(__import__("jax.numpy").numpy)

if "kernels" in options.tables:
    table("kernels", kernels(8192, 400, 200) if GPU else kernels(4096, 256, 20))
    copy_rate(8192 if GPU else 4096)
if "programs" in options.tables:
    table("programs", [(each, 2048, 40 if GPU else 4) for each in PROGRAMS])
if "small" in options.tables:
    table("small kernels", kernels(256, 40, 2000) if GPU else kernels(16, 6, 2000))
    if not GPU:
        table("small programs", [(each, 16, 100) for each in PROGRAMS])
if "first" in options.tables:
    first_step()
