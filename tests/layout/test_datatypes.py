import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from typemaps import build, descriptions, model_of

import dunnage as dn
from dunnage import types as t
from dunnage.layout import type_layout


@given(descriptions())
def test_bounds_follow_the_type_map(description):
    datatype, model = build(description), model_of(description)
    assert datatype.size == model.size
    assert (datatype.lb, datatype.extent) == model.bounds
    assert (datatype.true_lb, datatype.true_extent) == model.true_bounds


@pytest.mark.parametrize(
    ("datatype", "lb", "extent"),
    [
        (t.struct([1, 1], [3, 8], [t.CHAR, t.DOUBLE]), 3, 16),
        (t.struct([1, 1], [0, 32], [t.resized(t.INT, 0, 8), t.DOUBLE]), 0, 8),
        (t.struct([1, 1], [0, 32], [t.INT, t.resized(t.INT, 0, 8)]), 32, 8),
        (t.contiguous(3, t.resized(t.INT, 0, -4)), -8, 4),
        (t.hvector(2, 1, 5, t.INT), 0, 12),
        (t.vector(4, 1, -1, t.BYTE), -3, 4),
        (t.struct([1, 0], [0, 99], [t.CHAR, t.DOUBLE]), 0, 1),
        (t.SHORT_INT, 0, 8),
        (t.DOUBLE_INT, 0, 16),
    ],
    ids=repr,
)
def test_the_standards_rules_for_bounds(datatype, lb, extent):
    assert (datatype.lb, datatype.extent) == (lb, extent)


EXTERNAL32_SIZES = {
    1: "PACKED BYTE CHAR SIGNED_CHAR UNSIGNED_CHAR INT8_T UINT8_T C_BOOL CXX_BOOL CHARACTER "
    "INTEGER1 LOGICAL1",
    2: "SHORT UNSIGNED_SHORT INT16_T UINT16_T WCHAR INTEGER2 REAL2 LOGICAL2",
    4: "INT UNSIGNED INT32_T UINT32_T FLOAT INTEGER REAL LOGICAL LONG UNSIGNED_LONG INTEGER4 REAL4 "
    "COMPLEX4 LOGICAL4",
    8: "LONG_LONG_INT UNSIGNED_LONG_LONG INT64_T UINT64_T AINT COUNT OFFSET DOUBLE "
    "DOUBLE_PRECISION C_COMPLEX C_FLOAT_COMPLEX COMPLEX "
    "CXX_FLOAT_COMPLEX INTEGER8 REAL8 COMPLEX8 LOGICAL8 LONG_INT",
    12: "DOUBLE_INT",
    16: "LONG_DOUBLE C_DOUBLE_COMPLEX DOUBLE_COMPLEX CXX_DOUBLE_COMPLEX INTEGER16 REAL16 COMPLEX16 "
    "LOGICAL16",
    32: "C_LONG_DOUBLE_COMPLEX CXX_LONG_DOUBLE_COMPLEX COMPLEX32",
}


def test_named_types_have_the_standards_sizes():
    for size, names in EXTERNAL32_SIZES.items():
        for name in names.split():
            named = getattr(t, name)
            assert named.packed_size("external32") == size, name
            assert len(dn.pack(dn.typed(bytes(64), named, 2), datarep="external32")) == 2 * size
            assert pickle.loads(pickle.dumps(named)) is named


@given(descriptions(), descriptions())
def test_types_are_values(first, second):
    datatype = build(first)
    for twin in (
        build(first),
        eval(repr(datatype), vars(t).copy()),
        pickle.loads(pickle.dumps(datatype)),
        copy.deepcopy(datatype),
    ):
        assert (twin, hash(twin), twin.extent) == (datatype, hash(datatype), datatype.extent)
    assert (datatype == build(second)) == (first == second)


def test_a_pickle_names_only_public_things():
    stored = b"cdunnage.types\nvector\n(I3\nI2\nI4\ncdunnage.types\nDOUBLE\ntR."
    assert pickle.loads(stored) == t.vector(3, 2, 4, t.DOUBLE)
    assert b"layout" not in pickle.dumps(t.struct([1], [0], [t.indexed([1], [2], t.INT)]))


def test_a_type_cannot_be_changed():
    displacements = np.array([4, 0, 1])
    datatype = t.hindexed_block(1, displacements, t.BYTE)
    displacements[:] = 10**9
    assert repr(datatype) == "hindexed_block(1, [4, 0, 1], BYTE)"
    assert dn.pack(dn.typed(b"abcde", datatype)).tobytes() == b"eab"
    with pytest.raises(AttributeError, match="immutable"):
        datatype.extent = 1


