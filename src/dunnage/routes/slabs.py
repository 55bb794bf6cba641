"""A route of any size, given as selections, which runs slab by slab through bounded buffers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from ..comm import Comm, Connections, Group, attached, chosen_transport
from ..memory import Gpu, View, is_interrupt, pass_interrupt
from ..packing import Transfer, put_bounded
from .running.engine import Cargo, Engine, Loaded, PeerError, Step

# Gives the selection for one turn. Two ranks list what passes between them in the same order.
Load = Callable[[], object]
# For each peer: what goes to it, and where its values land.
Loads = Mapping[int, tuple[Iterable[Load], Iterable[Load]]]
Ends = tuple[Transfer, Transfer]

# For less than this, mapping the other rank's memory is not worth while.
_SHARED_BYTES = 16 << 10
_MOST_SLABS = 256


class _Slab(Cargo):
    """One selection each way, or none, and any others of the same structure."""

    description = "copy of a slab"

    def __init__(self, peer: int, signature: int, ends: Ends, reusable: bool) -> None:
        source, target = ends
        self.sent, self.received = {peer: source.message.nbytes}, {peer: target.message.nbytes}
        self.gpu: Gpu | None = next((view.gpu for view in source.views or target.views), None)
        self.one_place, self.reusable = source.message.nbytes >= _SHARED_BYTES, reusable
        self.signature = signature
        # Those of the turn under way.
        self.ends: Sequence[Transfer] = ()

    def check_peer(self, peer: int, signature: int, nbytes: int) -> None:
        if signature != self.signature:
            raise PeerError(
                peer, f"the index written, or the array assigned, differs on rank {peer}"
            )
        super().check_peer(peer, signature, nbytes)

    def packer(self, payloads: list[View]) -> Step:
        return self._step(payloads[0], False)

    def unpackers(self, payloads: list[View]) -> list[Step]:
        return [self._step(payloads[0], True)]

    def _step(self, payload: View, unpacking: bool) -> Step:
        if not payload.shape[0]:
            return lambda *unused: None
        binding = self.ends[unpacking].relay(payload, unpacking=unpacking)

        def step(ends: Sequence[Transfer], *unused: object) -> None:
            if len(ends) > unpacking:
                binding.run_on([payload, *ends[unpacking].views], None)

        return step


Turn = tuple[_Slab, Ends]


class _PeerEngines:
    """An engine for each peer, whose buffers serve one array after another."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.connections = Connections(group, chosen_transport(group, None), self)
        self._engines: dict[int, Engine] = {}
        self._slabs: dict[object, _Slab] = {}

    def in_order(self, peers: Iterable[int]) -> list[int]:
        """Two ranks come to each other at the same step."""
        return sorted(peers, key=lambda peer: (peer + self.group.rank) % self.group.size)

    def turn(self, peer: int, make: Callable[[], Turn], errors: list[Exception]) -> None:
        """One slab each way. This adds to `errors`. After any, what comes is dropped."""
        if peer not in self._engines:
            self._engines[peer] = Engine(self.connections, [peer])
        engine, used = self._engines[peer], list[_Slab]()

        def load() -> Loaded:
            slab, ends = make()
            slab.ends = ends
            used.append(slab)
            return slab, ends[: 1 if errors else 2], (None, b"", None)

        try:
            engine.finish(engine.start(load, None, True))
        except Exception as error:
            if self.group.fault is not None or is_interrupt(error):
                raise
            errors.append(error)
        finally:
            # A slab that is remembered must keep no array alive.
            for slab in used:
                slab.ends = ()

    def loaded(self, peer: int, loads: Iterable[Load | None], signature: int = 0) -> Turn:
        source, target = (Transfer([each()] if each else [], "native") for each in loads)
        views = (*source.views, *target.views)
        places = [(v.gpu, v.address & 15, v.library, v.readonly) for v in views]
        key = (peer, signature, source.message, target.message, *places)
        if (slab := self._slabs.get(key)) is None:
            moves = source.message.moves + target.message.moves
            # Nor any index, which may be large.
            slab = _Slab(peer, signature, (source, target), not any(m.tables() for m in moves))
            if slab.reusable:
                put_bounded(self._slabs, key, slab, _MOST_SLABS)
        return slab, (source, target)


