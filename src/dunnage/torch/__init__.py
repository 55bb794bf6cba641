"""Split tensors; and halos, routes and sums over pairs as operations with gradients."""

import importlib.util
import sys

from ..memory import publish, refusing

if importlib.util.find_spec("torch") is None:
    raise ImportError("dunnage.torch needs PyTorch 2.11 or later: pip install torch", name="torch")

__all__ = [
    "SplitTensor",
    "allreduce",
    "fold",
    "forward",
    "pad",
    "pairwise",
    "register_rule",
    "replicate",
    "reverse",
    "split",
]

importlib.import_module("torch")
try:
    from .functions import allreduce, fold, forward, pad, reverse
    from .pair_sums import pairwise
    from .splitting.functions import register_rule, replicate, split
    from .splitting.tensors import SplitTensor
except (ImportError, AttributeError) as error:
    globals().update(dict.fromkeys(__all__, refusing("torch", error)))
else:
    publish(__name__, traced=True)
    # opt_einsum and autoray choose a tensor's library by the first word of this name.
    SplitTensor.__module__ = "torch.dunnage"
    sys.modules["torch.dunnage"] = vars(sys.modules["torch"])["dunnage"] = sys.modules[__name__]
