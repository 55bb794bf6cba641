"""Moves as kernels for a GPU."""
