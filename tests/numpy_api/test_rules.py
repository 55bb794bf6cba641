"""A program cannot tell the difference: views, copies, plain arrays, random numbers and errors."""

import copy
import ctypes
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
from like_numpy import assert_same
from processes import output_of

import dunnage as dn
import dunnage.numpy as dnp

VALUES = np.random.default_rng(0).normal(size=(40, 50))


def test_a_write_shows_through_every_view_and_changes_no_earlier_result(large):
    a = large.array(VALUES)
    row, turned, doubled = a[3], a.T, a * 2
    a[1:-1, 1:-1] = a[2:, 1:-1] + a[:-2, 1:-1]
    expected = VALUES.copy()
    expected[1:-1, 1:-1] = VALUES[2:, 1:-1] + VALUES[:-2, 1:-1]
    assert_same([row, turned, doubled], [expected[3], expected.T, VALUES * 2])
    tripled = a * 3
    row[...] = 7
    assert_same(tripled, expected * 3)
    assert (a[3, 0], turned[9, 3]) == (7, 7)


def test_elements_and_full_reductions_are_numpys_scalars(xp):
    a = xp.array(VALUES, "f4")
    assert [type(x) for x in (a[1, 2], a.sum(), (a > 0).any(), a.argmax())] == [
        np.float32,
        np.float32,
        np.bool_,
        np.intp,
    ]
    time = before = a.max()
    time += 1
    assert before == VALUES.astype("f4").max() != time


@pytest.mark.parametrize("rows", [1, 40, 4000])
def test_a_plain_operand_is_read_at_its_line(large, rows):
    plain = np.ones((rows, 50))
    total = large.ones((rows, 50)) * 2 + plain
    plain[...] = 9
    assert_same(total, np.full((rows, 50), 3.0))


def test_asarray_shares_a_plain_array_and_array_copies_it(xp):
    plain = VALUES.copy()
    shared, own, again = xp.asarray(plain), xp.array(plain), xp.asarray(plain[::-1])
    shared += 1
    assert_same(plain, VALUES + 1)
    shared[...] = again
    assert_same(plain, VALUES[::-1] + 1)
    doubled = shared * 2
    plain[...] = 0
    assert_same([shared, own, doubled], [plain, VALUES, (VALUES[::-1] + 1) * 2])


@pytest.mark.parametrize("size", [3, 3000])
def test_numpys_asarray_gives_a_copy_that_refuses_writes(large, size):
    a = large.zeros(size)
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(a)[0] = 1
    with pytest.raises(ValueError, match="only be a copy"):
        np.asarray(a, copy=False)
    np.array(a)[0] = 1
    assert not a.any()


def test_statements_run_at_their_line_while_dlpack_shares_the_memory(xp, device):
    a = xp.zeros((40, 50))
    other = np.from_dlpack(a) if device == "cpu" else xp.from_dlpack(dn.asarray(a, device))
    if not other.flags.writeable:
        # Before 2.2.5, NumPy takes every such array as read-only.
        other = dn.asarray(a, "cpu")
    a[1:] = a[:-1] + 1
    assert_same(other[-1], np.ones(50))
    doubled = a * 2
    other[...] = 5
    assert_same([doubled[-1], a[0]], [np.full(50, 2.0), np.full(50, 5.0)])
    del other
    with dn.profile() as profile:
        a += 1
        a *= 2
    assert profile.kernels == 1


def test_seeded_random_numbers_are_numpys(xp):
    def drawn(module):
        module.random.seed(3)
        generator, legacy = module.random.default_rng(4), module.random.RandomState(5)
        first = [module.random.rand(30, 40), module.random.randn(7), np.random.random()]
        order, child = generator.permutation(500), generator.spawn(1)[0]
        generator.shuffle(order)
        legacy.normal()
        generator, legacy = pickle.loads(pickle.dumps((generator, legacy)))
        return [
            *first,
            order,
            generator.choice(order, 9),
            child.random(300),
            legacy.normal(size=300),
        ]

    ours = drawn(xp)
    assert_same(ours, drawn(np))
    assert {type(x) for x in ours} == {xp.ndarray, float}


def test_kernels_give_no_warning_but_raise_where_the_program_asks(xp):
    zeros = xp.zeros(500)
    with warnings.catch_warnings(action="error"):
        assert np.isinf((1 / zeros).sum())
    huge = xp.full(500, 1e308)
    for work in (lambda: 1 / zeros, lambda: xp.log(zeros), huge.sum, lambda: huge.astype("f4")):
        with xp.errstate(all="raise"), pytest.raises(FloatingPointError):
            work()


