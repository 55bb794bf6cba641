"""Halos, routes and sums over pairs as PyTorch's own operations, with gradients."""

import importlib.util

from ..memory import publish, refusing

if importlib.util.find_spec("torch") is None:
    raise ImportError("dunnage.torch needs PyTorch 2.11 or later: pip install torch", name="torch")

__all__ = ["allreduce", "fold", "forward", "pad", "pairwise", "reverse"]

importlib.import_module("torch")
try:
    from .functions import allreduce, fold, forward, pad, reverse
    from .pair_sums import pairwise
except (ImportError, AttributeError) as error:
    globals().update(dict.fromkeys(__all__, refusing("torch", error)))
else:
    publish(__name__, traced=True)
