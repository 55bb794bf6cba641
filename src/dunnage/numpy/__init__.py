"""NumPy's API, fused, on every core, GPU and rank: `import dunnage.numpy as np`."""

import sys
from typing import TYPE_CHECKING, Any

import numpy

from .namespace.attributes import Block
from .namespace.files import store
from .namespace.methods import complete_array_type
from .namespace.modules import Submodules, mirror
from .ranks.devices import configure, configure_from_environment
from .recording.arrays import ndarray
from .recording.tapes import synchronize

__all__ = ["configure", "ndarray", "store", "synchronize"]

for _each in (Block, configure, ndarray, store, synchronize):
    _each.__module__ = __name__
__all__ += [name for name in numpy.__all__ if name != "ndarray"]
complete_array_type()
mirror(sys.modules[__name__], numpy)
sys.meta_path.append(Submodules)
configure_from_environment()

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
