"""The conversions that are more than a byte swap, against the standard's numbers and fractions."""

import random
from fractions import Fraction

import numpy as np
import pytest
from arrays import download, random_array, twin_of, upload

import dunnage as dn
from dunnage import types as t
from dunnage.layout.datatype import Recipe, define
from dunnage.layout.scalars import Basic, Scalar
from dunnage.layout.typemaps import Leaf


def portable(selection):
    return download(dn.pack(selection, datarep="external32"))


def read(message, datatype, device):
    count = len(message) // datatype.packed_size("external32")
    memory = upload(b"\xee" * count * datatype.extent, device)
    dn.unpack(upload(message, device), dn.typed(memory, datatype, count), datarep="external32")
    return download(memory)


@pytest.mark.parametrize("repeats", [1, 77])
@pytest.mark.parametrize(
    ("datatype", "dtype", "values", "message"),
    [
        (t.INT, "i4", [1, -2], "00000001 fffffffe"),
        (t.LONG, "i8", [1, -2, 2**31 - 1, -(2**31)], "00000001 fffffffe 7fffffff 80000000"),
        (t.UNSIGNED_LONG, "u8", [2**32 - 2], "fffffffe"),
        (t.LONG_LONG_INT, "i8", [-2], "fffffffffffffffe"),
        (t.FLOAT, "f4", [1, 2], "3f800000 40000000"),
        (t.C_FLOAT_COMPLEX, "c8", [1 + 2j], "3f800000 40000000"),
        (t.WCHAR, "U1", ["é", "\uffff"], "00e9 ffff"),
        (t.C_BOOL, "?", [True, False], "01 00"),
        (t.LOGICAL, "i4", [1, 0], "00000001 00000000"),
        (t.LONG_INT, np.dtype("i8,i4", align=True), [(-1, 2)], "ffffffff 00000002"),
        (t.LONG_DOUBLE, "g", [1, 2], "3fff" + "00" * 14 + "4000" + "00" * 14),
        (t.C_LONG_DOUBLE_COMPLEX, "G", [1 - 2j], "3fff" + "00" * 14 + "c000" + "00" * 14),
    ],
    ids=lambda value: repr(value) if isinstance(value, t.Datatype) else "",
)
def test_the_standards_bytes(device, datatype, dtype, values, message, repeats):
    host, message = np.array(values * repeats, dtype), bytes.fromhex(message) * repeats
    assert portable(dn.typed(twin_of(host, device), datatype, len(host))) == message
    assert np.array_equal(np.frombuffer(read(message, datatype, device), dtype), host)


