"""An array's shards on all ranks, and the reads, writes and copies that span them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..comm import Group, Meeting
from ..layout import Distribution, array_layout, sets_meet
from ..memory import (
    Dtype,
    Gpu,
    View,
    begin_write,
    check_write,
    follow_libraries,
    forbid_resize,
    libraries_of,
    pass_interrupt,
    rearranged,
)
from ..packing import recall, remember
from ..routes import Operation, PeerError, Pieces, Redistribution, Runner, headers_only, load
from .copying.keys import Key
from .copying.parts import Part, copy_within
from .copying.slabs import COPY, between, pieces, run_slabs, to_readers
from .placing.placement import Placement
from .shards import Shard, free_shard, owned_values, padded_values, whole_views

_FILL_GHOSTS = Operation()
_MOST_SOURCES = 16


class ShardStorage:
    """The memory of a ShardedArray. Methods that copy are collective, unless they say otherwise."""

    def __init__(
        self,
        group: Group,
        dtype: Dtype,
        distribution: Distribution,
        shards: list[Shard],
        adopted: Sequence[View] = (),
    ) -> None:
        """`adopted` has the views of the shards, if those are the user's own arrays."""
        self.group, self.closed, self.shards = group, False, shards
        self.shape, self.dtype, self.distribution = distribution.shape, dtype, distribution
        self.numbers = distribution.numbers(group.rank)
        self._arrays = tuple(map(owned_values, shards))
        # GPUs whose kernels were given the shards' addresses.
        self.told: set[Gpu] = set()
        self.halo: Runner | None = None
        # For `a[...] = b`: one runner over the peers of all recent sources, and the slabs for each
        # source's distribution.
        self._copy_runner: Runner | None = None
        self._sources: dict[Distribution, list[Pieces]] = {}
        self._adopted, self._libraries = adopted, libraries_of(adopted)
        self._resize_guards = list(map(forbid_resize, adopted))

    def open_halo(self, meeting: Meeting, placement: Placement) -> None:
        def per_axis(values: Sequence[Any], other: object) -> tuple[Any, ...]:
            given = dict(zip(placement.axes, values, strict=True))
            return tuple(given.get(axis, other) for axis in range(len(self.shape)))

        settings = (per_axis(placement.periodic, False), per_axis(placement.halo, (0, 0)))
        key = (
            Redistribution,
            *(arguments := (self.group.rank, self.distribution, None, *settings)),
        )
        self._ghosts = recall(key) or remember(key, Redistribution(*arguments))
        self.halo = Runner("halo", meeting.open(self.group), self._ghosts.neighbours)

    def exchange_halos(self) -> None:
        if self.halo is not None:
            self.halo.run(
                load, self._ghosts, tuple(map(padded_values, self.shards)), 0, _FILL_GHOSTS
            )

    def check_open(self) -> None:
        """Raise if closed. Also wait for other code's GPU work that may be using the shards."""
        if self.closed:
            raise ValueError("this ShardedArray has been closed")
        # A kernel that has the table may be using any shard, on any stream.
        for gpu in self.told:
            gpu.synchronize(None)
        if self._adopted:
            if any(library.left_memory() for library in self._libraries):
                raise ValueError("an array that from_shards was given has been resized or moved")
            whole_views(self.shards)  # A DeviceArray that has been closed raises.
            follow_libraries(self._libraries, None)

    def check_writable(self) -> None:
        if self._adopted:
            if any(view.readonly for view in self._adopted):
                raise ValueError("an array that from_shards was given is read-only")
            check_write(self._libraries)

    def begin_write(self) -> None:
        begin_write(self._libraries)

    def close(self, wait_for_peers: bool) -> None:
        if self.closed:
            return
        self.closed, self._adopted, self._libraries, self._resize_guards = True, [], [], []
        self._arrays = ()
        try:
            for gpu in self.told:
                gpu.synchronize(None)
            for runner in filter(None, (self.halo, self._copy_runner)):
                runner.close(wait_for_peers and self.group.fault is None)
        finally:
            self._copy_runner = None
            for shard in self.shards:
                free_shard(shard)

    def whole(self) -> Key:
        return Key.box([range(size) for size in self.shape])

    def _own_parts(self, key: Key) -> Iterator[tuple[int, Part, tuple[Any, ...]]]:
        """For each local shard: the part that a key selects, and its places in the plain shape."""
        for number, points, places in pieces(self.distribution, key):
            if number in self.numbers:
                yield number, Part(self._arrays[number - self.numbers.start], points), places

    def own_pairs(self, key: Key, source: Callable[[str, Part], Part]) -> list[tuple[Part, Part]]:
        """This rank's part of a write. `source` gets a device and the places wanted there."""
        return [
            (part, source(self.distribution.devices[number], Part(None, places)))
            for number, part, places in self._own_parts(key)
        ]

    def write_own(self, whole: Any) -> None:
        """Fill this rank's shards from a whole array."""
        with self.group.together():
            copy_within(self.own_pairs(self.whole(), lambda _, part: part._replace(array=whole)))

    def read_own(self, key: Key, out: np.ndarray[Any, Any]) -> None:
        """Read what lies on this rank alone. This is not collective."""
        plain = rearranged(out, key.plain)
        copy_within([(Part(plain, places), part) for _, part, places in self._own_parts(key)])

    def read(self, key: Key | None, out: Any) -> None:
        """Fill `out`, of the key's shape. Each rank may ask for something else, or for nothing."""
        group = self.group
        with Meeting(group, "a read of a ShardedArray") as meeting:
            if key is not None:
                self.read_own(key, out)
            if group.size == 1:
                return
            meeting.offer = (key and key.digest(),)
        keys = [key] * group.size if len(set(meeting.offers)) == 1 else group.gather(key)
        with group.abandoning():
            name = (to_readers, group.rank, self.distribution, self.dtype.itemsize, *meeting.offers)
            slabs = recall(name) or to_readers(
                group.rank, self.distribution, keys, self.dtype.itemsize
            )
            if all(each.is_box() for each in keys if each):
                remember(name, slabs)
            targets = () if key is None else (rearranged(out, key.plain),)
        self._copy_once(meeting, slabs, self._arrays + targets)

    def _copy_once(self, meeting: Meeting, slabs: list[Pieces], arrays: tuple[Any, ...]) -> None:
        runner = Runner("copy", meeting.open(meeting.group), slabs[0].neighbours)
        try:
            run_slabs(meeting.group, runner, slabs, arrays)
        finally:
            runner.close(False)

    def _slabs_from(self, source: Distribution, peers: Sequence[int] = ()) -> list[Pieces]:
        return between(self.group.rank, source, self.distribution, self.dtype.itemsize, peers)

    def fill_from(self, other: "ShardStorage", meeting: Meeting) -> None:
        """Copy another array's values, once, after a meeting of its group."""
        self._copy_once(meeting, self._slabs_from(other.distribution), other._arrays + self._arrays)

    def repeat_copy(self, other: "ShardStorage") -> bool:
        """Copy with no collective step, if the copy is set up already and takes one slab."""
        slabs, runner = self._sources.get(other.distribution), self._copy_runner
        if slabs is None or runner is None or len(slabs) > 1:
            return False
        if self._libraries:
            self.begin_write()
        runner.links.set_salt(other.group.number + 1)
        runner.run(load, slabs[0], other._arrays + self._arrays, 0, COPY)
        return True

    def decline(self) -> None:
        """Start any write other than `repeat_copy`. This raises if a peer is in `repeat_copy`."""
        if (runner := self._copy_runner) is not None and runner.peers:
            runner.links.set_salt(0)
            runner.run(headers_only, len(runner.peers), "write")

    def check_apart(self, other: "ShardStorage") -> None:
        """Refuse overlapping arrays, where later slabs would read what earlier ones overwrote."""
        many = (self._adopted or other._adopted) and len(self._slabs_from(other.distribution)) > 1
        if many and sets_meet(_extents(self.shards), _extents(other.shards)):
            raise ValueError("between ranks, the two arrays must not share memory")

    def copy_from(self, other: "ShardStorage", meeting: Meeting) -> None:
        """Copy after a meeting of this array's group, and keep the buffers for the next time."""
        source, error = other.distribution, None
        if self._copy_runner is None or source not in self._sources:
            known = [*self._sources, source][-_MOST_SOURCES:]
            # Ranks that exchange no values still compare their calls: with all others on a single
            # node, and else with their neighbours in a ring.
            group = self.group
            ring = [(group.rank + step) % group.size for step in (-1, 1)]
            others = range(group.size) if group.board.size == group.size else ring
            traders = (self._slabs_from(each)[0].neighbours for each in known)
            peers = sorted(set(others).union(*traders) - {group.rank})
            self._sources = {each: self._slabs_from(each, peers) for each in known}
            if self._copy_runner is not None:
                self._copy_runner.close(False)
            self._copy_runner = Runner("copy", meeting.open(self.group), peers, _differs)
        try:
            self.begin_write()
        except Exception as failure:
            pass_interrupt(error := failure)
        arrays = other._arrays + self._arrays
        run_slabs(self.group, self._copy_runner, self._sources[source], arrays, error)


def _differs(peer: int, description: str) -> ValueError:
    return PeerError(peer, f"the index written, or the array assigned, differs on rank {peer}")


def _extents(shards: Sequence[Shard]) -> list[Any]:
    views = whole_views(shards)
    return [(array_layout(v.shape, v.strides, v.dtype, "native"), v.address) for v in views]
