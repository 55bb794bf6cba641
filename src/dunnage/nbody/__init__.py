"""Sums over pairs, direct gravity, its integrator, and particle files."""

from ..memory import publish
from . import math
from .archives import read_notes as read_notes
from .bodies import Bodies, plummer
from .forces import gravity
from .pairs import pairwise
from .reading import FORMATS as FORMATS, read, read_with_notes as read_with_notes
from .simulation import Simulation
from .writing import write

# Only these are public. The other names are for the packages above.
__all__ = ["Bodies", "Simulation", "gravity", "math", "pairwise", "plummer", "read", "write"]

publish(__name__)
