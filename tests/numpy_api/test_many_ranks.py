"""On a simulated job of 1,000 ranks, a repeated step costs each rank what it does on a few."""

import sys
from collections import Counter

import numpy as np
import pytest
from simulated_ranks import simulate

import dunnage.numpy as dnp
from dunnage.comm import Commands
from dunnage.numpy.ranks.leading import Leader
from dunnage.numpy.ranks.tapes import SplitTape
from dunnage.numpy.ranks.workers import Worker
from dunnage.numpy.recording import tapes
from dunnage.numpy.recording.settings import settings
from dunnage.numpy.splitting import Parts


def step(u):
    u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4 + 1
    return u.max()


def costs(ranks, shape, monkeypatch):
    """Of the last step: its commands' sizes, and the most messages, bytes and calls of any rank."""
    greenlet = pytest.importorskip("greenlet")

    sizes, calls, before, send = [], Counter(), {}, Commands.send

    def sending(commands, text):
        sizes.extend([len(text)] * (commands._group.rank == 0))
        send(commands, text)

    def count(frame, event, argument):
        calls[greenlet.getcurrent()] += event == "call"

    def rank(group):
        wires.append(group.wire)
        if group.rank:
            return Worker(group).serve()
        leader = Leader(group)
        settings.default, settings.split_bytes = (
            SplitTape(leader, Parts(ranks, "cpu", (1,), False)),
            64,
        )
        u, plain = dnp.zeros(shape), np.zeros(shape)
        assert [step(u) for _ in range(3)] == [step(plain) for _ in range(3)]
        before.update({wire: (wire.messages, wire.nbytes) for wire in wires})
        sizes.clear()
        sys.setprofile(count)
        highest = step(u)
        sys.setprofile(None)
        own = sizes[:], *np.max([np.subtract((w.messages, w.nbytes), before[w]) for w in wires], 0)
        leader.dismiss()
        assert highest == step(plain)
        return *own, max(calls.values())

    wires = []
    monkeypatch.setattr(Commands, "send", sending)
    monkeypatch.setattr(tapes, "_tapes", tapes._tapes[:])
    return simulate(ranks, rank)[0][0]


def test_a_repeated_step_keeps_its_size_and_its_work_on_1000_ranks(monkeypatch):
    with monkeypatch.context() as patch:
        few = costs(25, (40, 40), patch)
    many = costs(1000, (320, 200), monkeypatch)
    assert many[0] == few[0]
    assert len(few[0]) == 1
    # The logarithm is 2.1 times as large.
    assert all(large < 2.1 * small for small, large in zip(few[1:], many[1:], strict=True))
