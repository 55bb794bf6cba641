import numpy as np
from hypothesis import given, strategies as st

from dunnage.layout import (
    Step,
    array_layout,
    axes_layout,
    normalise,
    repeats_a_byte,
    share_a_byte,
    step_of_list,
)


def normal(view):
    layout = array_layout(view.shape, view.strides, view.dtype, "native")
    return [normalise(move) for move in layout.moves]


def test_spellings_of_the_same_bytes_have_one_form():
    a = np.empty((6, 4, 10))
    spellings = [a[:, :, :4], a.reshape(24, 10)[:, :4], a.view("c16")[None, :, :, :2]]
    spellings.append(a.reshape(2, 3, 4, 5, 2)[..., :2, :].view("u1"))
    assert all(normal(view) == normal(spellings[0]) for view in spellings)
    (move,) = normal(spellings[0])
    assert [level.turns for level in move.levels] == [24]
    assert move.item[0].src_size == 32


def test_the_form_does_not_grow_with_the_array():
    (move,) = array_layout((10**6, 10**6), (10**7, 8), np.dtype("f8"), "native").moves
    assert len(move.levels) == len(move.item) == 1


def test_a_regular_list_is_a_stride_and_equal_lists_are_shared():
    assert step_of_list(np.array([9, 6, 3])) == (9, Step(-3))
    assert step_of_list(np.array([0, 1, 1, 3]))[1].indices is not None
    assert step_of_list(np.array([5, 1, 2], "i2")) == step_of_list(np.array([5, 1, 2], "i8"))


@st.composite
def layouts(draw):
    """A layout, and each byte that it names."""
    size = draw(st.sampled_from([1, 2, 4]))
    axes, places = [], np.arange(size)
    for _ in range(draw(st.integers(0, 3))):
        count, stride = draw(st.integers(1, 4)), draw(st.integers(-40, 40))
        turns = np.arange(count)
        if draw(st.booleans()):
            turns = np.array(
                [0, *draw(st.lists(st.integers(-9, 9), min_size=count, max_size=count))]
            )
        step = step_of_list(turns)[1]
        axes.append((len(turns), Step(step.stride * stride, step.indices)))
        places = np.add.outer(turns * stride, places).ravel()
    return axes_layout(axes, np.dtype(f"u{size}"), "native"), places


@given(layouts())
def test_repeated_bytes_are_found_exactly(sample):
    layout, places = sample
    assert repeats_a_byte(layout) == (len(set(places)) < len(places))
    assert layout.bounds == (places.min(), places.max() + 1)


@given(layouts(), layouts(), st.integers(-30, 30))
def test_shared_bytes_are_found_exactly(first, second, distance):
    shared = set(first[1]) & set(second[1] + distance)
    assert share_a_byte(first[0], second[0], distance) == bool(shared)
