"""A simulation's state on its devices, and the ways to advance it."""
