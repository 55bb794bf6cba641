"""A route of any size, given as selections, which runs slab by slab through bounded buffers."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import zip_longest
from typing import Any

from ..comm import Comm, Connections, Group, attached, chosen_transport
from ..memory import Gpu, View
from ..packing import Transfer
from .running.engine import Cargo, Engine, Loaded, PeerError, Step

# Gives the selection for one turn. Two ranks list what passes between them in the same order.
Load = Callable[[], object]

# For less than this, mapping the other rank's memory is not worth while.
_SHARED_BYTES = 16 << 10


class _Slab(Cargo):
    signature, description = 0, "copy of a slab"

    def __init__(self, peer: int, outgoing: Load | None, incoming: Load | None, keep: bool) -> None:
        """Without `keep`, what comes is dropped."""
        source, target = (Transfer([f()] if f else [], "native") for f in (outgoing, incoming))
        self._source, self._target, self._keep = source, target, keep
        self.sent, self.received = {peer: source.message.nbytes}, {peer: target.message.nbytes}
        self.gpu: Gpu | None = next((view.gpu for view in source.views or target.views), None)
        self.one_place = source.message.nbytes >= _SHARED_BYTES

    def packer(self, payloads: list[View]) -> Step:
        return partial(_relay, self._source, payloads[0], False)

    def unpackers(self, payloads: list[View]) -> list[Step]:
        return [partial(_relay, self._target, payloads[0], True)] if self._keep else []


def _relay(transfer: Transfer, payload: View, unpacking: bool, *unused: object) -> None:
    if payload.shape[0]:
        transfer.relay(payload, unpacking=unpacking)


class _Lanes:
    """An engine for each peer, whose buffers serve one array after another."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._connections = Connections(group, chosen_transport(group, None), self)
        self._engines: dict[int, Engine] = {}

    def to(self, peer: int) -> Engine:
        if peer not in self._engines:
            self._engines[peer] = Engine(self._connections, [peer])
        return self._engines[peer]


class Slabs:
    """All arrays on a communicator share one. A fault costs the array's group and the buffers."""

    def __init__(self) -> None:
        self._lanes: _Lanes | None = None

    @classmethod
    def of(cls, comm: Comm) -> "Slabs":
        return attached(comm, cls)

    def swap(
        self, group: Group, loads: Mapping[int, tuple[Iterable[Load], Iterable[Load]]]
    ) -> None:
        """Meet each peer in turn, with what goes to it and where its values land. Collective.

        A failure is raised on all ranks, once every turn has been taken.
        """
        lanes, errors = self._sound_lanes(group), list[Exception]()
        with lanes.group:
            lanes.group.within = group
            # Two ranks come to each other at the same step.
            for peer in sorted(loads, key=lambda peer: (peer + group.rank) % group.size):
                engine = lanes.to(peer)
                for ends in zip_longest(*loads[peer]):
                    load = partial(_loaded, peer, *ends, not errors)
                    try:
                        engine.finish(engine.start(load, None, True))
                    except Exception as error:
                        if lanes.group.fault is not None:
                            raise
                        errors.append(error)
            lanes.group.within = None
        with group.together():
            for failure in errors:
                if not isinstance(failure, PeerError):
                    raise failure

    def _sound_lanes(self, group: Group) -> _Lanes:
        lanes = self._lanes
        own = lanes.group.number if lanes and lanes.group.is_sound() else None
        numbers = group.reduce({own}, lambda a, b: a | b, "slabs")
        if lanes is None or numbers != {lanes.group.number}:
            with group.child("slabs") as fresh:
                self._lanes = lanes = _Lanes(fresh)
        return lanes


def _loaded(*arguments: Any) -> Loaded:
    return _Slab(*arguments), (), (None, b"", None)
