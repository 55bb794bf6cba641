"""A channel: one object's own tags on a wire, so that its faults affect no other object."""

import math
import os
import pickle
import struct
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Self

from ..kernel import BYTES_SENT, EXCHANGES, counters
from ..memory import View, is_interrupt, view_of
from . import notices, orphan_requests
from .deadlocks import OutOfStepError, Wait
from .lanes import STEP, WAITING, Lane
from .nodes import Node
from .tallies import COLLECTIVE, HEADER, STREAM, Need, Tally
from .waiting import poll
from .wires import FORKED, Fault, Request, Wire, all_wires

# A message of `swap` starts with the pickled value's length and the step's name. Whatever exceeds
# _FIRST_MESSAGE_BYTES follows in a second message.
_PREFIX = struct.Struct("=Q16s")
_FIRST_MESSAGE_BYTES = 1024
_LONGEST_CAUSE = 2500

# Abandoned channels are kept alive, since their requests may still use their buffers.
_abandoned: list["Channel"] = []
_channels: weakref.WeakSet["Channel"] = weakref.WeakSet()


class Channel:
    """An object's ranks. Each public call runs `with` the channel, so that Ctrl-C abandons it.

    A single rank has no wire, and is never abandoned.
    """

    def __init__(self, wire: Wire | None, number: int = 0, node: Node | None = None) -> None:
        self.wire, self.number, self.node = wire, number, node
        self.rank, self.size = (wire.rank, wire.size) if wire else (0, 1)
        self.tag = wire.first_tag(number) if wire else 0
        # The parent group's number and a count of its collective steps. A fault in the parent up to
        # that step breaks this channel too.
        self.parent = (number, 0)
        self.lane_numbers: dict[int, int] = {}
        self._lanes: dict[int, Lane] = {}
        self.fault: BaseException | None = None
        # How many collective steps this rank has finished.
        self.steps = 0
        # Whether even an ordinary error abandons it, because some waiting ranks would not hear of
        # the error.
        self.abort_on_any_error = False
        self.on_fault: list[Callable[[], object]] = []
        # Each raises if a transport has failed in such a way that a wait would never end.
        self.probes: list[Callable[[], object]] = []
        # For each request under way: its buffer, itself, and what it needs of the peer.
        self._posted: list[list[Any]] = []
        self.tally = wire.claim(number) if wire else Tally()
        if wire:
            _channels.add(self)

    def __del__(self) -> None:
        """The garbage collector may run at any time, so this only records what is to be freed."""
        if self.wire is not None:
            self.wire.release(self.number)
        if self.node is not None:
            self.node.left.extend(self.lane_numbers.values())

    def lane(self, tag: int) -> Lane:
        """The lane for exchanges if `tag` is HEADER, or for collective steps if it is BOARD."""
        if (lane := self._lanes.get(tag)) is None:
            lane = self._lanes[tag] = Lane(self.node, self.lane_numbers.get(tag), self.number, tag)
            lane.note_group_steps(self.steps)
            self.tally.lanes[tag] = lane.words
        return lane

    def leave_lane(self, tag: int) -> None:
        self._lanes.pop(tag, None)
        if self.node is not None and tag in self.lane_numbers:
            self.node.left.append(self.lane_numbers.pop(tag))

    def _count_step(self) -> None:
        self.steps += 1
        for lane in self._lanes.values():
            lane.note_group_steps(self.steps)

    def __enter__(self) -> Self:
        if self.fault is not None:
            self.check()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            self.note(error)

    def note(self, error: BaseException) -> None:
        """Abandon the channel if this error leaves the ranks out of step.

        An ordinary error does not, since it is raised on all ranks that it concerns.
        """
        if self.abort_on_any_error or getattr(error, "out_of_step", False) or is_interrupt(error):
            self.abandon(error)

    def abandon(self, cause: BaseException, *, tell: bool = True) -> None:
        """Break this channel on all ranks, so that none keeps waiting or reads a stale message."""
        if self.wire is None:
            return
        vars(cause)["out_of_step"] = True
        if self.wire.closed:
            self.fault = self.fault or RuntimeError(cause)
            return
        first = self.fault is None
        if first:
            _abandoned.append(self)
            # Keep a copy, since the error's traceback would keep its frames alive.
            self.fault = (
                type(cause)(*cause.args) if type(cause) in _COPYABLE_ERRORS else RuntimeError(cause)
            )
            for lane in map(self.lane, list(self.lane_numbers)):
                lane.give_up(self.steps)
        if tell and self._known_fault(self.number, self.steps) is None:
            fault = Fault(self.rank, self.steps, getattr(cause, "stuck", "")[:_LONGEST_CAUSE])
            notices.tell_fault(self.wire, self.number, fault)
        for action in self.on_fault if first else ():
            action()

    def abandoning(self) -> "_Abandoning":
        """For work in which any error leaves the ranks out of step."""
        return _Abandoning(self)

    def is_sound(self) -> bool:
        return self.fault is None and (self.wire is None or self.number not in self.wire.abandoned)

    def _known_fault(self, number: int, steps: int) -> Fault | None:
        """A group's known fault, unless its rank had finished more than `steps` collective steps.

        Such a rank has already done its part in the current step, so it cannot hold that up.
        """
        fault = self.wire.abandoned.get(number) if self.wire else None
        return fault if fault and fault.steps <= steps else None

    def check(self) -> None:
        """Raise if any rank is known to have given this channel up."""
        wire = self.wire
        if wire is None:
            return
        if wire.forked:
            raise ValueError(FORKED)
        stuck = ""
        if self.fault is None:
            # Polling drives MPI's progress, so a notice may show only at the second try.
            if wire.noticed() or wire.noticed():
                notices.read(wire)
            if not wire.abandoned:
                return
            if (
                heard := self._known_fault(self.number, self.steps)
                or self._known_fault(*self.parent)
            ) is None:
                return
            stuck, rank = heard.cause, heard.rank
            usual = f"a call failed, was interrupted or timed out on rank {rank}"
            self.abandon(OutOfStepError(stuck or usual))
        assert self.fault is not None
        self.abandon(self.fault)
        cause = str(self.fault) if isinstance(self.fault, Exception) else "a call was interrupted"
        kind = TimeoutError if isinstance(self.fault, TimeoutError) else OutOfStepError
        error = kind(f"this object's ranks are out of step, so make a new one: {cause}")
        vars(error)["stuck"] = stuck
        self.abandon(error)
        raise error

    def _probe(self) -> None:
        self.check()
        for probe in self.probes:
            probe()

    def poll(
        self,
        done: Callable[[], object],
        late: Callable[[], Iterable[int]],
        patience: float = math.inf,
        needs: Callable[[], list[Need]] = list,
    ) -> bool:
        """Wait until `done`, and abandon the channel on any error.

        `needs` lists what the peers still owe. With it, a wait that can never end raises.
        """
        wait: Wait | None = None

        def look(waited: float) -> None:
            nonlocal wait
            if self.wire is not None and patience == math.inf:
                wait = wait or Wait(self.wire, self.number, self.steps, needs)
                wait.look(waited)

        try:
            return poll(
                done, late, self._probe, patience, look, bool(self.node and self.node.crowded)
            )
        except BaseException as error:
            self.abandon(error)
            if wait and (cause := getattr(error, "stuck", "")):
                wait.release_others(cause[:_LONGEST_CAUSE])
            raise

    def finish_step(
        self, lane: Lane, step: Callable[[bytes], Any], again: bytes, outcome: Any
    ) -> Any:
        """Call `step(again)`, a lane's compiled code, until the outcome is no longer WAITING."""

        def moved() -> bool:
            nonlocal outcome
            lane.map_more()
            outcome = step(again)
            return outcome != WAITING or lane.words[STEP] != number

        def needs() -> list[Need]:
            assert self.wire is not None
            for rank in filter(lane.is_dead, late := lane.late()):
                self.wire.ended_ranks.setdefault(rank, {})
            return [Need(rank, lane.tag, False, number) for rank in late]

        # One step at a time, so that a long call is not taken for a long wait.
        while outcome == WAITING:
            number = lane.words[STEP]
            self.poll(moved, lane.late, needs=needs)
        return outcome

    def trade(self, sent: Sequence[tuple[int, View]], received: Sequence[tuple[int, View]]) -> None:
        """Exchange messages whose sizes both sides know. Each is given as a peer and a buffer."""
        work = [
            (buffer, peer, COLLECTIVE, sending)
            for sending, parts in ((False, received), (True, sent))
            for peer, buffer in parts
            if buffer.shape[0]
        ]
        if work:
            counters[EXCHANGES] += 1
            counters[BYTES_SENT] += sum(buffer.shape[0] for _, buffer in sent)
            self.wait([self.post(*each) for each in work], [peer for _, peer, _, _ in work])

    def wait_for_stream(self, done: Callable[[], object], peers: Sequence[int]) -> None:
        """Wait on the host for runs that a stream has been given."""
        self.poll(done, lambda: peers, needs=partial(self.stream_needs, peers))

    def stream_needs(self, peers: Sequence[int]) -> list[Need]:
        return [self.tally.latest(peer, STREAM, False) for peer in peers]

    def wait(
        self,
        requests: Sequence[Request],
        peers: Sequence[int],
        patience: float = math.inf,
        tag: int = HEADER,
    ) -> bool:
        """Wait for requests, each with its peer. Gives False once `patience` has run out.

        Requests that did not come from `post` are taken to be the latest sends under `tag`.
        """
        done = self._wait(requests, peers, patience, tag)
        self._posted.clear()
        return done

    def _wait(
        self,
        requests: Sequence[Request],
        peers: Sequence[int],
        patience: float = math.inf,
        tag: int = HEADER,
    ) -> bool:
        wire = self.wire
        assert wire is not None
        finished = wire.finished
        try:
            for _ in range(wire.spins):
                if finished(requests):
                    return True
        except BaseException as error:
            self.abandon(error)
            raise

        def needs() -> list[Need]:
            posted = {id(request): need for _, request, need in self._posted}
            late = (pair for pair in zip(peers, requests, strict=True) if not wire.ended(pair[1]))
            return [*{posted.get(id(r)) or self.tally.latest(peer, tag, True) for peer, r in late}]

        def late() -> list[int]:
            return [need.peer for need in needs()]

        return self.poll(partial(finished, requests), late, patience, needs)

    def post(self, buffer: View | bytearray, peer: int, tag: int, sending: bool) -> Request:
        """Start a send or a receive. The next `wait` must include its request."""
        assert self.wire is not None
        messages, key = self.tally.messages, (peer, tag, sending)
        messages[key] += 1
        self._posted.append(entry := [buffer, None, Need(*key, messages[key])])
        entry[1] = (self.wire.send if sending else self.wire.receive)(buffer, peer, self.tag + tag)
        return entry[1]

    def swap(self, step: bytes, outgoing: dict[int, Any], sources: Sequence[int]) -> list[Any]:
        """Send some ranks a value each, and get those of others. All must be in the same step."""
        with self, self.abandoning():
            return self._swap(step, outgoing, sources)

    def _swap(self, step: bytes, outgoing: dict[int, Any], sources: Sequence[int]) -> list[Any]:
        assert self.wire is not None
        post, inboxes, firsts, rests = self.post, [], [], []
        for peer, value in outgoing.items():
            text = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
            whole = bytearray(_PREFIX.pack(len(text), step) + text)
            counters[BYTES_SENT] += len(text)
            firsts.append(post(whole[:_FIRST_MESSAGE_BYTES], peer, COLLECTIVE, True))
            if len(whole) > _FIRST_MESSAGE_BYTES:
                rests.append(
                    (post(view_of(whole[_FIRST_MESSAGE_BYTES:]), peer, COLLECTIVE, True), peer)
                )
        for peer in sources:
            inboxes.append([bytearray(_FIRST_MESSAGE_BYTES)])
            firsts.append(post(inboxes[-1][0], peer, COLLECTIVE, False))
        counters[EXCHANGES] += 1
        self._wait(firsts, [*outgoing, *sources])
        for peer, parts in zip(sources, inboxes, strict=True):
            length, theirs = _PREFIX.unpack_from(parts[0])
            if theirs.rstrip(b"\0") != step:
                raise OutOfStepError(f"rank {peer} is in another call than rank {self.rank}")
            if _PREFIX.size + length > _FIRST_MESSAGE_BYTES:
                parts.append(bytearray(_PREFIX.size + length - _FIRST_MESSAGE_BYTES))
                rests.append((post(view_of(parts[1]), peer, COLLECTIVE, False), peer))
        if rests:
            self._wait([request for request, _ in rests], [peer for _, peer in rests])
        self._posted.clear()
        return [pickle.loads(b"".join(parts)[_PREFIX.size :]) for parts in inboxes]


_COPYABLE_ERRORS = (KeyboardInterrupt, SystemExit, TimeoutError, ConnectionError, OutOfStepError)


def give_up_abandoned() -> None:
    orphan_requests.keep_for_good(_abandoned)
    for channel in _abandoned:
        assert channel.wire is not None
        while channel._posted:
            buffer, request, need = channel._posted.pop()
            orphan_requests.keep_for_good(buffer)
            if request is not None:
                channel.wire.give_up(request, not need.sending)


def _disable_after_fork() -> None:
    """A forked child shares its parent's sockets and shared memory, and must not use them."""
    for wire in all_wires():
        wire.closed = wire.forked = True
    for channel in _channels:
        channel.fault = ValueError(FORKED)
    _abandoned.clear()


os.register_at_fork(after_in_child=_disable_after_fork)


class _Abandoning:
    """A class, since a generator's `with` takes several times as long."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._channel.abandon(error)
