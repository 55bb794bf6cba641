"""The `dunnage` command, and how its failures are reported."""

import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from ..memory import DeviceError
from .bench import bench
from .info import info
from .messages import pack, unpack
from .nbody import nbody
from .run import run
from .streaming import receive, send

_MISTAKES = (
    ValueError,
    TypeError,
    IndexError,
    OverflowError,
    OSError,
    MemoryError,
    DeviceError,
    ImportError,
)

_KILLS = (signal.SIGTERM, signal.SIGHUP)

app = typer.Typer(
    help="Run array programs on many cores, GPUs and ranks.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings={"allow_interspersed_args": False})(run)
for command in (pack, unpack, send, receive, nbody, info, bench):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    if list(arguments) == ["--version"]:
        print("dunnage", sys.modules["dunnage"].__version__)
        sys.exit(0)
    before = {number: signal.getsignal(number) for number in _KILLS}
    for number, handler in before.items():
        if handler is not signal.SIG_IGN:
            signal.signal(number, _leave)
    try:
        status = app(list(arguments) or ["--help"], prog_name="dunnage", standalone_mode=False)
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except Exception as error:
        # Typer's usage errors have no public class in common across its versions.
        if hasattr(error, "format_message"):
            _fail(f"{error.format_message().rstrip('.')}. See 'dunnage --help'.", 2)
        if isinstance(error, OSError) and error.filename is not None:
            _fail(f"{error.filename}: {error.strerror}", 1)
        if isinstance(error, _MISTAKES):
            _fail(getattr(error, "strerror", None) or str(error) or type(error).__name__, 1)
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    # A script runs outside all of the above, with the signal handlers that Python gives it.
    sys.exit(status() if callable(status) else status or 0)


def _leave(number: int, frame: object) -> NoReturn:
    """Turn a kill or a hang-up into an exception, so that half-written files are removed."""
    # `timeout` and some launchers send their signal twice, which must not cut the removal short.
    for each in _KILLS:
        signal.signal(each, lambda number, frame: None)
    sys.exit(128 + number)


def _fail(message: str, status: int) -> NoReturn:
    print("dunnage:", " ".join(message.split()), file=sys.stderr)
    sys.exit(status)
