"""Halos, routes and sums over pairs as JAX's own operations, with gradients."""

import importlib.util

if importlib.util.find_spec("jax") is None:
    raise ImportError("dunnage.jax needs JAX 0.10 or later: pip install jax", name="jax")

from .functions import allreduce, fold, forward, pad, reverse
from .pair_sums import pairwise

__all__ = ["allreduce", "fold", "forward", "pad", "pairwise", "reverse"]
