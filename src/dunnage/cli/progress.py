"""A progress bar for long work."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from rich.console import Console
from rich.progress import DownloadColumn, Progress, ProgressColumn, TransferSpeedColumn

_QUIET_SECONDS = 0.5


def byte_progress(label: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
    return progress(label, total, DownloadColumn(), TransferSpeedColumn())


@contextmanager
def progress(label: str, total: int, *more: ProgressColumn) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount done. On a terminal, long work shows a bar."""
    columns = (*Progress.get_default_columns(), *more)
    bar = Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
    )
    task, started = bar.add_task(label, total=total), time.monotonic()

    def advance(amount: int) -> None:
        bar.advance(task, amount)
        if time.monotonic() - started > _QUIET_SECONDS and sys.stderr.isatty():
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
