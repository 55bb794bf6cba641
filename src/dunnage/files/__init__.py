"""Files that are mapped, and files that are written whole."""

from .mapped import map_array, map_bytes
from .npy import npy_dtype, npy_header, write_archive, write_npy
from .whole import replacing, whole_file, write_anew

__all__ = [
    "map_array",
    "map_bytes",
    "npy_dtype",
    "npy_header",
    "replacing",
    "whole_file",
    "write_anew",
    "write_archive",
    "write_npy",
]
