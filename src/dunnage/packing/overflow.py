"""The flags that a range check sets when a value is too large for external32."""

import numpy as np

from ..memory import Gpu, PooledLibrary, View, host_view

OVERFLOW = "a value is too large for external32, where a LONG has 32 bits and a character has 16"

# A range check is bound to this, before its plan has a flag.
PLACEHOLDER_FLAG = View(None, 0, (1,), (1,), np.dtype(np.uint8), library=PooledLibrary)


def new_flag(views: list[View], gpu: Gpu | None) -> View:
    """A zero byte on the host, which `gpu` and the views' GPUs can set."""
    flag = host_view(1, views, gpu)
    flag.as_numpy()[0] = 0
    return flag


class OverflowFlag:
    """A plan's flag, which range checks on a stream set for a later call to find."""

    view: View | None = None

    def get(self, views: list[View], gpu: Gpu | None) -> View:
        if self.view is None:
            fresh = new_flag(views, gpu)
            # As pooled memory, the flag is kept alive by any captured graph that sets it.
            fresh.library = PooledLibrary
            # Two threads that come here at once must end up with one flag.
            vars(self).setdefault("view", fresh)
        assert self.view is not None
        return self.view

    def check(self) -> None:
        if self.view is not None and self.view.as_numpy()[0]:
            error = OverflowError(
                f"{OVERFLOW}; a message packed on a stream by this plan is invalid"
            )
            self.view.as_numpy()[0] = 0
            raise error
