"""A simulation's run from the command line, with all that it writes. Only rank 0 writes."""

import json
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from rich.progress import MofNCompleteColumn

from .. import udp
from ..mpi import Ranks
from ..nbody import Simulation, write
from .options import parse_rate
from .progress import progress
from .reports import HEADING, Report, draw, new_figure
from .stopping import deferred_stop
from .streaming import read_key

# Between looks at Ctrl-C. Open MPI kills its ranks a second after it has told them to stop.
_SECONDS_AT_ONCE = 0.1


class Outputs(NamedTuple):
    json: bool
    final: Path | None
    snapshots: Path | None
    checkpoint: Path | None
    restarted: Path | None
    plot: Path | None
    send: str | None
    loss: float
    rate: str
    key_file: Path | None


class Run:
    def __init__(self, group: Ranks, outputs: Outputs) -> None:
        self._group, self._outputs, self._first = group, outputs, group.rank == 0
        self._reports: list[Report] = []
        self._figure = new_figure(outputs.plot) if outputs.plot and self._first else None
        self._sender = None
        if outputs.snapshots and self._first:
            outputs.snapshots.mkdir(parents=True, exist_ok=True)
        if outputs.send is not None and self._first:
            rate, key = parse_rate(outputs.rate), read_key(outputs.key_file)
            self._sender = udp.Sender(outputs.send, outputs.loss, rate, key=key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._sender is not None:
            self._sender.close()

    def _say(self, text: str) -> None:
        if self._first and not self._outputs.json:
            print(text, flush=True)

    def until(self, simulation: Simulation, goal: int, every: int) -> int:
        """Run to a step. Returns the number of the signal that stopped it before, or 0."""
        kept = simulation.notes.get("reports", np.empty(0)).reshape(-1, len(Report._fields))
        self._reports = [Report(*row) for row in kept.tolist()]
        settings = {name: getattr(simulation, name) for name in ("ni", "eps", "dt", "G")}
        settings = {"n": len(simulation), **settings, "precision": simulation.dtype.name}
        self._say(", ".join(f"{name} {value}" for name, value in settings.items()) + f"\n{HEADING}")
        bar = progress("Steps", goal - simulation.steps, MofNCompleteColumn())
        with deferred_stop() as stopping, bar if self._first else nullcontext(bool) as advance:
            if not self._reports:
                self._report(simulation, 0.0)
            signal = self._step(simulation, goal, every, stopping, advance)
            simulation.notes = {
                "goal": np.array(goal),
                "every": np.array(every),
                "reports": np.array(self._reports),
            }
            if signal or self._outputs.checkpoint:
                path = self._outputs.checkpoint or self._outputs.restarted or _unused_name()
                simulation.save(path)
        if signal and self._first:
            print(
                f"Stopped at step {simulation.steps}. To go on: dunnage nbody --restart {path}",
                file=sys.stderr,
            )
        if not signal:
            self._finish(simulation)
        if self._outputs.json and self._first:
            reports = [report.fields(self._reports[0]) for report in self._reports]
            print(json.dumps({**settings, "steps": simulation.steps, "reports": reports}, indent=1))
        return signal

    def _step(
        self,
        simulation: Simulation,
        goal: int,
        every: int,
        stopping: Callable[[], int],
        advance: Callable[[int], object],
    ) -> int:
        batch, seconds, done = 1, 0.0, 0
        while simulation.steps < goal:
            signals, batches = zip(*self._group.gather((stopping(), batch)), strict=True)
            if any(signals):
                return int(max(signals))
            steps, start = (
                min(*batches, goal - simulation.steps, every - simulation.steps % every),
                time.perf_counter(),
            )
            simulation.step(steps)
            took = time.perf_counter() - start
            batch, seconds, done = (
                max(1, int(steps * _SECONDS_AT_ONCE / took)),
                seconds + took,
                done + steps,
            )
            advance(steps)
            if simulation.steps == goal or not simulation.steps % every:
                self._report(simulation, simulation.ni * len(simulation) * done / seconds)
                seconds, done = 0.0, 0
        return 0

    def _report(self, simulation: Simulation, rate: float) -> None:
        self._reports.append(Report.of(simulation, rate))
        folder = self._outputs.snapshots
        bodies = simulation.bodies if folder or self._outputs.send else None
        with self._group.together():
            self._say(self._reports[-1].line(self._reports[0]))
            if folder and self._first:
                write(folder / f"step-{simulation.steps:06}.npz", bodies)
            if self._sender is not None and bodies is not None:
                self._sender.send(bodies.position.astype(simulation.dtype))

    def _finish(self, simulation: Simulation) -> None:
        final, plot = self._outputs.final, self._outputs.plot
        if final or plot:
            bodies = simulation.bodies
            with self._group.together():
                if final and self._first:
                    write(final, bodies)
                if plot and self._first:
                    draw(self._figure, plot, bodies, self._reports)


def _unused_name() -> Path:
    names = (Path(f"checkpoint{f'-{n}' * (n > 1)}.npz") for n in count(1))
    return next(name for name in names if not name.exists())
