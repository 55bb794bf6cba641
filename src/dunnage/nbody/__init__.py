"""Sums over pairs, direct gravity, its integrator, and particle files."""

from . import math
from .bodies import Bodies, plummer
from .forces import gravity
from .pairs import pairwise
from .reading import FORMATS, read, read_with_notes
from .simulation import Simulation
from .writing import write

__all__ = [
    "FORMATS",
    "Bodies",
    "Simulation",
    "gravity",
    "math",
    "pairwise",
    "plummer",
    "read",
    "read_with_notes",
    "write",
]
