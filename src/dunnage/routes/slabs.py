"""A route of any size, given as selections, which runs slab by slab through bounded buffers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest

from ..comm import Comm, Connections, Group, attached, chosen_transport
from ..memory import Gpu, View
from ..packing import Transfer
from .running.engine import Cargo, Engine, Loaded, PeerError, Step

# Gives the selection for one turn. Two ranks list what passes between them in the same order.
Load = Callable[[], object]

# For less than this, mapping the other rank's memory is not worth while.
_SHARED_BYTES = 16 << 10
_MOST_SLABS = 256


class _Slab(Cargo):
    """One selection each way, or none, and any others of the same structure."""

    signature, description = 0, "copy of a slab"

    def __init__(self, peer: int, source: Transfer, target: Transfer, reusable: bool) -> None:
        self.sent, self.received = {peer: source.message.nbytes}, {peer: target.message.nbytes}
        self.gpu: Gpu | None = next((view.gpu for view in source.views or target.views), None)
        self.one_place, self.reusable = source.message.nbytes >= _SHARED_BYTES, reusable
        # Those of the turn under way.
        self.ends: list[Transfer] = []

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


class _Lanes:
    """An engine for each peer, whose buffers serve one array after another."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._connections = Connections(group, chosen_transport(group, None), self)
        self._engines: dict[int, Engine] = {}
        self._slabs: dict[object, _Slab] = {}

    def turn(self, peer: int, loads: Iterable[Load | None], keep: bool) -> None:
        """One slab each way. Without `keep`, what comes is dropped."""
        if peer not in self._engines:
            self._engines[peer] = Engine(self._connections, [peer])
        engine, ends = self._engines[peer], list[Transfer]()

        def load() -> Loaded:
            ends.extend(Transfer([each()] if each else [], "native") for each in loads)
            slab = self._slab(peer, *ends)
            slab.ends = ends
            return slab, tuple(ends[: 1 + keep]), (None, b"", None)

        try:
            engine.finish(engine.start(load, None, True))
        finally:
            # A slab that is remembered must keep no array alive.
            ends.clear()

    def _slab(self, peer: int, source: Transfer, target: Transfer) -> _Slab:
        views = (*source.views, *target.views)
        places = [(v.gpu, v.address & 15, v.library, v.readonly) for v in views]
        key = (peer, source.message, target.message, *places)
        if key not in self._slabs:
            moves = source.message.moves + target.message.moves
            # Nor any index, which may be large.
            slab = _Slab(peer, source, target, not any(t for m in moves for t in m.tables()))
            if not slab.reusable:
                return slab
            if len(self._slabs) >= _MOST_SLABS:
                self._slabs.clear()
            self._slabs[key] = slab
        return self._slabs[key]


class Slabs:
    """All arrays on a communicator share one. A fault costs the array's group and the buffers."""

    def __init__(self) -> None:
        self._lanes: _Lanes | None = None

    @classmethod
    def of(cls, comm: Comm) -> "Slabs":
        return attached(comm, cls)

    def swap(
        self,
        group: Group,
        own: Callable[[], object],
        loads: Mapping[int, tuple[Iterable[Load], Iterable[Load]]],
    ) -> None:
        """Do the `own` part, then meet each peer, with what goes to it and where its values land.

        This is collective, and must follow a `together`, after which the ranks agree on whether
        the buffers are sound.
        A failure is raised on all ranks, once every turn has been taken.
        """
        if self._lanes is None or not self._lanes.group.is_sound():
            with group.child("slabs") as fresh:
                self._lanes = _Lanes(fresh)
        lanes, errors = self._lanes, list[Exception]()
        try:
            own()
        except Exception as error:
            errors.append(error)
        with lanes.group:
            lanes.group.within = group
            # Two ranks come to each other at the same step.
            for peer in sorted(loads, key=lambda peer: (peer + group.rank) % group.size):
                for ends in zip_longest(*loads[peer]):
                    try:
                        lanes.turn(peer, ends, not errors)
                    except Exception as error:
                        if lanes.group.fault is not None:
                            raise
                        errors.append(error)
            lanes.group.within = None
        with group.together():
            for failure in errors:
                if not isinstance(failure, PeerError):
                    raise failure
