"""Destinations that overlap are written in order, and records are matched by today's names."""

import numpy as np
import pytest

import dunnage as dn


def on_host(array):
    return dn.asarray(array, "cpu")


@pytest.mark.parametrize("way", ["unpack", "plan", "range", "copies"])
def test_the_later_destination_wins(device, way):
    rng, n = np.random.default_rng(0), 700
    for _ in range(2):
        u, wanted = dn.asarray(np.zeros((n, n)), device), np.zeros((n, n))
        parts = [lambda a: a, lambda a: a.T, lambda a: a[:5], lambda a: a[-3:], lambda a: a[:, 3]]
        values = [rng.random(part(wanted).shape) for part in parts]
        for part, value in zip(parts, values, strict=True):
            part(wanted)[...] = value
        selections, message = [part(u) for part in parts], dn.asarray(dn.pack(*values), device)
        plan = dn.Plan(*selections)
        for _ in range(3):
            if way == "unpack":
                dn.unpack(message, *selections)
            elif way == "copies":
                dn.CopyPlan(*zip(selections, values, strict=True)).run()
            else:
                plan.unpack(message) if way == "plan" else plan.unpack_range(message, 0)
            assert np.array_equal(on_host(u), wanted)


@pytest.mark.parametrize("nested", [False, True])
def test_fields_that_are_renamed_in_place_no_longer_match(nested):
    def records():
        inner = np.dtype([("x", "f8"), ("y", "f8")])
        return np.zeros(3, [("at", inner)] if nested else inner)

    a, b = records(), records()
    plan, route = dn.CopyPlan((b, a)), dn.Route.from_ids(range(3), range(3))
    calls = [lambda: dn.copy(b, a), plan.run, *[lambda: route.forward(a, out=b)] * (not nested)]
    for call in calls * 3:
        call()
    (a.dtype["at"] if nested else a.dtype).names = ("y", "x")
    for call in calls:
        with pytest.raises((TypeError, ValueError), match="'y'"):
            call()
