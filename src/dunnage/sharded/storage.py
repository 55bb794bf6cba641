"""An array's shards on all ranks, and the reads, writes and copies that span them."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, cast

import numpy as np

from ..comm import Comm, Group, open_group
from ..layout import array_layout, dtype_layout, sets_meet
from ..memory import (
    Dtype,
    Gpu,
    View,
    begin_write,
    check_write,
    follow_libraries,
    forbid_resize,
    libraries_of,
    rearranged,
)
from ..packing import Binding, copy_parts
from ..routes import Loads, PreparedCopy, RepeatedCopies, Slabs
from .copying.keys import Key
from .copying.parts import Box, Part, copy_within, selections, slab_loads
from .geometry import box_of, overlaps, pieces, places_of
from .placing.placement import Placement
from .placing.shares import Split
from .shards import Shard, adopted_shard, free_shard, new_shard, owned_values, whole_views

_ON_HOST = ("cpu", "pinned")

Pairs = list[tuple[Part, Part]]


class ArrayGroup(NamedTuple):
    """An array's group, and its communicator's buffers."""

    group: Group
    slabs: Slabs

    @classmethod
    def of(cls, comm: Comm, purpose: str = "ShardedArray") -> "ArrayGroup":
        return comm if isinstance(comm, cls) else cls(open_group(comm, purpose), Slabs.of(comm))

    @property
    def comm(self) -> Comm:
        """What to pass as `comm` for another array to share these."""
        return cast(Comm, self)

    def __enter__(self) -> Self:
        self.group.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self.group.__exit__(*error)


class ShardStorage:
    """The memory of a ShardedArray. Methods that copy are collective, unless they say otherwise."""

    def __init__(
        self,
        ranks: ArrayGroup,
        shape: tuple[int, ...],
        dtype: Dtype,
        split: Split,
        placement: Placement,
        arrays: Sequence[Any] = (),
    ) -> None:
        """The shards are new, or else the user's `arrays`."""
        self.ranks, self.group, self.closed = ranks, ranks.group, False
        self.shape, self.dtype, self.split = shape, dtype, split
        widths = dict(zip(split.axes, placement.halo, strict=True))
        self.halo = tuple(widths.get(axis, (0, 0)) for axis in range(len(shape)))
        self.numbers = split.numbers(self.group.rank)
        self.on_gpu = any(device not in _ON_HOST for device in split.devices)
        # GPUs whose kernels were given the shards' addresses.
        self.told: set[Gpu] = set()
        self.shards: list[Shard] = []
        self.copies = RepeatedCopies()
        # The arrays that were assigned to this one, and those that it was assigned to.
        self._sources: weakref.WeakKeyDictionary[ShardStorage, _Copy] = weakref.WeakKeyDictionary()
        self._targets: weakref.WeakSet[ShardStorage] = weakref.WeakSet()
        self._adopted: list[View] = []
        places = places_of(shape, split, self.group.rank, placement.several)
        try:
            with self.group.together():
                for n, place in enumerate(places):
                    if arrays:
                        shard, view = adopted_shard(place, arrays[n])
                        self._adopted.append(view)
                    self.shards.append(shard if arrays else new_shard(place, dtype, self.halo))
        except BaseException:
            self.close(False)
            raise
        self._libraries = libraries_of(self._adopted)
        self._fixed = list(map(forbid_resize, self._adopted))

    def check_open(self) -> None:
        """Also wait for what may be using the shards behind our back."""
        if self.closed:
            raise ValueError("this ShardedArray has been closed")
        self.wait_for_kernels()
        if self._adopted:
            if any(library.left_memory() for library in self._libraries):
                raise ValueError("an array that from_shards was given has been resized or moved")
            whole_views(self.shards)  # A DeviceArray that has been closed raises.
            follow_libraries(self._libraries, None)

    def wait_for_kernels(self) -> None:
        """One that has the table may be using any shard, on any stream."""
        for gpu in self.told:
            gpu.synchronize(None)

    def check_writable(self) -> None:
        if any(view.readonly for view in self._adopted):
            raise ValueError("an array that from_shards was given is read-only")
        check_write(self._libraries)

    def begin_write(self) -> None:
        begin_write(self._libraries)

    def close(self, politely: bool) -> None:
        self.closed, self._adopted, self._libraries, self._fixed = True, [], [], []
        self._sources.clear()
        for target in self._targets:
            target._sources.pop(self, None)
        try:
            self.copies.close(politely and self.group.fault is None)
        finally:
            for shard in self.shards:
                free_shard(shard)

    def whole(self) -> Key:
        return Key.box([range(size) for size in self.shape])

    def box(self, number: int) -> Box:
        return box_of(self.shape, self.split, number)

    def _part(self, number: int, points: Sequence[Any]) -> Part:
        here = number in self.numbers
        array = owned_values(self.shards[number - self.numbers.start]) if here else None
        return Part(self.split.owners[number], array, tuple(points))

    def _parts(self, key: Key) -> Iterator[tuple[int, Part, tuple[Any, ...]]]:
        """Each shard's part of what a key names, with its places in the key's plain shape."""
        for number, points, places in pieces(self.split, key):
            yield number, self._part(number, points), places

    def _loads(self, pairs: Pairs, on_gpu: bool) -> Loads:
        return slab_loads(self.group, pairs, dtype_layout(self.dtype, "native").nbytes, on_gpu)

    def _copy(self, own: Callable[[], object], pairs: Callable[[], Pairs], on_gpu: bool) -> None:
        if self.group.size == 1:
            own()
        else:
            self.ranks.slabs.swap(self.group, own, self._loads(pairs(), on_gpu))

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
        """Take this rank's part of a whole array."""
        with self.group.together():
            pairs = self.own_pairs(self.whole(), lambda device, part: part._replace(array=whole))
            copy_within(pairs, self.group.rank)

    def read_own(self, key: Key, out: np.ndarray[Any, Any]) -> None:
        """Read what lies on this rank alone. This is not collective."""
        rank, plain = self.group.rank, key.plain(out)
        copy_within(
            [(Part(rank, plain, places), part) for _, part, places in self._parts(key)], rank
        )

    def fill_from(self, other: "ShardStorage") -> None:
        """Copy the intersections of the other's shards with ours, once."""
        own, pairs = partial(self._copy_own, other), partial(self._intersections, other)
        self._copy(own, pairs, self.on_gpu or other.on_gpu)

    def remember_copy(self, other: "ShardStorage") -> None:
        """Work out what `fill_from` does, for `repeat_copy`."""

        def loads() -> Loads:
            # Slabs would overwrite values that have yet to leave.
            adopted = self._adopted or other._adopted
            if adopted and sets_meet(_extents(self.shards), _extents(other.shards)):
                raise ValueError("between ranks, the two arrays must not share memory")
            return self._loads(self._intersections(other), self.on_gpu or other.on_gpu)

        self._sources[other] = _Copy(self.copies.prepare(self.group, loads))
        other._targets.add(self)

    def repeat_copy(self, other: "ShardStorage") -> bool:
        """False means that this copy is not remembered."""
        if (copy := self._sources.get(other)) is None:
            return False

        def own() -> None:
            self.begin_write()
            if copy.binding is None:
                copy.binding = self._copy_own(other)
            else:
                copy.binding.run_on(whole_views([*self.shards, *other.shards]), None)

        self.copies.run(copy.turns, own)
        return True

    def _copy_own(self, other: "ShardStorage") -> Binding | None:
        rank, dsts, srcs = self.group.rank, whole_views(self.shards), whole_views(other.shards)
        key = (rank, self.shape, *((s.dtype, s.split, s.halo) for s in (self, other)))
        return copy_parts(key, dsts, srcs, lambda: selections(self._intersections(other), rank))

    def _intersections(self, other: "ShardStorage") -> Pairs:
        return [
            (self._part(each.target, each.in_target), other._part(each.source, each.in_source))
            for each in overlaps(self.shape, self.split, other.split, self.group.rank)
        ]


class _Copy:
    def __init__(self, turns: PreparedCopy) -> None:
        self.turns = turns
        self.binding: Binding | None = None


def _extents(shards: Sequence[Shard]) -> list[Any]:
    views = whole_views(shards)
    return [(array_layout(v.shape, v.strides, v.dtype, "native"), v.address) for v in views]
