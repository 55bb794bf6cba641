"""A released import path, which pickles name too."""

from .formats.writing import write

__all__ = ["write"]
