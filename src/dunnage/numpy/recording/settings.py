"""The default device for new arrays, and the size below which they stay with NumPy."""

from contextvars import ContextVar

from .tapes import Tape, tape_for

HOST = tape_for("cpu")
# While a function works on one block of a split array, new arrays go on that block's device.
block_tape: ContextVar[Tape] = ContextVar("block_tape")


class _Settings:
    __slots__ = ("default", "split_bytes")

    def __init__(self) -> None:
        self.default, self.split_bytes = HOST, 256 << 10

    @property
    def tape(self) -> Tape:
        return block_tape.get(self.default)


settings = _Settings()