def test_a_large_gather_warns_once_for_its_line(gpu):
    dnp.configure(gpu)
    a = dnp.ones(2_200_000)
    with pytest.warns(dn.GatherWarning, match="median") as caught:
        medians = [dnp.median(a) for _ in range(2)] + [dnp.median(a[:1000])]
    assert medians == [1, 1, 1]
    assert [each.filename for each in caught] == [__file__]


def test_printing_a_large_array_gathers_nothing(xp):
    plain = np.arange(60_000.0).reshape(20, 30, 100)
    with dn.profile() as profile:
        assert (repr(a := xp.array(plain)), str(a), f"{a[0, 0, :2]}") == (
            repr(plain),
            str(plain),
            "[0. 1.]",
        )
    assert profile.gathers == 0


def test_pickles_and_copies_are_arrays_of_their_own(xp):
    a = xp.array(VALUES).T
    copies = [pickle.loads(pickle.dumps(a)), copy.copy(a), copy.deepcopy(a)]
    a += 1
    assert_same(copies, [VALUES.T] * 3)
    assert {type(each) for each in copies} == {xp.ndarray}
    assert pickle.loads(pickle.dumps(xp.linalg.norm)) is xp.linalg.norm


def test_a_stored_pickle_opens(xp):
    stored = (Path(__file__).parents[1] / "samples/array-1.pickle").read_bytes()
    assert_same(pickle.loads(stored), np.arange(12, dtype="f4").reshape(3, 4).T)


def test_other_types_and_subclasses_stay_with_numpy(xp):
    class Tagged(xp.ndarray):
        pass

    arrays = [xp.array(["a"]), xp.zeros(300, "M8[s]"), xp.ones(300, "g"), xp.ones(9).view(Tagged)]
    assert [type(x) for x in arrays] == [np.ndarray] * 3 + [Tagged]
    assert all(isinstance(x, xp.ndarray) for x in arrays)


def test_a_class_of_the_programs_own_may_give_or_extend_an_array(xp):
    class Field:
        def __array__(self, dtype=None, copy=None):
            return dnp.arange(3.0)

    class Doubled(xp.ndarray):
        def sum(self):
            return 2 * xp.ndarray.sum(self.view(xp.ndarray))

    assert xp.asarray(Field()).view(Doubled).sum() == 6 == 2 * xp.ndarray.sum(xp.arange(3))


def test_an_address_from_ctypes_stays_right(xp):
    a = xp.zeros(300)
    other = (ctypes.c_double * 300).from_address(a.ctypes.data)
    a[1:] = a[:-1] + 1
    doubled, other[5] = a * 2, 9
    assert (other[4], doubled[5], a[5]) == (1, 2, 9)


def test_plain_numpys_shuffle_refuses_where_it_would_lose_rows():
    program = """
        import numpy, dunnage.numpy as np
        try:
            numpy.random.shuffle(rows := np.arange(8).reshape(4, 2))
        except UserWarning:
            print(rows.sum())
    """
    assert output_of(program).strip() == "28"


def test_arrays_say_where_they_lie_and_move_between_devices(large, device):
    a = large.ones((40, 50))
    assert a.blocks == ((0, device, (slice(0, 40), slice(0, 50))),)
    assert (large.ones(3).device, (a[0, :3] * 2).device) == ("cpu", device)
    mixed = a.to_device("sim:1") + a.to_device("cpu") + a
    assert mixed.device == "sim:1"
    assert_same(mixed, np.full((40, 50), 3.0))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": "gpu"}, "unknown device"),
        ({"devices": "pinned"}, "not on 'pinned'"),
        ({"devices": "cpu=0,sim:0=0"}, "all weights"),
        ({"devices": "sim:0", "split_bytes": -1}, "0 or more"),
    ],
)
def test_a_wrong_setting_is_refused_and_changes_nothing(settings, message):
    dnp.configure("cpu", 0)
    with pytest.raises(ValueError, match=message):
        dnp.configure(**settings)
    assert dnp.ones(1).device == "cpu"


def test_the_environment_gives_the_defaults():
    program = "import dunnage.numpy as np; print(np.ones(12).device, np.ones(13).device)"
    output = output_of(program, DUNNAGE_DEVICES="sim:1", DUNNAGE_SPLIT_BYTES="100")
    assert output.split() == ["cpu", "sim:1"]
