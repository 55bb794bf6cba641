"""A quick path takes what its general path takes, and does the same with it."""

import array
import ctypes
import mmap
import warnings
from functools import partial

import numpy as np
import pytest
from arrays import download, random_array, random_bytes, twin_of
from hypothesis import given, strategies as st
from processes import output_of

import dunnage as dn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Subclass(np.ndarray):
    pass


class OtherBytes(bytearray):
    """Its array interface, which the general path prefers, names other bytes than its buffer."""

    @property
    def __array_interface__(self):
        return np.frombuffer(self, np.uint8)[::-1].__array_interface__


def read_only(a):
    a.flags.writeable = False
    return a


def reshaped(a):
    a.shape = (2, a.size // 2)
    return a


def restrided(a):
    a.strides = (0,)
    return a


def mapped(a):
    memory = mmap.mmap(-1, max(a.size, 1))
    memory.write(a.tobytes())
    return memory


# Each makes a buffer from an array of bytes, whose size is a multiple of 8.
BUFFERS = {
    "bytes array": lambda a: a,
    "float array": lambda a: a.view("f8"),
    "big-endian": lambda a: a.view(">f4"),
    "dates": lambda a: a.view("M8[s]"),
    "records": lambda a: a.view("i4,f4"),
    "masked": lambda a: np.ma.masked_array(a, a > 100),
    "masked floats": lambda a: np.ma.masked_array(a.view("f8")),
    "objects": lambda a: np.full(a.size // 8, "a", object),
    "records of objects": lambda a: np.zeros(a.size // 8, [("o", "O")]),
    "ctypes objects": lambda a: (ctypes.py_object * (a.size // 8))(*"a" * (a.size // 8)),
    "a view of ctypes objects": lambda a: memoryview(BUFFERS["ctypes objects"](a)),
    "ctypes pointers": lambda a: (ctypes.c_char_p * (a.size // 8))(),
    "pointers": lambda a: memoryview(bytearray(a) or bytearray(8)).cast("P"),
    "ctypes doubles": lambda a: (ctypes.c_double * (a.size // 8)).from_buffer(a),
    "read-only": read_only,
    "bytes": bytes,
    "bytearray": bytearray,
    "array.array": lambda a: array.array("d", a.tobytes()),
    "memoryview": memoryview,
    "mmap": mapped,
    "subclass": lambda a: a.view(Subclass),
    "subclass with an interface": OtherBytes,
    "strided": lambda a: np.repeat(a, 2)[::2],
    "backwards": lambda a: a[::-1],
    "Fortran": lambda a: a.reshape(2, a.size // 2).T,
    "reshaped in place": reshaped,
    "restrided in place": restrided,
    "strings of no length": lambda a: np.ndarray(a.size, "S0"),
    "a scalar": lambda a: np.float64(a.size),
    "a list": lambda a: a.tolist(),
}


def bytes_of(buffer):
    if isinstance(buffer, np.ndarray) and not buffer.dtype.hasobject:
        return np.asarray(buffer).tobytes()
    return None if isinstance(buffer, (list, np.ndarray)) else bytes(memoryview(buffer))


def outcome(call, *touched):
    try:
        call()
    except (TypeError, ValueError) as error:
        return type(error)
    return [each() for each in touched]


@given(
    kind=st.sampled_from(sorted(BUFFERS)),
    count=st.integers(0, 3),
    extra=st.sampled_from([0, 0, 0, 8]),
    unpacking=st.booleans(),
)
def test_a_plan_and_the_plain_call_agree_on_any_buffer(device, kind, count, extra, unpacking):
    check_plan(device, kind, count, extra, unpacking)


@pytest.mark.parametrize("unpacking", [False, True])
@pytest.mark.parametrize("kind", BUFFERS)
def test_they_agree_on_each_kind_of_buffer(kind, unpacking):
    check_plan("cpu", kind, 1, 0, unpacking)


def check_plan(device, kind, count, extra, unpacking):
    outcomes = []
    for planned in (True, False):
        whole = twin_of(random_array(2 * count), device)
        plan, buffer = dn.Plan(whole[::2]), BUFFERS[kind](random_bytes(8 * count + extra, 1).copy())
        for _ in range(2):
            plan.unpack(dn.asarray(plan.pack(), "cpu"))
        calls = {
            (True, True): lambda p=plan, b=buffer: p.unpack(b),
            (True, False): lambda p=plan, b=buffer: p.pack(b),
            (False, True): lambda w=whole, b=buffer: dn.unpack(b, w[::2]),
            (False, False): lambda w=whole, b=buffer: dn.pack(w[::2], out=b),
        }
        touched = (lambda w=whole: download(w), lambda b=buffer: bytes_of(b))
        outcomes.append(outcome(calls[planned, unpacking], *touched))
    assert outcomes[0] == outcomes[1]
    if "masked" in kind or "objects" in kind:
        assert outcomes[0] is TypeError


@given(
    frame=st.sampled_from(sorted(BUFFERS)),
    out=st.sampled_from(sorted(BUFFERS)),
    plain=st.booleans(),
)
def test_encoding_agrees_with_its_general_path(frame, out, plain):
    outcomes = []
    for code in (dn.fec.LDGM(4, 4, 2), dn.fec.LDGM(4, 4, 2, device="cpu")):
        source = BUFFERS["bytes array" if plain else frame](random_bytes(24).copy())
        block = BUFFERS[out if plain else "bytes array"](np.zeros(64, np.uint8))
        outcomes.append(
            outcome(lambda c=code, s=source, b=block: c.encode(s, b), lambda b=block: bytes_of(b))
        )
    assert outcomes[0] == outcomes[1]


def test_a_masked_mask_of_losses_is_refused():
    code = dn.fec.LDGM(4, 4, 2)
    with pytest.raises(TypeError, match="mask would be lost"):
        code.decode(code.encode(bytes(8)), lost=np.ma.masked_array(np.zeros(8, bool)))


def transpose_in_place(a):
    with warnings.catch_warnings(action="ignore"):
        a.strides = a.strides[::-1]


CHANGES = {
    "strides": transpose_in_place,
    "shape": lambda a: setattr(a, "shape", (2, 8)),
    "type": lambda a: setattr(a, "dtype", np.dtype(">f8")),
    "flags": read_only,
    "state": lambda a: a.__setstate__(random_array((4, 4), seed=3).__reduce__()[2]),
}


def new_halo():
    return dn.Halo.grid((2, 2), ((1, 1), (2, 0)), periodic=True)


# Each gives a planned call and an unplanned one.
USES = {
    "pack": lambda a, o: (partial(dn.Plan(a).pack, o), partial(dn.pack, a, out=o)),
    "unpack": lambda a, o: (partial(dn.Plan(a).unpack, o), partial(dn.unpack, o, a)),
    "take": lambda a, o: (
        partial(dn.Plan(taken := dn.take(a, [2, 0, 3, 1])).pack, o),
        partial(dn.pack, taken, out=o),
    ),
    "copy": lambda a, o: (dn.CopyPlan((a, o)).run, partial(dn.copy, a, o)),
    "halo": lambda a, o: (partial(new_halo().exchange, a), lambda: new_halo().exchange(a)),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("change", CHANGES)
def test_an_array_changed_in_place_is_seen_as_it_now_is(use, change):
    outcomes = []
    for way in (0, 1):
        a, other = np.zeros((4, 4)), np.zeros((4, 4))
        call = USES[use](a, other)[way]
        for _ in range(3):
            call()
        a[...], other[...] = np.arange(32.0).reshape(2, 4, 4)
        CHANGES[change](a)
        outcomes.append(outcome(call, a.tobytes, other.tobytes))
    # A plan may refuse another type, since it promised a message of the old one.
    if (use, change) == ("copy", "shape"):
        # To a plan, these are still the same bytes in the same order.
        assert outcomes[0] == [np.arange(16.0, 32).tobytes()] * 2
    else:
        assert outcomes[0] == outcomes[1] or (change, outcomes[0]) == ("type", TypeError)


def test_with_an_unknown_numpy_struct_the_general_path_does_everything():
    code = """
        import ctypes, warnings
        real = ctypes.c_int.from_address
        class Shifted(ctypes.c_int):
            from_address = staticmethod(lambda address: real(address + 4))
        import numpy as np, llvmlite.binding
        ctypes.c_int, plain = Shifted, ctypes.c_int
        import dunnage as dn
        ctypes.c_int = plain
        a = np.arange(4, dtype="u1").reshape(2, 2).copy()
        plan = dn.Plan(a)
        print(dn.memory.NumpyStruct.known, plan.pack(), dn.pack(a.T))
        a.strides = (1, 2)
        print(plan.pack())
    """
    assert output_of(code).splitlines() == ["False [0 1 2 3] [0 2 1 3]", "[0 2 1 3]"]
