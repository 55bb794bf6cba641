"""The LDGM class."""

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..files import whole_file
from ..layout import integer
from ..memory import (
    DeviceArray,
    Gpu,
    StreamLike,
    View,
    begin_write,
    libraries_of,
    parse_device,
    view_of,
)
from ..packing import Transfer, asarray, copy_bytes, in_place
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
        seed: deals out the checks. Both ends need the same.
        device: "cpu", or a GPU such as "cuda:0".

    Raises:
        TypeError, ValueError: for a number outside its range.

    >>> dn.fec.LDGM(64, 32).block_bytes(1000)
    1536
    """

    __module__ = "dunnage.fec"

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
            packet_bytes: the size of a packet, with up to 64 bytes of headers.
            device: as for the constructor.

        Raises:
            ValueError: if no one block of that size can.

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
        """The code that UltraGrid takes from its own table, which promises no rate of recovery."""
        frame_bytes = integer(frame_bytes, "frame_bytes", 0)
        packet_bytes = integer(packet_bytes, "packet_bytes", 1)
        chosen, nominal = ultragrid_choice(checked_loss(loss), frame_bytes, packet_bytes)
        if abs(nominal - frame_bytes) > 0.2 * frame_bytes:
            text = f"UltraGrid means this code for frames of {nominal:,} bytes, not {frame_bytes:,}"
            warnings.warn(text, stacklevel=2)
        return cls(*chosen, 1, device)

    @classmethod
    def read_matrix(cls, path: str | os.PathLike[str], device: str | None = None) -> Self:
        """The code in one of UltraGrid's matrix files. Only the file's name can give c and seed."""
        self, named = object.__new__(cls), _FILE_NAME.fullmatch(Path(path).name)
        self._device = None if device is None else parse_device(device).name
        self._matrix, self._recipe = read_matrix(Path(path)), None
        with suppress(ValueError):
            parameters = checked_parameters(*map(int, named.groups())) if named else None
            if parameters and generated(*parameters).file_bytes() == self._matrix.file_bytes():
                self._recipe = parameters[2:]
        return self

    def write_matrix(self, path: str | os.PathLike[str]) -> None:
        """Write UltraGrid's matrix file."""
        with whole_file(os.fsdecode(path)) as file:
            file.write(self._matrix.file_bytes())

    @property
    def k(self) -> int:
        return self._matrix.k

    @property
    def m(self) -> int:
        return self._matrix.m

    @property
    def c(self) -> int | None:
        return None if self._recipe is None else self._recipe[0]

    @property
    def seed(self) -> int | None:
        return None if self._recipe is None else self._recipe[1]

    @property
    def device(self) -> str | None:
        return self._device

    def symbol_bytes(self, frame_bytes: int) -> int:
        return self.block_bytes(frame_bytes) // (self.k + self.m)

    def block_bytes(self, frame_bytes: int) -> int:
        """The size of the block that holds a frame of this size."""
        nbytes = (self.k + self.m) * symbol_bytes(integer(frame_bytes, "frame_bytes", 0), self.k)
        if nbytes > MOST_BLOCK_BYTES:
            raise ValueError(
                f"a frame of {frame_bytes:,} bytes makes a block of {nbytes:,}, and the format's "
                f"limit is {MOST_BLOCK_BYTES:,}; cut the frame into several"
            )
        return nbytes

    def ultragrid_objections(self, frame_bytes: int = 0) -> list[str]:
        """Why UltraGrid could not take such frames in this code. If it could, the list is empty."""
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

    def encode(self, frame: object, out: Any = None, stream: StreamLike = None) -> Any:
        """The block of any selection's message: in `out`, or in new bytes on the frame's device.

        Args:
            frame: a selection on any device.
            out: a contiguous buffer of `block_bytes` bytes.
            stream: with it, encoding within one GPU does not block.

        Raises:
            ValueError: if `out` has another size, or the block would take 2 GiB.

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

    def decode(
        self, block: Any, received: Any = None, lost: Any = None, stream: StreamLike = None
    ) -> Any:
        """Repair a block in place, and return a view of its frame's bytes.

        Args:
            block: its lost bytes may hold anything. A read-only one is copied first.
            received: the (offset, length) intervals that arrived, in any order.
            lost: in place of those, a mask of the k + m symbols.
            stream: orders the work on a GPU. The call waits for it.

        Raises:
            Unrecoverable: if what arrived does not determine the frame. Nothing has been written.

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
        if type(block) not in (np.ndarray, DeviceArray):
            block = asarray(block, "cpu") if view.gpu is None else in_place(block)
        return block.reshape(-1).view(_BYTE)[LENGTH_BYTES : LENGTH_BYTES + length]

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
