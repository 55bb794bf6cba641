"""A released import path, which pickles name too."""

from .formats.reading import read

__all__ = ["read"]
