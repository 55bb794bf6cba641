"""Heat diffusion in a box with a hot wall, a cold one, two insulated ones and a periodic axis.

    mpiexec -n 4 python examples/heat.py [--size 96] [--steps 100] [--device cuda:local]
    torchrun --nproc-per-node 4 examples/heat.py

The exchange is hidden behind the update of the inner cells. On a GPU, a graph replays the steps.
"""

import argparse

import numpy as np

import dunnage as dn

RATE = 0.1
WALLS = [(1.0, 0.0), "symmetric", None]


def update(new, old, box):
    """One step of the seven-point stencil on a box of slices."""

    def shifted(axis, by):
        return (*box[:axis], slice(box[axis].start + by, box[axis].stop + by), *box[axis + 1 :])

    around = sum(old[shifted(axis, by)] for axis in range(3) for by in (-1, 1))
    new[box] = old[box] + RATE * (around - 6 * old[box])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=96, help="cells along each axis")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cpu", help="cpu, sim:0, or a GPU, which needs CuPy")
    options = parser.parse_args()
    xp, comm, n = dn.array_module(options.device), dn.world(), options.size

    halo = dn.Halo.split((n, n, n), 1, comm, periodic=(False, False, True), corners=False)
    x, y, z = (np.mgrid[halo.slices] + 0.5) / n
    u = halo.pad(xp.asarray(np.exp(-30 * ((x - 0.1) ** 2 + (y - 0.4) ** 2 + (z - 0.8) ** 2))))
    fields = [u, xp.zeros_like(u)]
    plans = [halo.plan(dn.Field(field, boundary=WALLS)) for field in fields]

    def step(number, stream=None):
        old, new = fields[number % 2], fields[1 - number % 2]
        pending = plans[number % 2].start(stream)
        update(new, old, halo.inner)
        pending.wait()
        for box in halo.shell:
            update(new, old, box)

    done = 0
    if options.device.startswith("cuda") and not plans[0].blocks and options.steps >= 2:
        xp.cuda.Device().synchronize()
        with xp.cuda.Stream(non_blocking=True) as stream:
            # CuPy compiles its kernels in the first two steps, which a graph could not capture.
            step(0, stream), step(1, stream)
            stream.begin_capture()
            step(0, stream), step(1, stream)
            graph, done = stream.end_capture(), options.steps // 2 * 2
            for _ in range(2, done, 2):
                graph.launch(stream)
            stream.synchronize()
    for number in range(done, options.steps):
        step(number)

    heat = halo.gather(fields[options.steps % 2][halo.owned], root=0)
    halo.close()
    if heat is not None:
        print("Total heat, and that at the hot wall; the answer:", heat.sum(), heat[0].sum())


if __name__ == "__main__":
    main()
