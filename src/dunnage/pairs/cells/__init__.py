"""Sums over the pairs within a cutoff, by cells and neighbour lists."""
