"""How many messages a group has posted. That tells a rank that is stuck from one that is slow."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

# A group's tags. The wire's own is the one before all groups'.
COLLECTIVE, HEADER, PAYLOAD, ANSWER, FAREWELL, PLAN_FAREWELL, TAGS = range(7)
# These stand for a tag where no message is awaited: but a stream's run, or a step on a board.
STREAM, BOARD = TAGS, TAGS + 1


class Need(NamedTuple):
    """What a wait lacks: the peer's side of this rank's `count`th send or receive under a tag."""

    peer: int
    tag: int
    sending: bool
    count: int  # type: ignore[assignment]


class Tally:
    def __init__(self) -> None:
        # By peer, tag, and whether they are sends.
        self.messages: defaultdict[tuple[int, int, bool], int] = defaultdict(int)
        # By peer. An exchange sends one header and receives one.
        self.headers: defaultdict[int, int] = defaultdict(int)
        # The runs on streams that have been started, and those that a stream has to wait for.
        self.runs_begun = self.runs_awaited = 0
        self.has_plans = False
        self.board_steps: Sequence[int] = [0]
        self.board_peers: set[int] = set()

    def posted(self, peer: int, tag: int, sending: bool) -> int:
        if tag == STREAM:
            return self.runs_begun if sending else self.runs_awaited
        if tag == BOARD:
            return self.board_steps[0]
        if tag == HEADER:
            return self.headers.get(peer, 0)
        return self.messages.get((peer, tag, sending), 0)

    def latest(self, peer: int, tag: int, sending: bool) -> Need:
        return Need(peer, tag, sending, self.posted(peer, tag, sending))

    def peers(self) -> set[int]:
        return {*self.headers, *self.board_peers}
