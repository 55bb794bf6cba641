"""A simulation's run from the command line, with all that it writes. Only rank 0 writes."""

import json
import os
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from rich.progress import MofNCompleteColumn

from .. import udp
from ..comm import Group
from ..nbody import Simulation, write
from .nbody_reports import HEADING, Report, draw, new_figure
from .options import parse_loss, parse_rate
from .progress import progress
from .signals import deferred_stop
from .streaming import read_key

# The time between checks for Ctrl-C. Open MPI kills its ranks a second after it tells them to stop.
_SECONDS_AT_ONCE = 0.1
_LARGE_ENERGY_ERROR = 0.01


class RunOutputs(NamedTuple):
    json: bool
    final: Path | None
    snapshots: Path | None
    checkpoint: Path | None
    restarted: Path | None
    plot: Path | None
    send: str | None
    loss: str
    rate: str
    key_file: Path | None

    def command(self, checkpoint: Path, ranks: int) -> str:
        """The command that goes on from a checkpoint, and writes what this run would have."""
        options = {"--restart": checkpoint, "--checkpoint": self.checkpoint, "-o": self.final}
        options |= {"--snapshots": self.snapshots, "--plot": self.plot, "--key-file": self.key_file}
        words: list[object] = ["mpiexec", "-n", ranks] * (ranks > 1) + ["dunnage", "nbody"]
        words += [word for pair in options.items() if pair[1] for word in pair]
        words += ["--send", self.send, "--loss", self.loss, "--rate", self.rate] * bool(self.send)
        return shlex.join(map(str, words + ["--json"] * self.json))


class RunOptions(NamedTuple):
    """What a checkpoint keeps of the command's own choices."""

    goal: int
    every: int
    coasting: bool
    devices: str
    ranks: int

    @classmethod
    def kept_in(cls, notes: dict[str, Any], ranks: int) -> "RunOptions":
        usual = cls(99, 10, True, os.environ.get("DUNNAGE_DEVICES", "").strip() or "cpu", ranks)
        return usual._replace(**{name: notes[name].item() for name in cls._fields if name in notes})


