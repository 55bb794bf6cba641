"""Running the transfers between parts. A part tells the owners once which bytes it needs."""

import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...comm import Group, Meeting, deliver, split
from ...kernel import BYTES_SENT, EXCHANGES, counters
from ...memory import Gpu, View
from ...packing import Cache
from ...routes import PreparedExchange, Runner, listed_exchange
from ..splitting import End, Parts, Strided, Transfer

# A large exchange goes in rounds, to bound its buffers. The sizes are without and with GPUs.
_ROUND_BYTES = (4 << 20, 64 << 20)
# A runner keeps its buffers, so fewer runners are cached for large exchanges than for small ones.
_SMALL_BYTES, _MOST_RUNNERS = 128 << 10, (256, 8)
_BYTE = np.dtype(np.uint8)

# A part and one of its bases.
Slot = tuple[int, int]


@contextmanager
def uncounted() -> Iterator[None]:
    """A profile counts the messages that carry arrays' values, and not the commands."""
    before = counters[EXCHANGES], counters[BYTES_SENT]
    yield
    counters[EXCHANGES], counters[BYTES_SENT] = before


class Peers:
    """The runners of one group. All ranks ask for the same ones in the same order."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._runners: tuple[dict[int, Runner], ...] = ({}, {})
        # In the process's cache, a plan's many exchanges could evict the plan itself.
        self.prepared = Cache(256)

    def runner(self, graph: int, large: bool, ranks: Sequence[int]) -> Runner:
        """`graph` is a hash of who exchanges with whom, which is the same on all ranks."""
        known = self._runners[large]
        if graph not in known:
            if len(known) >= _MOST_RUNNERS[large]:
                known.pop(next(iter(known))).close(False)
            with uncounted(), Meeting(self.group, "an exchange") as meeting:
                pass
            known[graph] = Runner("exchange", meeting.open(self.group), ranks)
        return known[graph]

    def tell(self, notes: Mapping[int, Any]) -> dict[int, Any]:
        """Send some ranks one value each, of any size.

        Returns the values received, in rank order.
        """
        texts = {rank: pickle.dumps(note, pickle.HIGHEST_PROTOCOL) for rank, note in notes.items()}
        words = {n: np.frombuffer(t + bytes(-len(t) % 8), np.int64) for n, t in texts.items()}
        return {n: pickle.loads(w.data) for n, w in split(*deliver(self.group, words)).items()}

    def agreed(
        self, asked: Mapping[int, Sequence[Transfer]], stages: Sequence[int], parts: Parts
    ) -> dict[int, "Exchange"]:
        """The exchange of each stage, from the transfers that this rank's parts ask for."""
        rank, notes = self.group.rank, defaultdict[int, list[Any]](list)
        for stage, transfers in asked.items():
            for transfer in transfers:
                others = {parts.rank_of(end.part) for end in transfer} - {rank}
                notes[others.pop() if others else rank].append((stage, transfer))
        own = [each for listed in notes.values() for each in listed]
        heard = self.tell({n: note for n, note in notes.items() if n != rank}) if stages else {}
        known = defaultdict[int, list[Transfer]](list)
        # Sorting by the rank that asked makes both ends list their transfers in the same order.
        for _, listed in sorted({**heard, rank: own}.items()):
            for stage, transfer in listed:
                known[stage].append(transfer)
        return dict(zip(stages, self.exchanges([known[n] for n in stages], parts), strict=True))

    def exchanges(self, transfers: Sequence[Sequence[Transfer]], parts: Parts) -> list["Exchange"]:
        """An exchange for each list, which has all transfers that begin or end on this rank."""
        exchanges = [Exchange(self, each, parts) for each in transfers]
        own = [(hash((self.group.rank, *each.ranks)), each.load) for each in exchanges]
        totals = self.group.reduce(own, _combined) if exchanges else []
        for exchange, total in zip(exchanges, totals, strict=True):
            exchange.graph, exchange.load = total
            exchange.rounds = max(1, -(-exchange.load // _ROUND_BYTES[parts.has_gpu]))
        return exchanges


def _combined(first: list[Any], second: list[Any]) -> list[Any]:
    return [(a[0] ^ b[0], max(a[1], b[1])) for a, b in zip(first, second, strict=True)]


class Exchange:
    """It runs on the buffers of its `slots`.

    `load` is the most bytes that any rank sends or receives.
    """

    graph: int
    rounds: int

    def __init__(self, peers: Peers, transfers: Sequence[Transfer], parts: Parts) -> None:
        self._peers, rank, slots = peers, peers.group.rank, dict[Slot, int]()
        # The ends now name ranks instead of parts, and slots instead of this rank's bases.
        self._transfers = tuple(
            tuple(
                End(n, slots.setdefault(end[:2], len(slots)) if n == rank else -1, end.region)
                for end in transfer
                for n in [parts.rank_of(end.part)]
            )
            for transfer in transfers
        )
        self.slots = list(slots)
        self.ranks = sorted({end.part for ends in self._transfers for end in ends} - {rank})
        loads = [0, 0]
        for source, target in self._transfers:
            if source.part != target.part or type(source.region) is not Strided:
                loads[target.part == rank] += source.region.nbytes
        self.load = max(loads)

    def bind(self, gpus: Sequence[Gpu | None], sizes: Sequence[int], shared: bool = True) -> None:
        """Set the slots' devices and sizes.

        If `shared`, equal exchanges can reuse its prepared moves.
        """
        self._places = list(zip(gpus, sizes, strict=True))
        self._on_host = not any(gpus)
        cache, key = self._peers.prepared, (self._transfers, *self._places, self.rounds)
        listed = any(type(ends[0].region) is not Strided for ends in self._transfers)
        self._prepared: list[PreparedExchange] = cache.recall(key) or [
            self._round(n) for n in range(self.rounds * bool(self._transfers))
        ]
        if shared and not listed:
            cache.remember(key, self._prepared, nbytes=4000 * len(self._transfers) * self.rounds)
        del self._transfers

    def _views(self, addresses: Sequence[int]) -> list[View]:
        places = zip(addresses, self._places, strict=True)
        return [View(None, at, (size,), (1,), _BYTE, False, gpu) for at, (gpu, size) in places]

    def _round(self, number: int) -> PreparedExchange:
        rank, direct = self._peers.group.rank, []
        sent, received = (defaultdict[int, list[Any]](list) for _ in range(2))
        for source, target in self._transfers:
            read, written = (end.region.share(number, self.rounds) for end in (source, target))
            if not read.nbytes:
                continue
            if source.part == target.part and type(read) is Strided:
                direct.append(read.move_to(written).between(source.base, target.base))  # type: ignore[arg-type]
                continue
            if source.part == rank:
                sent[target.part].append((source.base, read.layout()))
            if target.part == rank:
                received[source.part].append((target.base, written.layout()))
        views = self._views([0] * len(self.slots))
        return listed_exchange(views, [*self.ranks, rank], sent, received, direct)

    def run(self, addresses: bytes) -> None:
        """All ranks call this, but one with no transfers waits for nobody."""
        runner = self._peers.runner(self.graph, self.load > _SMALL_BYTES, self.ranks)
        views = [] if self._on_host else self._views(memoryview(addresses).cast("q"))
        for prepared in self._prepared:
            runner.run(tuple, (prepared, views, (None, addresses, views)))
