"""Sums over all pairs, tile by tile."""
