"""`with`, for the objects whose closing is collective."""

from types import TracebackType
from typing import Self

from ..memory import public


@public
class Closing:
    def _close(self, wait_for_peers: bool) -> None:
        """Without `wait_for_peers`, the other ranks may not be closing too."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(kind is None)
