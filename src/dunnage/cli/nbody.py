"""The command `nbody`: its options, and the simulation that they ask for."""

import errno
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Exit, Option

from .. import nbody as gravity
from ..comm import Comm, Group, abort_job, launched_comm, open_group
from .nbody_run import RunOptions, RunOutputs, SimulationRun
from .streaming import KeyFile, Loss, Rate

_PRECISIONS = {
    **dict.fromkeys(("float64", "double", "f8", "64"), "float64"),
    **dict.fromkeys(("float32", "single", "f4", "32"), "float32"),
}


def _option(text: str, *names: str, metavar: str | None = None, **more: Any) -> Any:
    return Option(*names, help=text, metavar=metavar, **more)


def nbody(
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="The bodies.")] = None,
    plummer: Annotated[
        int | None, _option("A Plummer sphere, in place of a file.", metavar="N", min=0)
    ] = None,
    restart: Annotated[Path | None, _option("Go on from a checkpoint.", metavar="FILE")] = None,
    eps: Annotated[float | None, _option("The softening length.  [default: 0.02]")] = None,
    dt: Annotated[float | None, _option("The time step.  [default: 0.01]")] = None,
    integrator: Annotated[
        str | None, _option("leapfrog, or hermite for close encounters.  [default: leapfrog]")
    ] = None,
    eta: Annotated[
        float | None, _option("The accuracy of Hermite's steps.  [default: 0.01]")
    ] = None,
    steps: Annotated[int | None, _option("The step to stop at.  [default: 99]", min=0)] = None,
    ni: Annotated[int | None, _option("Only so many bodies get forces.")] = None,
    coasting: Annotated[
        bool | None,
        _option(
            "With --ni, whether the energies count the others, at N^2.", "--all-energy/--ni-energy"
        ),
    ] = None,
    g: Annotated[float | None, _option("The constant of gravity.  [default: 1]", "--G")] = None,
    precision: Annotated[str | None, _option("float64 or float32.  [default: float64]")] = None,
    devices: Annotated[str | None, _option("Where to compute, as in cpu=1,cuda:0=50.")] = None,
    format: Annotated[str | None, _option(f"The file's: {', '.join(gravity.FORMATS)}.")] = None,
    columns: Annotated[str | None, _option("A table's, as in '_ x y z vx vy vz m'.")] = None,
    seed: Annotated[int, _option("For --plummer.", min=0)] = 0,
    every: Annotated[int | None, _option("Steps between reports.  [default: 10]", min=1)] = None,
    json: Annotated[bool, _option("Report as one JSON object, at the end.", "--json")] = False,
    output: Annotated[
        Path | None, _option("Write the final bodies.", "--output", "-o", metavar="FILE")
    ] = None,
    snapshots: Annotated[
        Path | None, _option("Write the bodies at each report.", metavar="FOLDER")
    ] = None,
    checkpoint: Annotated[
        Path | None, _option("Write it here, and at the end too.", metavar="FILE")
    ] = None,
    plot: Annotated[
        Path | None, _option("Draw the bodies and the energy error.", metavar="FILE")
    ] = None,
    send: Annotated[
        str | None, _option("Stream the positions at each report.", metavar="HOST:PORT")
    ] = None,
    loss: Loss = "0.05",
    rate: Rate = "50MB",
    key_file: KeyFile = None,
) -> None:
    """Run bodies under their own gravity. Ctrl-C writes a checkpoint."""
    comm = launched_comm()
    group = open_group(comm, "dunnage nbody")
    try:
        if [file, plummer, restart].count(None) != 2:
            raise ValueError("nbody takes one of a FILE, --plummer N and --restart FILE")
        if precision is not None and precision.lower() not in _PRECISIONS:
            raise ValueError(f"--precision is float64 or float32, not {precision!r}")
        dtype = precision and _PRECISIONS[precision.lower()]
        given: dict[str, Any] = {"eps": eps, "dt": dt, "G": g, "ni": ni, "dtype": dtype, "eta": eta}
        given["integrator"] = integrator and integrator.lower()
        if eta is not None and restart is None and given["integrator"] != "hermite":
            raise ValueError("--eta is for --integrator hermite")
        if columns is not None and file is None:
            raise ValueError("--columns is for a FILE")
        settings = {name: value for name, value in given.items() if value is not None}
        outputs = RunOutputs(
            json, output, snapshots, checkpoint, restart, plot, send, loss, rate, key_file
        )
        with group.together():
            if group.rank == 0:
                _check_places([*filter(None, (output, checkpoint, plot))])
            # A restart keeps the first run's choices, unless they are made anew.
            options = RunOptions.kept_in(gravity.read_notes(restart) if restart else {}, group.size)
            if (
                restart
                and group.rank == 0
                and (options.ranks, devices or options.devices) != (group.size, options.devices)
            ):
                _note(
                    restart,
                    f"it ran on {options.ranks} rank(s) of {options.devices}, so bits will differ",
                )
            chosen: Any = {"goal": steps, "every": every, "devices": devices, "coasting": coasting}
            options = options._replace(
                **{k: v for k, v in chosen.items() if v is not None}, ranks=group.size
            )
            run = SimulationRun(group, outputs, options)
        with run:
            if restart is not None:
                simulation = gravity.Simulation.load(restart, options.devices, comm)
                _check_unchanged(simulation, settings, options.goal)
            else:
                simulation = _started(
                    group,
                    comm,
                    file or plummer or 0,
                    (format, columns),
                    seed,
                    settings,
                    options.devices,
                )
            with simulation:
                signal = run.go(simulation)
    except Exception:
        if group.rank:
            raise Exit(1) from None  # Rank 0 has the same error, and says it once.
        raise
    except (KeyboardInterrupt, SystemExit):
        if group.size > 1:
            abort_job(130)  # The other ranks would wait for this one for ever.
        raise
    if signal:
        raise Exit(128 + signal)


