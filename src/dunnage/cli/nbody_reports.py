"""What `dunnage nbody` says of a run: as a table, as JSON, and as a picture."""

import importlib
import io
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..files import whole_file
from ..nbody import Bodies, Simulation

_FLOPS_A_PAIR = 38
_MOST_POINTS = 100_000

HEADING = (
    f"{'step':>7} {'time':>10} {'energy':>18} {'change':>10} {'kinetic':>13} {'potential':>13} "
    f"{'ratio':>8} {'centre of mass':>32} {'moved':>9} {'G pairs/s':>9} {'Gflop/s':>9}"
)


class Report(NamedTuple):
    """One report. It holds only numbers, so that a checkpoint can store them all as an array."""

    step: float
    time: float
    kinetic: float
    potential: float
    x: float
    y: float
    z: float
    interactions_per_second: float

    @classmethod
    def of(cls, simulation: Simulation, rate: float, coasting: bool) -> "Report":
        x, y, z = simulation.centre_of_mass().tolist()
        return cls(
            simulation.steps, simulation.time, *simulation.energy(coasting=coasting), x, y, z, rate
        )

    def fields(self, first: "Report") -> dict[str, Any]:
        """The change of the energy is relative to its size at the start, unless that is 0."""
        energy, before = self.kinetic + self.potential, first.kinetic + first.potential
        return {
            "step": int(self.step),
            "time": self.time,
            "energy": energy,
            "energy_change": (energy - before) / (abs(before) or 1),
            "kinetic": self.kinetic,
            "potential": self.potential,
            "ratio": self.kinetic / abs(self.potential) if self.potential else None,
            "centre_of_mass": list(self[4:7]),
            "centre_of_mass_change": math.dist(self[4:7], first[4:7]),
            "interactions_per_second": self.interactions_per_second,
            "gflops": _FLOPS_A_PAIR * self.interactions_per_second / 1e9,
        }

    def line(self, first: "Report") -> str:
        f, rate = self.fields(first), self.interactions_per_second
        ratio = "" if f["ratio"] is None else f"{f['ratio']:.5f}"
        speed = f" {rate / 1e9:9.3f} {f['gflops']:9.1f}" if rate else ""
        return (
            f"{f['step']:7} {self.time:10.6g} {f['energy']:18.12g} {f['energy_change']:10.3e} "
            f"{self.kinetic:13.7g} {self.potential:13.7g} {ratio:>8} {self.x:10.3e} {self.y:10.3e} "
            f"{self.z:10.3e} {f['centre_of_mass_change']:9.2e}{speed}"
        )


def new_figure(path: Path) -> Any:
    """A figure that can be saved under this name. It is made before the run, to fail early."""
    try:
        figure = importlib.import_module("matplotlib.figure").Figure(
            (10, 4.5), layout="constrained"
        )
    except ImportError:
        raise ImportError(
            "--plot needs matplotlib; install Dunnage with its 'plot' extra"
        ) from None
    if _kind(path) not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"--plot cannot draw a {path.suffix} file; try .png, .svg or .pdf")
    return figure


def _kind(path: Path) -> str:
    return path.suffix[1:].lower() or "png"


def draw(figure: Any, path: Path, bodies: Bodies, reports: list[Report]) -> None:
    sky, errors = figure.subplots(1, 2)
    points = bodies.position[:: 1 + len(bodies) // _MOST_POINTS, :2]
    sky.scatter(*points.T, s=min(20, 3000 / (1 + len(points)) + 0.1), linewidths=0, rasterized=True)
    sky.set(xlabel="x", ylabel="y", title=f"{len(bodies):,} bodies at time {bodies.time:.6g}")
    sky.set_aspect("equal", "box" if len(points) > 100 else "datalim")
    if len(points) > 100:
        # A few escapers should not shrink the rest to a dot.
        centre = np.median(points, 0)
        reach = 1.2 * np.percentile(np.abs(points - centre).max(1), 97) or 1.0
        sky.set(
            xlim=centre[0] + np.array([-reach, reach]), ylim=centre[1] + np.array([-reach, reach])
        )
    changes = [report.fields(reports[0])["energy_change"] for report in reports]
    errors.plot([report.time for report in reports], changes, marker=".")
    errors.set(xlabel="time", ylabel="(E - E0) / |E0|", title="energy error")
    picture = io.BytesIO()
    figure.savefig(picture, format=_kind(path), dpi=120)
    with whole_file(str(path)) as file:
        file.write(picture.getvalue())
