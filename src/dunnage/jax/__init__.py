"""Halos and routes as JAX's own operations, with gradients. Each process is one rank."""

import importlib.util

if importlib.util.find_spec("jax") is None:
    raise ImportError("dunnage.jax needs JAX 0.10 or later: pip install jax", name="jax")

from .functions import fold, forward, pad, reverse

__all__ = ["fold", "forward", "pad", "reverse"]
