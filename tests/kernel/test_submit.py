"""The compiled launch, against stand-ins for the driver's functions."""

import ctypes

import pytest

from dunnage.kernel.submit import shortcut

LAUNCH = (11, 12, 1, 1, 13, 1, 1, 0, 77, 14, 0)


@pytest.mark.parametrize(
    ("context", "event", "capturing", "error", "outcome", "made"),
    [
        (10, 88, 0, 0, 2, [LAUNCH, (88, 77)]),
        (10, 0, 0, 0, 1, [LAUNCH]),
        (10, 88, 1, 0, 1, [LAUNCH]),
        (10, 88, 0, 700, -700, [LAUNCH]),
        (99, 88, 0, 0, 0, []),
    ],
)
def test_the_calls_that_it_makes(context, event, capturing, error, outcome, made):
    calls = []

    def store(kind, value):
        return lambda *words: setattr(kind.from_address(words[-1]), "value", value) or 0

    def note(*words):
        calls.append(words)
        return error

    stand_ins = [
        (store(ctypes.c_int64, context), 1),
        (note, 11),
        (store(ctypes.c_int, capturing), 2),
        (note, 2),
    ]
    functions = [ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * n)(f) for f, n in stand_ins]
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    assert shortcut([*addresses, 10, 11, 12, 13, 14])(77, event) == outcome
    assert calls == made
