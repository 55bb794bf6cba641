"""The LDGM class."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from ..files import whole_file
from ..layout import integer
from ..memory import (
    Array,
    ArrayT,
    DeviceArray,
    Gpu,
    Ints,
    StreamLike,
    View,
    begin_write,
    libraries_of,
    parse_device,
    view_of,
)
from ..packing import Selectable, Transfer, asarray, copy_bytes, in_place
from . import blocks
from .arrivals import lost_symbols
from .blocks import MOST_BLOCK_BYTES
from .choosing import Link, checked_loss, choose
from .matrix import checked_parameters, generated, read_matrix
from .solver import solve
from .ultragrid import ULTRAGRID_ENTRIES, ULTRAGRID_LEAST, ULTRAGRID_SYMBOL_BYTES, ultragrid_choice
from .xor import LENGTH_BYTES, symbol_bytes

_BYTE = np.dtype(np.uint8)
_FILE_NAME = re.compile(r"ldgm_matrix-([0-9]+)-([0-9]+)-([0-9]+)-([0-9]+)\.bin")
# `for_loss` keeps its promise whether or not packet_bytes counts this much of headers.
_HEADERS = 64


class LDGM:
    """A code of k source symbols and m parity symbols, with c checks on each source symbol.

    It computes on `device`, or else where the data is. Several threads may use it at once.

    Args:
        k, m: from 2 to 8,191.
        c: from 2 to 63, and `m` at most.
        seed: from 1 to 2**31 - 2. It deals out the checks, so both ends need the same.
        device: "cpu", or a GPU such as "cuda:0".

    Raises:
        TypeError, ValueError: for a number outside its range, or an unknown device.
        DeviceError: if there is no such GPU.

    >>> dn.fec.LDGM(64, 32).block_bytes(1000)
    1536
    """

    def __init__(
        self, k: int = 512, m: int = 384, c: int = 5, seed: int = 1, device: str | None = None
    ) -> None:
        k, m, c, seed = checked_parameters(k, m, c, seed)
        self._device = None if device is None else parse_device(device).name
        self._matrix = generated(k, m, c, seed)
        self._recipe: tuple[int, int] | None = (c, seed)

    @classmethod
    def for_loss(
        cls, loss: float, frame_bytes: int, packet_bytes: int = 1400, *, device: str | None = None
    ) -> Self:
        """A code whose frames of this size survive random packet loss 99.9% of the time.

        Args:
            loss: the fraction of packets, up to 0.5.
            frame_bytes: the size of a frame.
            packet_bytes: the size of a packet, with up to 64 bytes of headers. 128 at least.
            device: as for the constructor.

        Raises:
            TypeError, ValueError: for a bad argument, or if no one block of that size can.

        >>> code = dn.fec.LDGM.for_loss(0.05, 1_000_000)
        >>> 0.05 < code.m / code.k < 0.2
        True
        """
        frame_bytes = integer(frame_bytes, "frame_bytes", 0)
        most = integer(packet_bytes, "packet_bytes", 2 * _HEADERS)
        code = cls(
            *choose(Link(checked_loss(loss)), frame_bytes, (most - _HEADERS, most), 1e-3), 1, device
        )
        code.block_bytes(frame_bytes)
        return code

    @classmethod
    def for_ultragrid(
        cls, loss: float, frame_bytes: int, packet_bytes: int = 1400, *, device: str | None = None
    ) -> Self:
        """The code that UltraGrid takes from its own table, which promises no rate of recovery.

        It warns if the code is meant for frames that differ in size by over a fifth.

        Args:
            loss: the fraction of packets, above 0 and up to 0.1.
            frame_bytes: the size of a frame. The table is for 144,000 to 217,000 bytes, and for
                4,147,200.
            packet_bytes: the size of a packet. From 5,250 on, only the large frames have codes.
            device: as for the constructor.

        Raises:
            TypeError, ValueError: for a bad argument, or if the table has nothing near it.

        >>> dn.fec.LDGM.for_ultragrid(0.05, 144_000)
        LDGM(k=1500, m=450, c=6, seed=1)
        """
        frame_bytes = integer(frame_bytes, "frame_bytes", 0)
        packet_bytes = integer(packet_bytes, "packet_bytes", 1)
        chosen, nominal = ultragrid_choice(checked_loss(loss), frame_bytes, packet_bytes)
        if abs(nominal - frame_bytes) > 0.2 * frame_bytes:
            text = f"UltraGrid means this code for frames of {nominal:,} bytes, not {frame_bytes:,}"
            warnings.warn(text, stacklevel=2)
        return cls(*chosen, 1, device)

    @classmethod
    def read_matrix(cls, path: str | os.PathLike[str], device: str | None = None) -> Self:
        """The code in one of UltraGrid's matrix files.

        Args:
            path: only a name like "ldgm_matrix-K-M-C-SEED.bin" can give `c` and `seed`. Without
                those the code cannot be pickled, nor given to a Sender.
            device: as for the constructor.

        Raises:
            ValueError: if the file is damaged, or is no matrix file.
            OSError: if it cannot be read.

        >>> dn.fec.LDGM(64, 64).write_matrix("matrix.bin")
        >>> dn.fec.LDGM.read_matrix("matrix.bin")
        LDGM(k=64, m=64, c=None, seed=None)
        """
        self, named = object.__new__(cls), _FILE_NAME.fullmatch(Path(path).name)
        self._device = None if device is None else parse_device(device).name
        self._matrix, self._recipe = read_matrix(Path(path)), None
        with suppress(ValueError):
            parameters = checked_parameters(*map(int, named.groups())) if named else None
            if parameters and generated(*parameters).file_bytes() == self._matrix.file_bytes():
                self._recipe = parameters[2:]
        return self

    def write_matrix(self, path: str | os.PathLike[str]) -> None:
        """Write UltraGrid's matrix file.

        Args:
            path: the file lacks `c` and `seed`, so UltraGrid has them in its name, as below.

        Raises:
            OSError: if it cannot be written. An older file stays as it was.

        >>> dn.fec.LDGM(64, 64, 5, 7).write_matrix("ldgm_matrix-64-64-5-7.bin")
        >>> dn.fec.LDGM.read_matrix("ldgm_matrix-64-64-5-7.bin").seed
        7
        """
        with whole_file(os.fsdecode(path)) as file:
            file.write(self._matrix.file_bytes())

    @property
    def k(self) -> int:
        """The number of source symbols."""
        return self._matrix.k

    @property
    def m(self) -> int:
        """The number of parity symbols."""
        return self._matrix.m

    @property
    def c(self) -> int | None:
        """The checks on each source symbol, or None if a matrix file's name did not say."""
        return None if self._recipe is None else self._recipe[0]

    @property
    def seed(self) -> int | None:
        """What dealt out the checks, or None if a matrix file's name did not say."""
        return None if self._recipe is None else self._recipe[1]

    @property
    def device(self) -> str | None:
        """Where it computes, or None for wherever the data is."""
        return self._device

    def symbol_bytes(self, frame_bytes: int) -> int:
        """The size of each of the k + m symbols, for a frame of this size. It is a multiple of 4.

        Raises:
            TypeError, ValueError: if `frame_bytes` is no size, or the block would take 2 GiB.

        >>> dn.fec.LDGM(64, 32).symbol_bytes(1000)
        16
        """
        return self.block_bytes(frame_bytes) // (self.k + self.m)

    def block_bytes(self, frame_bytes: int) -> int:
        """The size of the block that holds a frame of this size.

        Raises:
            TypeError, ValueError: if `frame_bytes` is no size, or the block would take 2 GiB.

        >>> dn.fec.LDGM(64, 32).block_bytes(1000)
        1536
        """
        nbytes = (self.k + self.m) * symbol_bytes(integer(frame_bytes, "frame_bytes", 0), self.k)
        if nbytes > MOST_BLOCK_BYTES:
            raise ValueError(
                f"a frame of {frame_bytes:,} bytes makes a block of {nbytes:,}, and the format's "
                f"limit is {MOST_BLOCK_BYTES:,}; cut the frame into several"
            )
        return nbytes

    def ultragrid_objections(self, frame_bytes: int = 0) -> list[str]:
        """Why UltraGrid could not take such frames in this code. If it could, the list is empty.

        Args:
            frame_bytes: the size of a frame. By default, only the code itself is judged.

        Raises:
            TypeError, ValueError: as for `block_bytes`.

        >>> dn.fec.LDGM(64, 32).ultragrid_objections()
        ['k and m must be at least 64']
        """
        size = self.symbol_bytes(frame_bytes)
        objections = {
            "a packet names its matrix by c and seed, which are unknown": self.c is None,
            "k and m must be at least 64": min(self.k, self.m) < ULTRAGRID_LEAST,
            "c times k may be 24,576 at most": (self.c or 0) * self.k > ULTRAGRID_ENTRIES,
            f"rows may have 128 entries, not {self._matrix.width}": self._matrix.width > 128,
            f"symbols may have 65,532 bytes, not {size:,}": size > ULTRAGRID_SYMBOL_BYTES,
        }
        return [text for text, holds in objections.items() if holds]

    def _gpu(self, data: View) -> Gpu | None:
        return data.gpu if self._device is None else parse_device(self._device).gpu

    @overload
    def encode(self, frame: Selectable, out: ArrayT, stream: StreamLike = ...) -> ArrayT: ...
    @overload
    def encode(
        self, frame: NDArray[Any] | bytes | bytearray, out: None = ..., stream: StreamLike = ...
    ) -> NDArray[np.uint8]: ...
    @overload
    def encode(self, frame: Selectable, out: None = ..., stream: StreamLike = ...) -> Any: ...
    def encode(self, frame: Selectable, out: Array | None = None, stream: StreamLike = None) -> Any:
        """The block of any selection's message: in `out`, or in new bytes on the frame's device.

        New bytes are a NumPy array of uint8, or on a GPU a DeviceArray.

        Args:
            frame: a selection on any device.
            out: a contiguous buffer of `block_bytes` bytes.
            stream: with it, encoding within one GPU does not block.

        Raises:
            TypeError, ValueError: if `out` has another size, has gaps or is read-only, or the
                block would take 2 GiB.

        >>> dn.fec.LDGM(8, 8, 3).encode(b"abc")[4:7].tobytes()
        b'abc'
        """
        if (
            stream is None
            and self._device is None
            and blocks.encode_plain(self._matrix, frame, out)
        ):
            return out
        source = Transfer([frame], "native")
        nbytes, gpu = self.block_bytes(source.message.nbytes), self._gpu(source.views[0])
        if out is None:
            home = source.views[0].gpu
            out = blocks.new_block(nbytes, home.name if home else "pinned" if gpu else "cpu")
        block = _as_bytes(out, "out")
        if block.shape[0] != nbytes:
            raise ValueError(
                f"out holds {block.shape[0]:,} bytes, but the block of a frame of "
                f"{source.message.nbytes:,} takes {nbytes:,}"
            )
        if block.readonly:
            raise ValueError("out is read-only")
        begin_write(libraries_of([block]))
        blocks.encode(self._matrix, source, block, gpu, stream)
        return out

    @overload
    def decode(
        self,
        block: NDArray[Any] | bytes | bytearray,
        received: Array | Iterable[Ints] | Mapping[int, int] | None = ...,
        lost: Array | Sequence[bool] | None = ...,
        stream: StreamLike = ...,
    ) -> NDArray[np.uint8]: ...
    @overload
    def decode(
        self,
        block: Array,
        received: Array | Iterable[Ints] | Mapping[int, int] | None = ...,
        lost: Array | Sequence[bool] | None = ...,
        stream: StreamLike = ...,
    ) -> Any: ...
    def decode(
        self,
        block: Array,
        received: Array | Iterable[Ints] | Mapping[int, int] | None = None,
        lost: Array | Sequence[bool] | None = None,
        stream: StreamLike = None,
    ) -> Any:
        """Repair a block in place, and return a view of its frame's bytes.

        The view is a NumPy array of uint8, or on a GPU a DeviceArray.

        Args:
            block: its lost bytes may hold anything. A read-only one is copied first.
            received: the (offset, length) intervals that arrived, in any order, or a mapping of
                offsets to lengths. A symbol counts only if all its bytes are among them.
            lost: in place of those, booleans that say which of the k + m symbols are lost.
            stream: orders the work on a GPU. The call waits for it.

        Raises:
            Unrecoverable: if what arrived does not determine the frame. Nothing has been written.
            TypeError: unless exactly one of `received` and `lost` is given.
            ValueError: if the block is not of this code, or those do not fit it.

        >>> block = (code := dn.fec.LDGM(8, 8, 3)).encode(b"abc")
        >>> block[:8] = 0
        >>> code.decode(block, received=[(8, len(block) - 8)]).tobytes()
        b'abc'
        """
        view, symbols = _as_bytes(block, "the block"), self.k + self.m
        nbytes, device = view.shape[0], view.gpu.name if view.gpu else "cpu"
        if not 0 < nbytes <= MOST_BLOCK_BYTES or nbytes % (4 * symbols):
            raise ValueError(
                f"the block holds {nbytes:,} bytes, but one of {self} holds a multiple of "
                f"{4 * symbols:,}, below 2 GiB"
            )
        mask = lost_symbols(received, lost, symbols, nbytes // symbols)
        with solve(self._matrix, mask) as schedule:
            if view.readonly:
                original, block = view, blocks.new_block(nbytes, device)
                view = view_of(block)
                copy_bytes(view, original, stream)
            begin_write(libraries_of([view]))
            length = blocks.repair(self._matrix, schedule, mask, view, self._gpu(view), stream)
        room = nbytes // symbols * self.k - LENGTH_BYTES
        if not 0 <= length <= room:
            raise ValueError(
                f"the block says that its frame has {length:,} bytes, but it has room for "
                f"{room:,}; it is damaged, or was made with another code"
            )
        array: Any = block
        if type(block) not in (np.ndarray, DeviceArray):
            array = asarray(block, "cpu") if view.gpu is None else in_place(block)
        return array.reshape(-1).view(_BYTE)[LENGTH_BYTES : LENGTH_BYTES + length]

    def __repr__(self) -> str:
        device = "" if self._device is None else f", device={self._device!r}"
        return f"LDGM(k={self.k}, m={self.m}, c={self.c}, seed={self.seed}{device})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._recipe is None:
            raise TypeError("a code that was read from a file cannot be pickled; pass its path")
        return type(self), (self.k, self.m, *self._recipe, self._device)


def _as_bytes(array: object, name: str) -> View:
    view = view_of(array)
    nbytes = view.contiguous_bytes()
    if nbytes is None:
        raise ValueError(f"{name} must be contiguous, but has the strides {view.strides}")
    if view.dtype.hasobject or view.dtype.kind == "T":
        raise TypeError(f"{name} must hold bytes or numbers, not {view.dtype}")
    place = (view.address, (nbytes,), (1,), _BYTE)
    return View(view.array, *place, view.readonly, view.gpu, view.library, view.keep)
