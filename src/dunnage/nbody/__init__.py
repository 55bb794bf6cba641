"""Sums over pairs, direct gravity, its integrator, and particle files."""

from ..memory import publish
from ..pairs import NearFunction, PairFunction, pairwise
from . import math
from .bodies import Bodies, plummer
from .forces import gravity
from .formats.archives import read_notes as read_notes
from .formats.gadget import Objection as Objection
from .formats.reading import FORMATS as FORMATS, read, read_with_notes as read_with_notes
from .formats.writing import write
from .simulation import Simulation

# Only these are public. The other names are for the packages above.
__all__ = [
    "Bodies",
    "NearFunction",
    "PairFunction",
    "Simulation",
    "gravity",
    "math",
    "pairwise",
    "plummer",
    "read",
    "write",
]

publish(__name__)
