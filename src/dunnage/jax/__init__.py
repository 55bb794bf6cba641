"""Halos, routes and sums over pairs as JAX's own operations, with gradients."""

import importlib.util

from ..memory import publish, refusing

if importlib.util.find_spec("jax") is None:
    raise ImportError("dunnage.jax needs JAX 0.10 or later: pip install jax", name="jax")

__all__ = ["allreduce", "fold", "forward", "pad", "pairwise", "reverse"]

importlib.import_module("jax")
try:
    from .functions import allreduce, fold, forward, pad, reverse
    from .pair_sums import pairwise
except (ImportError, AttributeError) as error:
    globals().update(dict.fromkeys(__all__, refusing("jax", error)))
else:
    publish(__name__, traced=True)