def _note(path: Path, text: str) -> None:
    print(f"Note on {path}: {text}.", file=sys.stderr)


def _started(
    group: Group,
    comm: Comm,
    source: Path | int,
    reading: tuple[str | None, str | None],
    seed: int,
    settings: Any,
    devices: str,
) -> gravity.Simulation:
    with group.together():
        if isinstance(source, Path):
            bodies, notes = gravity.read_with_notes(source, *reading)
            for note in notes:
                if isinstance(note, gravity.Objection):
                    raise ValueError(f"{source} cannot be run: {note}")
            if not len(bodies):
                raise ValueError(f"{source} holds no bodies")
            for note in notes if group.rank == 0 else ():
                _note(source, note)
        else:
            bodies = gravity.plummer(source, seed)
    return gravity.Simulation(bodies, **settings, devices=devices, comm=comm)


def _check_places(paths: list[Path]) -> None:
    """Check the output paths now, so that a long run does not fail at its end."""
    if Path("-") in paths:
        raise ValueError("nbody reports on standard output, so it cannot write a file to -")
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError("--output, --checkpoint and --plot each need a file of their own")
    for path in paths:
        folder = path.resolve().parent
        fault = errno.EISDIR if path.is_dir() else errno.ENOENT if not folder.is_dir() else 0
        if not fault and not path.exists() and not os.access(folder, os.W_OK):
            fault = errno.EACCES
        if fault:
            raise OSError(fault, os.strerror(fault), str(path))


def _check_unchanged(simulation: gravity.Simulation, settings: dict[str, Any], goal: int) -> None:
    if goal < simulation.steps:
        raise ValueError(
            f"the checkpoint is at step {simulation.steps}, so --steps cannot be {goal}"
        )
    for name, value in settings.items():
        if np.any(getattr(simulation, name) != value):
            raise ValueError(
                f"the checkpoint's {name} is {getattr(simulation, name)}, not {value}; to change "
                "it, start a new run with the checkpoint as its FILE, and all its settings"
            )
