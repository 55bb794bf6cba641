"""An array's shards on all ranks, and the reads, writes and copies that span them."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from ..comm import Comm, Group, open_group
from ..layout import dtype_layout
from ..memory import Dtype, Gpu, rearranged
from ..packing import Binding, copy_parts
from ..routes import Slabs
from .keys import Key
from .moving import Part, copy_between, copy_within, selections
from .shards import Shard, free_shard, new_shard, whole_views
from .shares import Split

_ON_HOST = ("cpu", "pinned")

Pairs = list[tuple[Part, Part]]


class Ranks(NamedTuple):
    """An array's group, and its communicator's buffers. Given as `comm`, it is shared."""

    group: Group
    slabs: Slabs

    @classmethod
    def of(cls, comm: Comm, purpose: str = "ShardedArray") -> "Ranks":
        return comm if isinstance(comm, cls) else cls(open_group(comm, purpose), Slabs.of(comm))

    def __enter__(self) -> Self:
        self.group.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self.group.__exit__(*error)


class Spread:
    """The memory of a ShardedArray. Its methods are collective, unless they say otherwise."""

    def __init__(
        self,
        ranks: Ranks,
        shape: tuple[int, ...],
        dtype: Dtype,
        split: Split,
        halo: tuple[int, int],
    ) -> None:
        self.ranks, self.group = ranks, ranks.group
        self.shape, self.dtype, self.split, self.halo = shape, dtype, split, halo
        self.numbers = split.numbers(self.group.rank)
        self.on_gpu = any(device not in _ON_HOST for device in split.devices)
        # GPUs whose kernels were given the shards' addresses.
        self.told: set[Gpu] = set()
        self.shards: list[Shard] = []
        self._last_fill: tuple[Any, Binding | None] = (None, None)
        try:
            with self.group.together():
                for n in self.numbers:
                    place = (split.devices[n], split.edges[n], split.edges[n + 1])
                    self.shards.append(new_shard(*place, shape, dtype, split.axis, halo))
        except BaseException:
            self.free()
            raise

    def free(self) -> None:
        for shard in self.shards:
            free_shard(shard)

    def whole(self) -> Key:
        return Key.box([range(size) for size in self.shape])

    def _part(self, number: int, points: Sequence[Any]) -> Part:
        here = number in self.numbers
        array = self.shards[number - self.numbers.start].array if here else None
        return Part(self.split.owners[number], array, tuple(points))

    def _parts(self, key: Key) -> Iterator[tuple[int, Part, tuple[Any, ...]]]:
        """Each shard's part of what a key names, with its places in the key's plain shape."""
        axis, points = self.split.axis, list(key.points)
        places: list[Any] = [range(len(chosen)) for chosen in points]
        if all(places):
            for number, points[axis], places[axis] in key.shares(axis, self.split.edges):  # noqa: B020
                yield number, self._part(number, points), tuple(places)

    def _copy(self, own: Callable[[], object], pairs: Callable[[], Pairs], on_gpu: bool) -> None:
        if self.group.size == 1:
            own()
            return
        itemsize = dtype_layout(self.dtype, "native").nbytes
        copy_between(self.group, self.ranks.slabs, own, pairs(), itemsize, on_gpu)

    def read(self, key: Key | None, out: Any) -> None:
        """Fill `out`, of the key's shape. Each rank may ask for something else, or for nothing."""
        group = self.group
        keys = [key] * group.size
        if group.size > 1 and len(set(group.gather(key and key.digest()))) > 1:
            keys = group.gather(key)
        plain = None if key is None else rearranged(out, key.plain)
        own = [] if key is None else list(self._parts(key))
        pairs = [
            (Part(rank, plain, places), part)
            for rank, theirs in enumerate(keys)
            if theirs is not None
            for _, part, places in (own if theirs is key else self._parts(theirs))
            if group.rank in (rank, part.rank)
        ]
        self._copy(partial(copy_within, pairs, group.rank), lambda: pairs, self.on_gpu)

    def own_pairs(self, key: Key, source: Callable[[str, Part], Part]) -> list[tuple[Part, Part]]:
        """This rank's part of a write. `source` gets a device and the places wanted there."""
        return [
            (part, source(self.split.devices[number], Part(part.rank, None, places)))
            for number, part, places in self._parts(key)
            if number in self.numbers
        ]

    def write_own(self, whole: Any) -> None:
        """Take this rank's part of a whole array. This is not collective."""
        pairs = self.own_pairs(self.whole(), lambda device, part: part._replace(array=whole))
        copy_within(pairs, self.group.rank)

    def read_own(self, key: Key, out: np.ndarray[Any, Any]) -> None:
        """Read what lies on this rank alone. This is not collective."""
        rank, plain = self.group.rank, key.plain(out)
        copy_within(
            [(Part(rank, plain, places), part) for _, part, places in self._parts(key)], rank
        )

    def fill_from(self, other: "Spread") -> None:
        """Copy the intersections of the other's shards with ours."""
        rank, pairs = self.group.rank, partial(self._intersections, other)

        def own() -> None:
            dsts, srcs = whole_views(self.shards), whole_views(other.shards)
            source, binding = self._last_fill
            # Shards never move, so the same two arrays take the same binding.
            if binding is not None and source() is other:
                return binding.run_on(dsts + srcs, None)
            key = (rank, self.shape, *((s.dtype, s.split, s.halo) for s in (self, other)))
            binding = copy_parts(key, dsts, srcs, lambda: selections(pairs(), rank))
            self._last_fill = (weakref.ref(other), binding)

        self._copy(own, pairs, self.on_gpu or other.on_gpu)

    def _intersections(self, other: "Spread") -> list[tuple[Part, Part]]:
        axis, edges, rank = self.split.axis, self.split.edges, self.group.rank
        box = [range(size) for size in self.shape]
        pairs = []
        for number, owner in enumerate(self.split.owners):
            box[axis] = range(edges[number], edges[number + 1])
            for _, part, places in other._parts(Key.box(box)):
                if rank in (owner, part.rank):
                    pairs.append((self._part(number, places), part))
        return pairs
