"""A rank's own copy: what it sends itself waits in one buffer between packing and unpacking."""

from ...memory import View
from .interface import TURNS, StreamTransport


class OwnCopy(StreamTransport):
    name = "own"

    def __init__(self, rank: int, buffer: View) -> None:
        self.outboxes = self.inboxes = {rank: [buffer] * TURNS}