class Slabs:
    """All arrays on a communicator share one. A fault costs the array's group and the buffers."""

    def __init__(self) -> None:
        self._peer_engines: _PeerEngines | None = None

    @classmethod
    def of(cls, comm: Comm) -> "Slabs":
        return attached(comm, cls)

    def swap(self, group: Group, own: Callable[[], object], loads: Loads) -> None:
        """Do the `own` part, then meet each peer.

        This is collective, and must follow a `together`, after which the ranks agree on whether
        the buffers are sound.
        A failure is raised on all ranks, once every turn has been taken.
        """
        if self._peer_engines is None or not self._peer_engines.group.is_sound():
            with group.child("slabs") as fresh:
                self._peer_engines = _PeerEngines(fresh)
        engines, errors = self._peer_engines, list[Exception]()
        try:
            own()
        except Exception as error:
            pass_interrupt(error)
            errors.append(error)
        with engines.group:
            engines.group.within = group
            for peer in engines.in_order(loads):
                for ends in zip_longest(*loads[peer]):
                    engines.turn(peer, partial(engines.loaded, peer, ends), errors)
            engines.group.within = None
        with group.together():
            for failure in errors:
                if not isinstance(failure, PeerError):
                    raise failure


class PreparedCopy(NamedTuple):
    """A copy between ranks that has been worked out. It keeps its arrays' memory alive."""

    number: int
    slabs: list[tuple[int, Turn]]


class RepeatedCopies:
    """Copies into one array that take no collective step, through buffers of their own.

    Each write to that array starts with a word to all ranks that any of them involves, which says
    what is repeated, if anything.
    """

    def __init__(self) -> None:
        self._peer_engines: _PeerEngines | None = None
        self._peers: list[int] = []
        self._count = 0
        self._words: dict[tuple[int, int], Turn] = {}

    def prepare(self, group: Group, loads: Callable[[], Loads]) -> PreparedCopy:
        """This is collective."""
        if group.size == 1:
            return PreparedCopy(0, [])
        engines = self._peer_engines = self._peer_engines or _PeerEngines(
            group.child("assignments")
        )
        self._count += 1
        with group.together():
            listed = loads()
            slabs = [
                (peer, engines.loaded(peer, ends))
                for peer in engines.in_order(listed)
                for ends in zip_longest(*listed[peer])
            ]
        self._peers = engines.in_order({*self._peers, *listed})
        return PreparedCopy(self._count, slabs)

    def decline(self) -> None:
        """Say that this write repeats nothing. If a peer's does, raise PeerError."""
        self.run(PreparedCopy(0, []), tuple)

    def run(self, turns: PreparedCopy, own: Callable[[], object]) -> None:
        """A failure is raised here and on the peers, once every turn has been taken."""
        engines, errors = self._peer_engines, list[Exception]()
        if engines is None:
            own()
            return
        with engines.group:
            for peer in self._peers:
                engines.turn(peer, partial(self._word, engines, peer, turns.number), errors)
            differing = {error.rank for error in errors if isinstance(error, PeerError)}
            try:
                if not errors:
                    own()
            except Exception as error:
                pass_interrupt(error)
                errors.append(error)
            for peer, turn in turns.slabs:
                if peer not in differing:
                    engines.turn(peer, partial(tuple, turn), errors)  # type: ignore[arg-type]
        for failure in sorted(errors, key=lambda error: isinstance(error, PeerError)):
            raise failure

    def _word(self, engines: _PeerEngines, peer: int, number: int) -> Turn:
        if (peer, number) not in self._words:
            word = engines.loaded(peer, (None, None), number)
            put_bounded(self._words, (peer, number), word, _MOST_SLABS)
        return self._words[peer, number]

    def close(self, politely: bool) -> None:
        engines, self._peer_engines = self._peer_engines, None
        if engines is not None:
            engines.connections.close(politely=politely)
