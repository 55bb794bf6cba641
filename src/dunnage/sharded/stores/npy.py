"""Saving shards to one .npy file."""

import math
import os
from contextlib import ExitStack
from itertools import zip_longest

import numpy as np

from ...files import npy_dtype, npy_header, replacing
from ...memory import Dtype, to_stored
from ..copying.keys import Key
from ..copying.parts import Box, slabs
from ..storage import ShardStorage

_SLAB_BYTES = 16 << 20


def save(storage: ShardStorage, path: str | os.PathLike[str]) -> None:
    group, dtype = storage.group, npy_dtype(storage.dtype)
    with ExitStack() as on_first_rank:
        with group.together():
            storage.check_open()
            name, header = os.fsdecode(path), npy_header(storage.shape, to_stored(dtype))
        group.agree(path=name)
        with group.together():
            partial = None
            if group.rank == 0:
                file = on_first_rank.enter_context(replacing(name))
                file.write(header)
                file.flush()
                partial = file.name
        partial = group.gather(partial)[0]
        with ExitStack() as opened:
            with group.together():
                try:
                    descriptor = os.open(partial, os.O_WRONLY)
                except FileNotFoundError:
                    raise OSError(f"the folder of {name} is not shared by all ranks") from None
                opened.callback(os.close, descriptor)
            _write_values(storage, _Writer(descriptor, name, len(header), storage.shape, dtype))
        with group.together():
            on_first_rank.close()


class _Writer:
    def __init__(
        self, descriptor: int, name: str, start: int, shape: tuple[int, ...], dtype: Dtype
    ) -> None:
        self._descriptor, self._name, self._start = descriptor, name, start
        self._shape, self.dtype = shape, dtype
        # Zeros, so that the padding of records is the same in every file.
        count = min(math.prod(shape), _SLAB_BYTES // max(dtype.itemsize, 1) + 1)
        self._buffer = np.zeros(count, dtype)

    def buffer_for(self, box: Box) -> np.ndarray[tuple[int, ...], Dtype]:
        shape = tuple(map(len, box))
        return self._buffer[: math.prod(shape)].reshape(shape)

    def write(self, box: Box) -> None:
        """Write a slab, whose values have been put into `buffer_for(box)`."""
        first = int(np.ravel_multi_index([points.start for points in box], self._shape))
        offset = self._start + first * self.dtype.itemsize
        data = self.buffer_for(box).reshape(-1).view(np.uint8).data
        try:
            while data:
                done = os.pwrite(self._descriptor, data, offset)
                data, offset = data[done:], offset + done
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._name) from None

    def finish(self) -> None:
        os.fsync(self._descriptor)


def _write_values(storage: ShardStorage, writer: _Writer) -> None:
    group, itemsize = storage.group, writer.dtype.itemsize
    box = [range(size) for size in storage.shape]
    if storage.distribution.axes == (0,) or group.size == 1:
        box[0] = range(
            storage.distribution.box(storage.numbers[0])[0].start,
            storage.distribution.box(storage.numbers[-1])[0].stop,
        )
        with group.together():
            for slab in slabs(tuple(box), itemsize, _SLAB_BYTES):
                storage.read_own(Key.box(slab), writer.buffer_for(slab))
                writer.write(slab)
    else:
        # A rank's own values lie in short runs all over the file, so the ranks trade them first.
        share = -(-math.prod(storage.shape) * itemsize // group.size)
        everyone = slabs(tuple(box), itemsize, min(_SLAB_BYTES, share))
        for turn in zip_longest(*[everyone] * group.size):
            mine = turn[group.rank]
            storage.read(*(Key.box(mine), writer.buffer_for(mine)) if mine else (None, None))
            with group.together():
                if mine:
                    writer.write(mine)
    with group.together():
        writer.finish()
