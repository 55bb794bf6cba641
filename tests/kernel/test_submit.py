"""The compiled launch, against stand-ins for the driver's functions."""

import ctypes
import struct

import pytest

from dunnage.kernel.launching.submit import launch_words, submitter
from dunnage.memory import WAIT

FIRST = ("launch", 11, 12, 1, 1, 13, 1, 1, 0, 77, [5, 102, 100], 0)
BOTH = [FIRST, ("launch", 21, 22, 1, 1, 23, 1, 1, 0, 77, [101, 101, 101], 0)]


@pytest.mark.parametrize(
    ("context", "event", "capturing", "error", "outcome", "made"),
    [
        (10, 88, 0, 0, 1, [*BOTH, ("record", 88, 77)]),
        (10, 0, 0, 0, 0, BOTH),
        (10, 88, 1, 0, 0, BOTH),
        (10, 88, 0, 700, -700, [FIRST]),
        (10, WAIT, 0, 0, 1, [*BOTH, ("mode", 2), ("wait", 77), ("mode", 0)]),
        (10, WAIT, 0, 700, -700, [FIRST, ("mode", 2), ("wait", 77), ("mode", 0)]),
        (99, 0, 0, 0, 0, [("push", 10), *BOTH, ("pop",)]),
    ],
)
def test_the_calls_that_it_makes(context, event, capturing, error, outcome, made):
    calls = []

    def store(kind, value):
        return lambda *words: setattr(kind.from_address(words[-1]), "value", value) or 0

    def note(name, count=None):
        return lambda *words: calls.append((name, *words[:count])) or 0

    def launch(*words):
        arguments = (ctypes.c_int64 * 3).from_address(ctypes.c_int64.from_address(words[9]).value)
        calls.append(("launch", *words[:9], list(arguments), words[10]))
        return error

    def exchange(address):
        mode = ctypes.c_int.from_address(address)
        calls.append(("mode", mode.value))
        mode.value = 0
        return 0

    stand_ins = [
        (store(ctypes.c_int64, context), 1),
        (note("push"), 1),
        (note("pop", 0), 1),
        (launch, 11),
        (store(ctypes.c_int, capturing), 2),
        (note("record"), 2),
        (exchange, 1),
        (note("wait"), 1),
    ]
    functions = [ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * n)(f) for f, n in stand_ins]
    driver = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    launches = [
        launch_words(11, 12, 13, struct.pack("q", 5), [2, 0]),
        launch_words(21, 22, 23, b"", [1, 1, 1]),
    ]
    assert (
        submitter([*driver, 10], launches)(struct.pack("3q", 100, 101, 102))(77, event) == outcome
    )
    assert calls == made