def test_the_form_follows_the_description():
    huge = t.vector(10**6, 1, 2, t.vector(10**6, 1, 3, t.DOUBLE_INT))
    assert huge.size == 12 * 10**12
    assert len(type_layout(huge, "external32").moves) == 1
    regular = type_layout(t.indexed([2] * 1000, range(5000, 0, -5), t.INT), "native")
    assert regular == type_layout(t.vector(1000, 2, -5, t.INT), "native", origin=20_000)
    lengths = np.random.default_rng(0).integers(0, 1000, 100_000)
    assert len(type_layout(t.indexed(lengths, lengths * 7, t.INT), "native").moves) < 64


def nested(depth, wrap):
    datatype = t.INT
    for level in range(depth):
        datatype = wrap(datatype, level)
    return datatype


def test_deep_types_work_up_to_the_limit():
    deep = nested(64, lambda old, _: t.struct([1, 1], [1, 0], [old, t.BYTE]))
    assert pickle.loads(pickle.dumps(deep)) == deep
    assert dn.pack(dn.typed(bytes(range(68)), deep)).tolist() == [
        64,
        65,
        66,
        67,
        *range(63, -1, -1),
    ]
    with pytest.raises(ValueError, match="nested 64 deep"):
        t.contiguous(1, deep)


def test_a_type_that_doubles_at_each_level_is_refused_and_still_prints():
    doubling = nested(20, lambda old, n: t.struct([1, 1], [0, 1], [old, t.hvector(2, 1, n, old)]))
    assert len(repr(doubling)) < 10**6
    with pytest.raises(ValueError, match="differently shaped parts"):
        dn.Plan(dn.typed(bytes(1000), doubling))


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: t.contiguous(-1, t.INT), ValueError, "count must be at least 0, not -1"),
        (lambda: t.vector(1, -2, 1, t.INT), ValueError, "blocklength must be at least 0"),
        (lambda: t.vector(1.0, 2, 1, t.INT), TypeError, "count must be an integer"),
        (lambda: t.indexed([1, -1], [0, 1], t.INT), ValueError, "blocklengths must be at least 0"),
        (
            lambda: t.indexed([1], [0, 1], t.INT),
            ValueError,
            "blocklengths has 1, displacements has 2",
        ),
        (lambda: t.indexed([1], [0.5], t.INT), TypeError, "displacements must hold integers"),
        (lambda: t.indexed(1, [0], t.INT), TypeError, "flat list"),
        (lambda: t.struct([1], [0], [t.INT, t.INT]), ValueError, "types has 2"),
        (lambda: t.struct([1], [0], t.INT), TypeError, "types must be a list"),
        (lambda: t.contiguous(1, "f8"), TypeError, "from_numpy"),
        (lambda: t.contiguous(1 << 60, t.DOUBLE), ValueError, "63 bits"),
        (lambda: t.hvector(3, 1, 1 << 62, t.BYTE), ValueError, "63 bits"),
        (lambda: t.indexed([1], [1 << 61], t.DOUBLE), ValueError, "63 bits"),
        (lambda: t.hindexed([1 << 62] * 4, [0] * 4, t.BYTE), ValueError, "63 bits"),
        (lambda: t.hindexed([1], [1 << 64], t.BYTE), ValueError, "63 bits"),
        (lambda: t.hindexed([1], np.array([1 << 63], "u8"), t.BYTE), ValueError, "63 bits"),
        (lambda: t.resized(t.INT, 1 << 62, 1 << 62), ValueError, "63 bits"),
        (lambda: t.subarray([1 << 40] * 2, [1, 1], [0, 0], t.INT), ValueError, "63 bits"),
        (lambda: t.subarray([4], [3], [2], t.INT), ValueError, "reaches outside"),
        (lambda: t.subarray([4], [0], [0], t.INT), ValueError, "at least 1"),
        (lambda: t.subarray([4], [1], [0], t.INT, "K"), ValueError, "'C' or 'F'"),
        (lambda: t.darray(2, 0, [9], ["block"], [4], [2], t.INT), ValueError, "do not cover"),
        (lambda: t.darray(3, 0, [9], ["block"], [None], [2], t.INT), ValueError, "process grid"),
        (lambda: t.darray(2, 2, [9], ["block"], [None], [2], t.INT), ValueError, "rank 2 of 2"),
        (lambda: t.darray(2, 0, [9], ["fair"], [None], [2], t.INT), ValueError, "'fair'"),
        (lambda: t.from_numpy([("a", ">f8", 2)]), ValueError, "native byte order"),
        (lambda: t.from_numpy(object), TypeError, "no datatype for object"),
        (lambda: t.INT.packed_size("big"), ValueError, "datarep"),
    ],
)
def test_a_bad_description(make, error, cause):
    with pytest.raises(error, match=cause):
        make()
