"""The command `run`: rank 0 runs the script, and the other ranks hold blocks of its arrays."""

import builtins
import importlib
import importlib.util
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Annotated, Any

import typer

from ..comm import abort_job, is_launched
from ..memory import DeviceError
from ..profiling import forget_whole_run, timed
from .launcher import Lifeline, launch


def run(
    program: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="A script, and its arguments.")
    ],
    module: Annotated[bool, typer.Option("-m", help="The script is the name of a module.")] = False,
    ranks: Annotated[
        int | None,
        typer.Option(
            "-n", "--ranks", min=1, help="Start so many ranks, with MPI or else torchrun."
        ),
    ] = None,
    devices: Annotated[
        str | None,
        typer.Option(help="Each rank's, such as cuda:local or cpu=1,cuda:0=20. [default: cpu]"),
    ] = None,
) -> Callable[[], int] | int:
    """Run a script that imports dunnage.numpy, with its arrays split over all ranks.

    The ranks are those of -n, or of the mpiexec, srun or torchrun that has started this command.
    """
    if not module and not os.path.exists(program[0]):
        raise FileNotFoundError(2, "no such script", program[0])
    if ranks is not None and is_launched():
        raise ValueError("a launcher has started the ranks already, so leave -n out")
    # Only rank 0 checks the devices, so that an error is printed once.
    devices = devices or os.environ.get("DUNNAGE_DEVICES")
    os.environ.pop("DUNNAGE_DEVICES", None)
    if ranks is not None and ranks > 1:
        forget_whole_run()
        options = ["-m"] * module + (["--devices", devices] if devices else [])
        return partial(launch, ranks, ["-m", "dunnage", "run", *options, "--", *program])
    lifeline = Lifeline.of_launcher()
    roles = importlib.import_module("..numpy.ranks.devices", __package__)
    if (worker := roles.take_role()) is not None:
        return partial(_serve, worker, lifeline)
    try:
        os.environ.update({"DUNNAGE_DEVICES": devices} if devices else {})
        roles.configure(devices or "cpu")
    except (ValueError, DeviceError) as error:
        print(f"dunnage: {error}", file=sys.stderr)
        return lifeline.ended(1) if lifeline else 1
    return partial(_lead, program, module, roles, lifeline)


def _serve(worker: Any, lifeline: Lifeline | None) -> int:
    try:
        with timed(("(the other ranks)", 0, "all commands")):
            worker.serve()
    except (ConnectionError, ValueError) as error:
        if lifeline is None:
            print(f"dunnage: {error}", file=sys.stderr)
        abort_job(1)
    return lifeline.ended(0) if lifeline else 0


def _lead(program: list[str], module: bool, roles: Any, lifeline: Lifeline | None) -> int:
    status, process = 0, os.getpid()
    for step in (partial(_run_script, program, module), roles.finish_script):
        try:
            step()
        except SystemExit as exit:
            if not isinstance(exit.code, int | None):
                print(exit.code, file=sys.stderr)
            status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        except BaseException as error:
            error.__traceback__ = _scripts_part(error.__traceback__)
            sys.excepthook(type(error), error, error.__traceback__)
            status = 130 if isinstance(error, KeyboardInterrupt) else status or 1
    if os.getpid() != process:
        return status
    own = lifeline.ended(status) if lifeline else status
    if roles.is_out_of_step():
        abort_job(status or 1)
    return own


def _run_script(program: list[str], module: bool) -> None:
    """Run a script or a module as `python` would."""
    name, sys.argv = program[0], program[:]
    # It stays `__main__` for its threads and exit handlers, which may pickle its classes.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"], path = builtins, os.path.abspath(name)
    is_file = not module and pkgutil.get_importer(path) is None
    first = os.getcwd() if module else os.path.dirname(os.path.realpath(name)) if is_file else path
    if not sys.flags.safe_path or not (module or is_file):
        sys.path[: not sys.flags.safe_path] = [first]
    if is_file:
        main.__file__, main.__loader__ = path, SourceFileLoader("__main__", path)
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))
    else:
        runpy._run_module_as_main(name if module else "__main__", module)  # type: ignore[attr-defined]


def _scripts_part(trace: TracebackType | None) -> TracebackType | None:
    while trace is not None and trace.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
        trace = trace.tb_next
    return trace
