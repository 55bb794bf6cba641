"""Random arrays and views, their twins on other devices, and NumPy's answers about them."""

import ctypes
import math
import mmap

import numpy as np
from hypothesis import strategies as st

import dunnage as dn
from dunnage.memory import LEGACY_STREAM, View, view_of, wrap

PADDED = np.dtype([("id", "i4"), ("x", "f8", 3), ("flag", "u1")], align=True)
NESTED = np.dtype([("a", ">i2"), ("inner", PADDED, 2), ("z", ">c8"), ("s", "S3")], align=True)
WIDE = np.dtype([("tag", "u1"), ("values", ">f4", 70), ("t", "M8[s]")], align=True)
BACKWARDS = np.dtype({"names": ["b", "a"], "formats": ["<u4", ">u2"], "offsets": [8, 1]})
PLAIN = ["u1", "i2", "f2", "i4", "f4", "f8", "u8", "c8", "c16", ">i2", ">f4", ">f8", ">c16"]
ODD = ["S5", "V7", "m8[ns]", PADDED, NESTED, WIDE, BACKWARDS, "u1,>f8"]

dtypes = st.one_of(st.sampled_from(PLAIN), st.sampled_from(ODD)).map(np.dtype)


def random_bytes(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count, np.uint8)


def random_array(shape, dtype="f8", seed=0):
    dtype = np.dtype(dtype)
    return random_bytes(int(np.prod(shape)) * dtype.itemsize, seed).view(dtype).reshape(shape)


def message_type(dtype, order):
    if dtype.names:
        return np.dtype([(name, message_type(dtype[name], order)) for name in dtype.names])
    if dtype.subdtype:
        return np.dtype((message_type(dtype.base, order), dtype.shape))
    return dtype.newbyteorder(order)


def expected_message(*arrays, datarep="native"):
    order = "=" if datarep == "native" else ">"
    return b"".join(np.asarray(a).astype(message_type(a.dtype, order)).tobytes() for a in arrays)


def assign(view, message, datarep="native"):
    """What unpacking does, field by field so that NumPy leaves the padding alone."""
    values = np.frombuffer(message, message_type(view.dtype, "=" if datarep == "native" else ">"))
    assign_values(view, values.reshape(view.shape))


def assign_values(view, values, key=...):
    if view.dtype.names:
        for name in view.dtype.names:
            assign_values(view[name], values[name], key)
    else:
        view[key] = values


def download(array):
    """The bytes of a contiguous array on any device, fetched without Dunnage's kernels."""
    view = view_of(array)
    if view.gpu is None:
        return view.as_numpy().tobytes()
    size = view.contiguous_bytes()
    view.gpu.synchronize(None)
    host = ctypes.create_string_buffer(size)
    if size:
        view.gpu.submit(
            [view.gpu.prepare_copy(ctypes.addressof(host), view.address, size)], LEGACY_STREAM
        )
        view.gpu.synchronize(None)
    return host.raw


def upload(data, device):
    """Bytes on a device, put there without Dunnage's kernels."""
    data = np.frombuffer(bytes(data), np.uint8)
    array = dn.empty(data.size, np.uint8, device)
    view = view_of(array)
    if view.gpu is None:
        array[:] = data
    elif data.size:
        view.gpu.upload(view.address, data.ctypes.data, data.size)
    return array


def guarded(data, at_end):
    """A copy of some bytes, next to one of two unreadable pages."""
    room = -(-len(data) // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for page in (whole.ctypes.data, whole.ctypes.data + mmap.PAGESIZE + room):
        assert not ctypes.CDLL(None).mprotect(
            ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE), 0
        )
    copy = whole[mmap.PAGESIZE + (room - len(data)) * at_end :][: len(data)]
    copy[:] = data
    return copy


class Twin:
    """Some host memory, and a copy of it on a device. `of` finds a view's counterpart."""

    def __init__(self, base, device):
        self.base = base.reshape(-1).view(np.uint8)
        self.copy = upload(self.base, device)

    def of(self, view):
        whole = view_of(self.copy)
        address = whole.address + (view.ctypes.data - self.base.ctypes.data if view.size else 0)
        geometry = (address, view.shape, view.strides, view.dtype)
        twin = View(self.copy, *geometry, False, whole.gpu, whole.library, whole.keep)
        return twin.as_numpy() if whole.gpu is None else wrap(twin, self.copy.device)

    def check(self):
        """The copy must equal the host memory in every byte, selected or not."""
        actual = np.frombuffer(download(self.copy), np.uint8)
        np.testing.assert_array_equal(actual, self.base)


def twin_of(array, device):
    return Twin(array, device).of(array)


@st.composite
def shapes(draw):
    sizes = st.one_of(st.integers(1, 5), st.integers(0, 24), st.integers(30, 150))
    shape = draw(st.lists(sizes, max_size=5))
    while math.prod(shape) > 12_000:
        shape[shape.index(max(shape))] //= 2
    return tuple(shape)


@st.composite
def strided_views(draw, shape=None, dtype=None, repeats=False):
    """A base of random bytes, and a view of it: stepped, reversed, transposed and unaligned."""
    shape = draw(shapes()) if shape is None else shape
    dtype = draw(dtypes) if dtype is None else dtype
    order = draw(st.permutations(range(len(shape))))
    strides, size = [0] * len(shape), dtype.itemsize
    for axis in reversed(order):
        step = draw(st.sampled_from([1, 1, 1, -1, 2, -3] + [0] * repeats))
        if size * shape[axis] > 1 << 21:
            step = 1
        strides[axis] = size * step
        size *= max(1, shape[axis] * abs(step))
        size += draw(st.sampled_from([0, 0, 0, 0, dtype.itemsize, 1]))
    skew = draw(st.sampled_from([0, 0, 0, 1, 2, 4, 8]))
    base = random_bytes(size + skew + 16, draw(st.integers(0, 99)))
    start = skew + sum(-s * (n - 1) for n, s in zip(shape, strides, strict=True) if s < 0 and n)
    return base, np.ndarray(shape, dtype, base, start, strides)