class SimulationRun:
    def __init__(self, group: Group, outputs: RunOutputs, options: RunOptions) -> None:
        self._options = options
        self._stopping: Callable[[], int] = lambda: 0
        self._group, self._outputs, self._first = group, outputs, group.rank == 0
        self._reports: list[Report] = []
        self._figure = new_figure(outputs.plot) if outputs.plot and self._first else None
        self._sender: udp.Sender | None = None
        self._warned = False
        if outputs.snapshots and self._first:
            outputs.snapshots.mkdir(parents=True, exist_ok=True)
            if outputs.restarted is None and any(outputs.snapshots.glob("step-*.npz")):
                raise ValueError(
                    f"{outputs.snapshots} holds another run's snapshots; name a new folder"
                )
        if outputs.send is not None and self._first:
            rate, key = parse_rate(outputs.rate), read_key(outputs.key_file)
            self._sender = udp.Sender(outputs.send, parse_loss(outputs.loss), rate, key=key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._sender is not None:
            self._sender.close()

    def _say(self, text: str, *, as_json: bool = False) -> None:
        if self._first and as_json == self._outputs.json:
            try:
                print(text, flush=True)
            except BrokenPipeError:
                # Ctrl-C also ends the rest of a pipeline, which must not prevent the checkpoint.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                if not self._stopping():
                    raise

    def go(self, simulation: Simulation) -> int:
        """Run to the goal. Returns the number of the signal that stopped it before, or 0."""
        kept = simulation.notes.get("reports", np.empty(0)).reshape(-1, len(Report._fields))
        self._reports = [Report(*row) for row in kept.tolist()]
        settings = {name: getattr(simulation, name) for name in ("ni", "eps", "dt", "G")}
        settings = {"n": len(simulation), **settings, "precision": simulation.dtype.name}
        settings["eps"] = "by body" if np.ndim(settings["eps"]) else settings["eps"]
        if simulation.integrator == "hermite":
            settings |= {"integrator": "hermite", "eta": simulation.eta}
        with self._group.together():
            self._say(", ".join(f"{name} {value}" for name, value in settings.items()))
            self._say(HEADING)
        if not self._reports:
            self._report(simulation, 0.0)
        with deferred_stop() as self._stopping:
            try:
                signal = self._step(simulation)
            except (ValueError, OverflowError, OSError):
                # The state is that of the last whole step.
                if self._outputs.checkpoint:
                    self._save(simulation)
                raise
            if signal or self._outputs.checkpoint:
                path = self._save(simulation)
            if not signal:
                self._finish(simulation)
            elif self._first:
                hint = self._outputs.command(path, self._group.size)
                print(f"Stopped at step {simulation.steps}. To go on: {hint}", file=sys.stderr)
            reports = [report.fields(self._reports[0]) for report in self._reports]
            summary = {**settings, "steps": simulation.steps, "reports": reports}
            self._say(json.dumps(summary, indent=1), as_json=True)
        return signal

    def _save(self, simulation: Simulation) -> Path:
        simulation.notes.update(self._options._asdict(), reports=np.array(self._reports))
        path = self._outputs.checkpoint or self._outputs.restarted or _unused_name()
        simulation.save(path)
        return path

    def _step(self, simulation: Simulation) -> int:
        goal, every = self._options.goal, self._options.every
        batch, seconds, done = 1, 0.0, 0
        bar = progress("Steps", goal - simulation.steps, MofNCompleteColumn())
        with bar if self._first else nullcontext(bool) as advance:
            while simulation.steps < goal:
                signals, batches = zip(*self._group.gather((self._stopping(), batch)), strict=True)
                if any(signals):
                    return int(max(signals))
                steps = min(*batches, goal - simulation.steps, every - simulation.steps % every)
                start = time.perf_counter()
                simulation.step(steps)
                took = time.perf_counter() - start
                batch = max(1, int(steps * _SECONDS_AT_ONCE / took))
                seconds, done = seconds + took, done + steps
                advance(steps)
                if simulation.steps == goal or not simulation.steps % every:
                    self._report(simulation, simulation.ni * len(simulation) * done / seconds)
                    seconds, done = 0.0, 0
        return 0

    def _report(self, simulation: Simulation, rate: float) -> None:
        self._reports.append(Report.of(simulation, rate, self._options.coasting))
        folder = self._outputs.snapshots
        bodies = simulation.bodies if folder or self._outputs.send else None
        with self._group.together():
            self._say(self._reports[-1].line(self._reports[0]))
            self._warn_of_energy_error(simulation)
            if folder and self._first and bodies is not None:
                write(folder / f"step-{simulation.steps:06}.npz", bodies)
            if self._sender is not None and bodies is not None:
                meta = {"step": simulation.steps, "time": bodies.time}
                self._sender.send(bodies.position.astype(simulation.dtype), meta=meta)

    def _warn_of_energy_error(self, simulation: Simulation) -> None:
        change = abs(self._reports[-1].fields(self._reports[0])["energy_change"])
        first = self._reports[0]
        # On a parabolic orbit the energy is next to 0, and any error is large beside it.
        size, scale = abs(first.kinetic + first.potential) or 1, first.kinetic - first.potential
        slight = change <= _LARGE_ENERGY_ERROR or change * size < _LARGE_ENERGY_ERROR**2 * abs(
            scale
        )
        if slight or self._warned or not self._first:
            return
        self._warned = True
        cures = "--integrator hermite, a smaller step --dt, or more softening --eps"
        if simulation.integrator == "hermite":
            cures = "smaller steps by a smaller --eta, or more softening --eps"
        cures += ", and --precision float64" * (simulation.dtype == np.float32)
        coasting = " With --ni, the bodies that coast also change it." * (
            simulation.ni < len(simulation)
        )
        print(
            f"Warning: by step {simulation.steps} the energy has changed by {100 * change:.3g}%, "
            f"so the orbits are not to be trusted. Close encounters do that; try "
            f"{cures}.{coasting}",
            file=sys.stderr,
        )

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
