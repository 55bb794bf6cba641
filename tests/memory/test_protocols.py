"""Arrays that come through the buffer protocol, the array interfaces and DLPack."""

import array
import ctypes
import mmap
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from arrays import PADDED, download, expected_message, random_array, twin_of
from processes import output_of

import dunnage as dn


def test_buffers_are_read_and_written_in_place():
    values = np.arange(8, dtype="i2")
    for target in (
        bytearray(16),
        array.array("h", [0] * 8),
        mmap.mmap(-1, 16),
        (ctypes.c_int * 4)(),
    ):
        dn.unpack(values, target)
        assert bytes(target) == dn.pack(target).tobytes() == values.tobytes()
    assert (
        dn.pack(b"abcdef", memoryview(b"abcdef")[::-2], np.int16(0x6867)).tobytes()
        == b"abcdeffdbgh"
    )
    assert dn.pack(array.array("h", [1]), datarep="external32").tobytes() == b"\0\1"
    for constant in (bytes(16), np.complex128(0)):
        with pytest.raises(ValueError, match="read-only"):
            dn.unpack(values, constant)


def test_the_array_interface():
    base = np.zeros((3, 4))
    dn.unpack(np.arange(6.0), SimpleNamespace(__array_interface__=base[:, ::2].__array_interface__))
    assert base[:, ::2].ravel().tolist() == list(range(6))


@pytest.mark.parametrize("code", [*np.typecodes["All"].replace("O", ""), "U3", "S3", "V3", "M8[D]"])
def test_every_numpy_type_packs_natively(device, code):
    dtype = np.dtype(code)
    host = random_array((6,), dtype) if dtype.itemsize else np.ndarray((6,), dtype)
    there = twin_of(host, device) if dtype.itemsize else host
    wanted = host.view(f"V{dtype.itemsize}")[::-2].tobytes() if dtype.itemsize else b""
    assert download(dn.pack(there[::-2])) == wanted


