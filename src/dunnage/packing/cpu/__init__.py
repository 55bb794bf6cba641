"""Moves as kernels for the CPU."""
