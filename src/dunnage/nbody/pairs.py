"""A released import path, which pickles name too."""

from ..pairs import PairFunction, pairwise

__all__ = ["PairFunction", "pairwise"]