class Producer:
    """An array that speaks DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class CopyingProducer(Producer):
    def __dlpack__(self, copy=None, **options):
        if copy is False:
            raise BufferError("this array exports only copies")
        return self.array.copy().__dlpack__(**options)


def test_dlpack_views_are_written_in_place(device):
    host = random_array((4, 6), "c8")
    there = twin_of(np.zeros((4, 6), "c8"), device)
    dn.unpack(host.T[::-1].tobytes(), Producer(there.T[::-1]))
    assert download(there) == host.tobytes()
    assert (
        download(dn.pack(Producer(there[1, 2, ...]), Producer(there[:0]))) == host[1, 2].tobytes()
    )


def test_dlpack_arrays_that_might_not_take_a_write_are_only_read():
    frozen = np.arange(4.0)
    frozen.flags.writeable = False
    for source in (Producer(frozen), OldProducer(frozen.copy()), CopyingProducer(frozen.copy())):
        assert dn.pack(source).tobytes() == frozen.tobytes()
        with pytest.raises(ValueError, match="read-only"):
            dn.unpack(bytes(32), source)


@pytest.mark.parametrize("kind", [Producer, OldProducer])
def test_a_capsules_deleter_runs_once(kind):
    source = np.arange(4.0)
    producer = kind(source)
    before = sys.getrefcount(source)
    plan = dn.Plan(producer)
    assert sys.getrefcount(source) == before + 1
    del plan
    assert sys.getrefcount(source) == before


def test_an_exported_capsule_keeps_its_memory():
    there = dn.empty(4, "f8", "sim:0")
    block, capsule = weakref.ref(dn.memory.view_of(there).keep), there.__dlpack__()
    there.close()
    assert block() is not None
    del capsule
    assert block() is None


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_types_that_numpy_lacks(gpu, name):
    dtype = np.dtype(getattr(pytest.importorskip("ml_dtypes"), name))
    host = np.array([1, -2, 0.5], dtype)
    through_dlpack = Producer(dn.asarray(host, gpu)[::-1])
    assert dn.asarray(through_dlpack, "cpu").astype("f4").tolist() == [0.5, -2, 1]
    bits = host.view(f"u{dtype.itemsize}")[::-1]
    message = dn.pack(through_dlpack, datarep="external32")
    assert download(message) == expected_message(bits, datarep="external32")
    with pytest.raises(TypeError, match="never casts"):
        dn.copy(bits, host)


def test_bfloat16_needs_no_other_package():
    code = """
        import sys
        sys.modules["ml_dtypes"] = None
        import dunnage as dn
        from dunnage.memory.arrays.dlpack import from_dlpack
        there = dn.empty(1, "bfloat16", "sim:0")
        dn.unpack(b"\\x3f\\x80", there, datarep="external32")
        print(from_dlpack(there).dtype.names, dn.asarray(there, "cpu").view("u2"))
    """
    assert output_of(code) == "('bfloat16',) [16256]"


def foreign(there, **changes):
    interface = {**there.__cuda_array_interface__, **changes}
    return SimpleNamespace(__cuda_array_interface__=interface, there=there)


def test_the_cuda_array_interface(gpu):
    host = random_array((5, 4), PADDED)
    there = twin_of(host, gpu)
    message = dn.pack(foreign(there), foreign(there.T[1:]), foreign(there["x"]), foreign(there[:0]))
    assert download(message) == expected_message(host, host.T[1:], host["x"])
    assert there[:0].__cuda_array_interface__["data"] == (0, False)


def test_numpy_integers_in_the_cuda_array_interface_do_not_wrap(gpu):
    host = np.arange(40_000, dtype="i4")
    there = dn.asarray(host, gpu)
    address = np.uint64(there[10_000:].__cuda_array_interface__["data"][0])
    square = foreign(there, shape=(150, 200), strides=(*np.int16([4, 600]),), data=(address, False))
    dn.pack(square, out=there[:30_000])
    assert download(there[:30_000]) == host[10_000:].reshape(200, 150).T.tobytes()


def test_a_broken_cuda_array_interface_is_refused():
    there = dn.empty(4, "f8", "sim:0")
    address = there.__cuda_array_interface__["data"][0]
    with pytest.raises(ValueError, match="forbids"):
        dn.pack(foreign(there, stream=0))
    with pytest.raises(TypeError, match="mask"):
        dn.pack(foreign(there, mask=there))
    with pytest.raises(ValueError, match="read-only"):
        dn.unpack(bytes(32), foreign(there, data=(address, True)))
    with pytest.raises((ValueError, dn.DeviceError), match="GPU"):
        dn.pack(foreign(there, shape=(1 << 50,)))


def test_jax_arrays_are_read_and_never_written():
    jax = pytest.importorskip("jax")
    values = jax.device_put(jax.numpy.arange(6, dtype="bfloat16"), jax.devices("cpu")[0])
    assert dn.pack(dn.take(values, [5, 0, 2])).tobytes() == np.asarray(values)[[5, 0, 2]].tobytes()
    for write in (lambda: dn.unpack(bytes(12), values), lambda: dn.Plan(bytes(12)).pack(values)):
        with pytest.raises(ValueError, match="read-only"):
            write()
    values.delete()
    with pytest.raises(TypeError, match="deleted"):
        dn.pack(values)


def test_dlpack_copies_a_device_array_when_it_is_asked_to(gpu):
    x = np.arange(12.0).reshape(3, 4)
    view = dn.asarray(x, gpu)[::-1, 1::2]
    np.testing.assert_array_equal(np.from_dlpack(view, device="cpu"), x[::-1, 1::2])
    with pytest.raises(BufferError):
        np.from_dlpack(view, device="cpu", copy=False)

    class Copy:
        capsule = view.__dlpack__(copy=True, max_version=(1, 0))
        __dlpack_device__ = view.__dlpack_device__

        def __dlpack__(self, **options):
            return self.capsule

    dn.copy(view, np.zeros((3, 2)))
    assert dn.pack(Copy(), out=np.empty(6)).tolist() == x[::-1, 1::2].ravel().tolist()


def test_a_jax_array_can_be_donated_once_its_plan_has_gone():
    jax = pytest.importorskip("jax")
    x, step = jax.numpy.arange(4.0), jax.jit(lambda x: x + 1, donate_argnums=0)
    plan = dn.Plan(x)
    assert download(plan.pack()) == np.arange(4, dtype="f4").tobytes()
    del plan
    step(x)
    assert x.is_deleted()


def test_a_plan_follows_an_interface_whose_strides_change():
    a = dn.asarray(np.arange(4, dtype="u1").reshape(2, 2), "sim:0")
    other = type("Other", (), {"__cuda_array_interface__": a.__cuda_array_interface__})()
    plan = dn.Plan(other)
    other.__cuda_array_interface__["strides"] = (1, 2)
    assert list(download(plan.pack())) == [0, 2, 1, 3]
