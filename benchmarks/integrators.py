"""Integrators beside REBOUND's: `python benchmarks/integrators.py [cpu] [gpu]`."""

import sys
import time

import numpy as np
from timing import header, medians, processor, row

import dunnage as dn
from dunnage.nbody import Simulation, plummer

GOAL = 1e-8


def in_rebound(bodies, integrator):
    import rebound

    peer = rebound.Simulation()
    peer.integrator = integrator
    for mass, (x, y, z), (vx, vy, vz) in zip(
        bodies.mass, bodies.position, bodies.velocity, strict=True
    ):
        peer.add(m=mass, x=x, y=y, z=z, vx=vx, vy=vy, vz=vz)
    return peer


def hermite(bodies, eta, steps=8, **options):
    """Seconds, with the start, and the relative error in energy."""
    start = time.perf_counter()
    simulation = Simulation(bodies, 0.0, 0.125, integrator="hermite", eta=eta, **options)
    before = sum(simulation.energy())
    simulation.step(steps)
    return time.perf_counter() - start, abs(sum(simulation.energy()) / before - 1)


def ias15(bodies, epsilon):
    peer = in_rebound(bodies, "ias15")
    peer.integrator.epsilon, before, start = epsilon, peer.energy(), time.perf_counter()
    peer.integrate(1.0)
    return time.perf_counter() - start, abs(peer.energy() / before - 1)


def loosest(run, settings):
    """The first of the settings that reaches the goal."""
    for setting in settings:
        seconds, error = run(setting)
        if error < GOAL:
            return f"{setting:g}", seconds, f"{error:.0e}"
    return "none", None, None


def cpu():
    print(processor())
    bodies, etas = plummer(1024), (0.16, 0.08, 0.04, 0.02, 0.01, 0.005, 0.0025, 0.001)
    hermite(plummer(9), 0.01)
    header("1,024 bodies, one time unit", "eta or epsilon", "seconds", "energy error")
    for threads in (1, 2):
        dn.set_num_threads(threads)
        row(f"Hermite, {threads} thread(s)", *loosest(lambda eta: hermite(bodies, eta), etas))
    row(
        "IAS15, as loose as will do",
        *loosest(lambda each: ias15(bodies, each), 10.0 ** -np.arange(1, 10)),
    )
    row("IAS15, by default", *loosest(lambda each: ias15(bodies, each), [1e-9]))

    ours, peer = Simulation(plummer(3), dt=1e-6), in_rebound(plummer(3), "leapfrog")
    peer.dt, peer.softening, steps = 1e-6, 0.02, 100_000
    times = medians({"ours": lambda: ours.step(steps), "peer": lambda: peer.steps(steps)}, 0, 7)
    header("a leapfrog step of three bodies", "Dunnage", "REBOUND")
    row("microseconds", *(each / steps for each in times.values()))


def gpu():
    hermite(plummer(9), 0.01, devices="cuda:0")
    header("Hermite, eta 0.01", "time units", "seconds", "energy error")
    for count, steps in ((1024, 8), (16_384, 8), (131_072, 1)):
        seconds, error = hermite(plummer(count), 0.01, steps, devices="cuda:0")
        row(f"{count:,} bodies", f"{steps / 8:g}", seconds, f"{error:.0e}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["cpu"]:
        {"cpu": cpu, "gpu": gpu}[part]()
