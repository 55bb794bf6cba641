"""Sorting particles by where they go, on the processor that holds them."""
