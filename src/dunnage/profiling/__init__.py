"""Seeing what a program has done: kernels, exchanges and time, by its source lines."""

from .gathers import GatherWarning, note_gather
from .profiles import Profile, profile
from .timing import before_counting, listeners, profiled, timed, users_line
from .whole_run import forget_whole_run, profile_whole_run

__all__ = [
    "GatherWarning",
    "Profile",
    "before_counting",
    "forget_whole_run",
    "listeners",
    "note_gather",
    "profile",
    "profile_whole_run",
    "profiled",
    "timed",
    "users_line",
]
