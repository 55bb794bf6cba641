"""Sums and gathers over all ranks of a group, on bytes in host memory."""
