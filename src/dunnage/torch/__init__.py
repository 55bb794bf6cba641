"""Halos, routes and sums over pairs as PyTorch's own operations, with gradients."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ImportError("dunnage.torch needs PyTorch 2.11 or later: pip install torch", name="torch")

from .functions import allreduce, fold, forward, pad, reverse
from .pair_sums import pairwise

__all__ = ["allreduce", "fold", "forward", "pad", "pairwise", "reverse"]
