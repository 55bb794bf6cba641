"""Seeing what a program has done: kernels, exchanges and time, by its source lines."""

from .profiles import Profile, profile
from .whole_run import profile_whole_run

__all__ = ["Profile", "profile", "profile_whole_run"]
