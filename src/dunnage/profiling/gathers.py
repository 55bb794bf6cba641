"""Counting gathers, and warning of large ones."""

import sys
import warnings

from ..kernel import GATHERS, counters
from ..memory import users_frame

_LARGE_BYTES = 16 << 20

_warned: set[tuple[str, int]] = set()


class GatherWarning(UserWarning):
    """A line of the program copied over 16 MiB of an array to one host or to each rank, which is
    slow.

    It comes once for each line.

    >>> issubclass(dn.GatherWarning, UserWarning)
    True
    """


def note_gather(nbytes: int, source: str, purpose: str, place: str = "the host") -> None:
    counters[GATHERS] += 1
    if nbytes <= _LARGE_BYTES or (frame := users_frame(sys._getframe())[1]) is None:
        return
    line = frame.f_code.co_filename, frame.f_lineno
    if line not in _warned:
        text = f"{purpose} runs on {place}, so {nbytes:,} bytes were copied from {source}"
        warnings.warn_explicit(text, GatherWarning, *line, frame.f_globals.get("__name__"))
        _warned.add(line)