@pytest.mark.parametrize("size", [1, 2, 4, 8, 16])
def test_any_non_zero_byte_is_true(device, size):
    logical = getattr(t, f"LOGICAL{size}")
    memory = (np.eye(size + 1, size, dtype="u1") * 128).tobytes() * 40
    for convert, order in ((portable, "big"), (None, "little")):
        wanted = ((1).to_bytes(size, order) * size + bytes(size)) * 40
        if convert:
            assert convert(dn.typed(upload(memory, device), logical, len(memory) // size)) == wanted
        else:
            assert read(memory, logical, device) == wanted


@pytest.mark.parametrize("order", "<>")
def test_numpy_types_follow_the_same_rules(device, order):
    dtype = np.dtype("?,U2,g,i8").newbyteorder(order)
    host = np.array([(True, "aé", -2, 3)] * 50, "?,U2,g,i8").astype(dtype)
    host.view("u1")[0] = 2
    wanted = bytes.fromhex("01 006100e9 c000" + "00" * 14 + "0000000000000003") * 50
    assert portable(twin_of(host, device)[::-1]) == wanted
    there = dn.empty(50, dtype, device)
    dn.unpack(wanted, there, datarep="external32")
    assert np.frombuffer(download(there), dtype).tolist() == [(True, "aé", -2, 3)] * 50


@pytest.mark.parametrize("where", [0, 500, 999])
@pytest.mark.parametrize(
    ("datatype", "dtype", "value"),
    [
        (t.LONG, "i8", 2**32 + 5),
        (t.LONG, "i8", 2**31),
        (t.LONG, "i8", -(2**31) - 1),
        (t.UNSIGNED_LONG, "u8", 2**32),
        (t.WCHAR, "u4", 0x10000),
    ],
    ids=str,
)
def test_a_value_too_large_raises_before_anything_is_written(device, datatype, dtype, value, where):
    host = np.ones(2000, dtype)
    host[2 * where] = value
    there = twin_of(host, device)
    for spelling in (t.contiguous(1999, datatype), t.vector(1000, 1, 2, datatype)):
        plan = dn.Plan(b"first", dn.typed(there, spelling), datarep="external32")
        out = upload(bytes(plan.nbytes), device)
        with pytest.raises(OverflowError, match="too large for external32"):
            plan.pack(out)
        assert not any(download(out))
    odd_ones = dn.typed(there[1:], t.vector(1000, 1, 2, datatype))
    assert set(portable(odd_ones)) == {0, 1}


def test_an_emoji_does_not_fit_a_wchar(device):
    with pytest.raises(OverflowError):
        portable(twin_of(np.array(["a", "\U0001f600"]), device))


def test_overflow_on_a_stream(gpu):
    there, stream = dn.asarray([1, 2**40], gpu), dn.Stream(gpu)
    selection = dn.typed(there, t.LONG, 2)
    with pytest.raises(OverflowError):
        dn.pack(selection, datarep="external32", stream=stream)

    plan = dn.Plan(selection, datarep="external32")
    for learn in (plan.check, plan.pack):
        plan.pack(stream=stream)
        stream.synchronize()
        with pytest.raises(OverflowError, match="packed on a stream"):
            learn()
    dn.copy(there, np.array([1, 2]))
    message = plan.pack(stream=stream)
    stream.synchronize()
    plan.check()
    assert download(message).hex() == "0000000100000002"


def long_double(kind, size):
    """LONG_DOUBLE as it is on a machine whose long double has this format."""
    basic = Basic(Scalar(kind, size), Scalar("quad", 16, True))
    return define(Recipe(kind), Leaf(basic, 1, kind))


# The bits of exponent and of fraction, and whether the integer bit is stored.
FORMATS = {"quad": (15, 112, False), "x87": (15, 63, True), "double": (11, 52, False)}


def decode(bits, kind):
    """A number as its sign and its exact size, or "inf" or "nan"."""
    exponent_bits, fraction_bits, explicit = FORMATS[kind]
    fraction, top = bits % 2**fraction_bits, bits >> (fraction_bits + explicit)
    sign, exponent = divmod(top, 2**exponent_bits)
    assert sign < 2, "the padding must be zeros"
    if explicit:
        assert bits >> fraction_bits & 1 == (exponent != 0)
    if exponent == 2**exponent_bits - 1:
        return (0, "nan") if fraction else (sign, "inf")
    scale = Fraction(2) ** (max(exponent, 1) - 2 ** (exponent_bits - 1) + 1 - fraction_bits)
    return sign, (fraction + (2**fraction_bits if exponent else 0)) * scale


def nearest(number, kind):
    sign, size = number
    if isinstance(size, str) or not size:
        return number
    exponent_bits, fraction_bits, _ = FORMATS[kind]
    greatest = 2 ** (exponent_bits - 1)
    power = max(size.numerator.bit_length() - size.denominator.bit_length(), 2 - greatest)
    unit = Fraction(2) ** (power - fraction_bits)
    size = round(size / unit) * unit  # Python rounds ties to even.
    return sign, "inf" if size >= 2**greatest else size


def hard_quads():
    rng = random.Random(0)
    doubles = [
        16383 + n for n in (-1200, -1076, -1075, -1074, -1073, -1050, -1023, -1022, 1023, 1024)
    ]
    for exponent in [0, 1, 16383, 32766, 32767, *doubles]:
        fractions = [0, 1, 2**112 - 1, 2**111, *(rng.getrandbits(112) for _ in range(4))]
        for lost in (49, 60, 61):
            for kept in (0, 1, 2 ** (112 - lost) - 1):
                fractions += [(kept << lost) + 2 ** (lost - 1) + nudge for nudge in (-1, 0, 1)]
        for fraction in fractions:
            yield rng.getrandbits(1) << 127 | exponent << 112 | fraction


@pytest.mark.parametrize(("kind", "size"), [("x87", 16), ("double", 8), ("quad", 16)])
def test_long_doubles_round_to_nearest_even_and_widen_exactly(device, kind, size):
    datatype, quads = long_double(kind, size), list(hard_quads())
    memory = read(b"".join(bits.to_bytes(16) for bits in quads), datatype, device)
    again = portable(dn.typed(upload(memory, device), datatype, len(quads)))
    for n, bits in enumerate(quads):
        stored = decode(int.from_bytes(memory[n * size : (n + 1) * size], "little"), kind)
        assert stored == nearest(decode(bits, "quad"), kind), hex(bits)
        assert decode(int.from_bytes(again[n * 16 : (n + 1) * 16]), "quad") == stored, hex(bits)


def test_x87_patterns_that_are_not_canonical(device):
    unnormal, pseudo_denormal, padded = 0x3FFF << 64 | 5, 1 << 63, 0xABCD << 80 | 0x3FFF8 << 60
    memory = b"".join(bits.to_bytes(16, "little") for bits in (unnormal, pseudo_denormal, padded))
    message = portable(dn.typed(upload(memory, device), long_double("x87", 16), 3))
    values = [decode(int.from_bytes(message[n : n + 16]), "quad")[1] for n in (0, 16, 32)]
    assert values == ["nan", Fraction(2) ** -16382, 1]


def test_conversions_are_fused_into_a_staged_move(gpu):
    host = random_array((5000,), "i4").astype("i8")
    selection = dn.typed(host, t.vector(2500, 1, 2, t.LONG))
    there = dn.pack(selection, out=dn.empty(2500, "i4", gpu), datarep="external32")
    assert download(there) == host[::2].astype(">i4").tobytes()
    back = np.zeros(2500, "i8")
    dn.unpack(there, dn.typed(back, t.LONG, 2500), datarep="external32")
    assert np.array_equal(back, host[::2])
