"""Encoding and repairing a block. It may lie on one device and be computed on another."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernel import Processor, get_num_threads, host_kernel
from ..memory import (
    Gpu,
    StreamLike,
    View,
    bytes_in,
    device_view,
    empty,
    host_view,
    is_pinned,
    view_of,
    wait_for,
)
from ..packing import Transfer, copy_bytes
from . import gpu_xor
from .matrix import Matrix
from .solver import XorSchedule
from .xor import LENGTH_BYTES, encode_on_host, frame_payload, run_on_host, symbol_bytes

MOST_BLOCK_BYTES = (1 << 31) - 1

_ALIGNMENT = 128


def _aligned(address: int, nbytes: int) -> slice:
    start = -(address + LENGTH_BYTES) % _ALIGNMENT
    return slice(start, start + nbytes)


def new_block(nbytes: int, device: str) -> Any:
    """Room for a block, placed so that its payload is aligned."""
    whole = empty(nbytes + _ALIGNMENT, np.uint8, device)
    return whole[_aligned(view_of(whole).address, nbytes)]


def _scratch(nbytes: int, gpu: Gpu | None, beside: View) -> View:
    room = nbytes + _ALIGNMENT
    whole = host_view(room, [beside]) if gpu is None else device_view(room, gpu, may_wait=True)
    return bytes_in(whole, _aligned(whole.address, nbytes).start, nbytes)


def _pack(frame: Transfer, block: View, stream: StreamLike) -> None:
    length = frame.message.nbytes
    payload, source = bytes_in(block, LENGTH_BYTES, length), frame.views[0]
    if not (
        frame.message.layouts[0].dense
        and source.address + frame.message.bounds[0][0] == payload.address
    ):
        frame.pack_into(payload, 0, length, stream)


def encode_plain(matrix: Matrix, frame: object, out: object) -> bool:
    """A fast path for plain NumPy arrays that one thread will copy. Returns whether it applied.

    Encoding flushes the CPU's caches, so the general path's Python would take a sixth of the time.
    """
    if type(frame) is not np.ndarray or type(out) is not np.ndarray:
        return False
    length, size = frame.nbytes, symbol_bytes(frame.nbytes, matrix.k)
    if not (
        frame.dtype.kind in "biufc"
        and frame.dtype.isnative
        and frame.flags.c_contiguous
        and out.dtype.kind == "u"
        and out.flags.carray
        and out.nbytes == size * (matrix.k + matrix.m) <= MOST_BLOCK_BYTES
        and (length < 2 << 20 or get_num_threads() == 1)
    ):
        return False
    address = view_of(out).address
    ctypes.memmove(address + LENGTH_BYTES, view_of(frame).address, length)
    encode_on_host(matrix, address, size, length)
    return True


def encode(
    matrix: Matrix, frame: Transfer, block: View, gpu: Gpu | None, stream: StreamLike
) -> None:
    """Fill `block`, computing on `gpu` or on the host."""
    length, nbytes = frame.message.nbytes, block.shape[0]
    size = nbytes // (matrix.k + matrix.m)
    if gpu is not None and block.gpu is gpu and frame.views[0].gpu in (gpu, None):
        processor = Processor(gpu, [block, *frame.views], stream)
        _pack(frame, block, processor.stream)
        processor.run(gpu_xor.encoding(matrix, gpu, block.address, size, length), matrix)
        if stream is None:
            processor.wait()
        return
    wait_for([block, *frame.views], stream)
    work = block if block.gpu is gpu else _scratch(nbytes, gpu, block)
    if (
        gpu is not None
        and block.gpu is frame.views[0].gpu is None
        and not frame.meets(block, nbytes)
    ):
        # Copy only the parity back from the GPU. Meanwhile the CPU packs the payload itself.
        processor, parity = (
            Processor(gpu, [work, *frame.views], None),
            (matrix.k * size, matrix.m * size),
        )
        try:
            _pack(frame, work, processor.stream)
            processor.run(gpu_xor.encoding(matrix, gpu, work.address, size, length), matrix)
            copy_bytes(bytes_in(block, *parity), bytes_in(work, *parity), processor.stream)
            _pack(frame, block, None)
            host_kernel(frame_payload).run(1, block.address, length, matrix.k * size)
        finally:
            processor.wait()
        return
    _pack(frame, work, None)
    if gpu is None:
        encode_on_host(matrix, work.address, size, length)
    else:
        processor = Processor(gpu, [work], None)
        processor.run(gpu_xor.encoding(matrix, gpu, work.address, size, length), matrix)
        processor.wait()
    if work is not block:
        copy_bytes(block, work, None)


def repair(
    matrix: Matrix,
    schedule: XorSchedule,
    lost: NDArray[Any],
    block: View,
    gpu: Gpu | None,
    stream: StreamLike,
) -> int:
    """Restore the source symbols in place, and return the length that the block then states."""
    nbytes = block.shape[0]
    size, needed = nbytes // (matrix.k + matrix.m), bool(schedule.spans.size)
    if gpu is not None and block.gpu is gpu:
        processor = Processor(gpu, [block], stream)
        processor.refuse_capture("decode, which must wait for the frame's length")
        return _repair_on_gpu(schedule if needed else None, processor, block, size, None)
    if stream is not None or block.library is not None:
        wait_for([block], stream)
    work = block if block.gpu is gpu or not needed else _scratch(nbytes, gpu, block)
    if work.gpu is not None and block.gpu is None and is_pinned(*block.bounds(), work.gpu):
        pinned = (block.address, np.flatnonzero(lost[: matrix.k]))
        _repair_on_gpu(schedule, Processor(work.gpu, [work], None), work, size, pinned)
    elif needed:
        if work is not block:
            copy_bytes(work, block, None)
        if gpu is None:
            run_on_host(schedule, work.address, size)
        else:
            _repair_on_gpu(schedule, Processor(gpu, [work], None), work, size, None)
        if work is not block:
            copy_bytes(
                bytes_in(block, 0, matrix.k * size), bytes_in(work, 0, matrix.k * size), None
            )
    if block.gpu is not None:
        return _repair_on_gpu(None, Processor(block.gpu, [block], None), block, size, None)
    return ctypes.c_int32.from_address(block.address).value


def _repair_on_gpu(
    schedule: XorSchedule | None,
    processor: Processor,
    block: View,
    size: int,
    pinned: tuple[int, NDArray[Any]] | None,
) -> int:
    gpu = processor.gpu
    assert gpu is not None
    length = gpu.pinned_pool.take(LENGTH_BYTES)
    launches, tables = (
        ([], None)
        if schedule is None
        else gpu_xor.decoding(schedule, gpu, block.address, size, pinned)
    )
    launches.append(gpu.prepare_copy(length.address, block.address, LENGTH_BYTES))
    processor.run(launches, (tables, length))
    processor.wait()
    return ctypes.c_int32.from_address(length.address).value
