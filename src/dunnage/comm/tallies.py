"""How many messages a group has posted. That tells a rank that is stuck from one that is slow."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

# A group's tags, as offsets from its first. Tag 0 belongs to the wire itself.
COLLECTIVE, HEADER, PAYLOAD, FAREWELL, TAGS = range(5)
# Pseudo-tags for waits that involve no message: for a stream's run, and for a step on a board.
STREAM, BOARD = TAGS, TAGS + 1


class Need(NamedTuple):
    """What a wait needs: the peer's match for this rank's `count`th send or receive with a tag."""

    peer: int
    tag: int
    sending: bool
    count: int  # type: ignore[assignment]


class Tally:
    def __init__(self) -> None:
        # By peer, tag, and whether they are sends.
        self.messages: defaultdict[tuple[int, int, bool], int] = defaultdict(int)
        # Each lane's words, by tag. The first word counts its steps, which under HEADER are
        # exchanges.
        self.lanes: dict[int, Sequence[int]] = {}
        self.peers: Sequence[int] = ()
        # The runs on streams that have been started, and those that a stream has to wait for.
        self.runs_begun = self.runs_awaited = 0
        self.has_plans = False

    def posted(self, peer: int, tag: int, sending: bool) -> int:
        if tag == STREAM:
            return self.runs_begun if sending else self.runs_awaited
        if tag in (BOARD, HEADER):
            return self.lanes.get(tag, [0])[0]
        return self.messages.get((peer, tag, sending), 0)

    def latest(self, peer: int, tag: int, sending: bool) -> Need:
        return Need(peer, tag, sending, self.posted(peer, tag, sending))
