"""Permutations and casts to measure. Each is `array.transpose(axes)`, perhaps in another type."""

from typing import NamedTuple

# The 57 float32 cases of HPTT's benchmark (Springer, Su and Bientinesi 2017), by their axes.
_HPTT = {
    "10": [(7264, 7264), (1216, 43408), (43408, 1216)],
    "102": [(384, 384, 368), (384, 64, 2144), (2307, 64, 368)],
    "021": [(355, 384, 384), (59, 384, 2320), (59, 2320, 384)],
    "210": [(384, 355, 384), (384, 59, 2320), (2320, 59, 384)],
    "2103": [(96, 75, 96, 80), (96, 75, 16, 464), (582, 75, 16, 80)],
    "3021": [(75, 96, 75, 96), (75, 96, 12, 608), (75, 608, 12, 96)],
    "2031": [(75, 96, 75, 96), (75, 96, 12, 608), (75, 608, 12, 96)],
    "1032": [(75, 75, 96, 96), (75, 12, 96, 608), (75, 12, 608, 96)],
    "3210": [(96, 75, 75, 96), (96, 75, 12, 608), (608, 75, 12, 96)],
    "13204": [(48, 28, 28, 48, 32), (48, 28, 28, 8, 176), (298, 28, 28, 8, 32)],
    "40321": [(28, 48, 28, 28, 48), (28, 48, 28, 4, 352), (28, 352, 28, 4, 48)],
    "13042": [(28, 28, 48, 28, 48), (28, 28, 48, 4, 352), (28, 28, 352, 4, 48)],
    "20413": [(28, 28, 28, 48, 48), (28, 28, 4, 48, 352), (28, 28, 4, 352, 48)],
    "43210": [(48, 28, 28, 28, 48), (48, 28, 28, 4, 352), (352, 28, 28, 4, 48)],
    "410325": [(15, 15, 32, 15, 32, 16), (15, 15, 32, 15, 10, 48), (15, 15, 103, 15, 10, 16)],
    "140532": [(15, 15, 32, 15, 15, 32), (15, 15, 32, 15, 5, 112), (15, 15, 112, 15, 5, 32)],
    "204153": [(15, 15, 15, 32, 15, 32), (15, 15, 15, 32, 5, 112), (15, 15, 15, 112, 5, 32)],
    "154032": [(15, 15, 32, 15, 15, 32), (15, 15, 32, 15, 5, 112), (15, 15, 112, 15, 5, 32)],
    "543210": [(32, 15, 15, 15, 15, 32), (32, 15, 15, 15, 5, 112), (112, 15, 15, 15, 5, 32)],
}


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    dtype: str = "float32"
    # The message's type, if it is another.
    cast: str | None = None
    # The bytes by which the array is misaligned.
    skew: int = 0


STANDARD = [
    Case(f"{shape} by {axes}", shape, tuple(map(int, axes)))
    for axes, shapes in _HPTT.items()
    for shape in shapes
]

NARROW = [
    Case("uint8 transpose", (16384, 16384), (1, 0), "uint8"),
    Case("float16 transpose", (16384, 8192), (1, 0), "float16"),
    Case("float16 NCHW to NHWC", (64, 256, 96, 96), (0, 2, 3, 1), "float16"),
    Case("float32 transpose of odd lengths", (8191, 8193), (1, 0)),
    Case("uint8 images, HWC to CHW", (32, 1080, 1920, 3), (0, 3, 1, 2), "uint8"),
    Case("five short axes", (4096, 7, 5, 6, 9, 8), (0, 5, 3, 1, 4, 2)),
    Case("uint8, misaligned by one", (1 << 28,), (0,), "uint8", skew=1),
]

ODD_ROWS = [
    Case("uint8 transpose of odd lengths", (16383, 16385), (1, 0), "uint8"),
    Case("float16 transpose of odd lengths", (16383, 8193), (1, 0), "float16"),
]

CASTS = [
    Case(f"{name}, {way}", shape, axes or tuple(range(len(shape))), dtype, cast)
    for name, shape, turned, dtype, cast in [
        ("float64 to float32", (6000, 6016), (1, 0), "float64", "float32"),
        ("float32 to float16", (8000, 8000), (1, 0), "float32", "float16"),
        ("float32 to bfloat16", (8000, 8000), (1, 0), "float32", "bfloat16"),
        ("uint8 HWC to float32", (12, 1080, 1920, 3), (0, 3, 1, 2), "uint8", "float32"),
    ]
    for way, axes in (("contiguous", None), ("transposed", turned))
]


def _resized(case: Case, dtype: str, size: int) -> Case:
    """The case with other items, and about as many bytes. A long axis makes up for them."""
    shape = list(case.shape)
    axis = max(range(len(shape) - 1), key=shape.__getitem__)
    shape[axis] = max(2, shape[axis] * 4 // size)
    return case._replace(name=f"{tuple(shape)} by {case.axes}", shape=tuple(shape), dtype=dtype)


# Every third standard case, with other items or with odd lengths.
VARIED = {
    **{
        dtype: [_resized(case, dtype, size) for case in STANDARD[1::3]]
        for dtype, size in (("uint8", 1), ("int16", 2), ("float64", 8), ("complex128", 16))
    },
    "odd": [
        case._replace(name=f"{shape} by {case.axes}", shape=shape)
        for case in STANDARD[1::3]
        for shape in [tuple(n - 1 + n % 2 for n in case.shape)]
    ],
}
