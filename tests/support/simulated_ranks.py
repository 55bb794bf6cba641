"""A job of any number of ranks in one process, which counts what each rank sends."""

import ctypes
import gc
from collections import deque
from functools import partial

import pytest

from dunnage.comm import Group
from dunnage.comm.wires import Wire
from dunnage.memory import view_of


class CoroutineWire(Wire):
    """A rank runs until it has to wait for a message."""

    name = "coroutines"

    def __init__(self, rank, size, job):
        super().__init__(rank, size, 1 << 30)
        self._job, self.messages, self.nbytes = job, 0, 0

    def send(self, buffer, peer, tag):
        buffer = view_of(buffer)
        self.messages, self.nbytes = self.messages + 1, self.nbytes + buffer.shape[0]
        job, key = self._job, (self.rank, peer, tag)
        job.mail.setdefault(key, []).append(ctypes.string_at(buffer.address, buffer.shape[0]))
        if key in job.waiting:
            job.ready.append(job.waiting.pop(key))

    def receive(self, buffer, peer, tag):
        return view_of(buffer), (peer, self.rank, tag)

    def prepare(self, buffer, peer, tag, *, sending):
        return partial(self.send, buffer, peer, tag) if sending else self.receive(buffer, peer, tag)

    def start(self, requests):
        for request in filter(callable, requests):
            request()

    def finished(self, requests):
        job = self._job
        for buffer, key in (each for each in requests if type(each) is tuple):
            if key not in job.mail:
                job.waiting[key] = own = job.greenlet.getcurrent()
                own.parent.switch()
            text = job.mail[key].pop(0)
            if not job.mail[key]:
                del job.mail[key]
            assert len(text) <= buffer.shape[0]
            ctypes.memmove(buffer.address, text, len(text))
        return True

    def noticed(self):
        return False

    def free(self, request):
        pass

    def give_up(self, request, receiving):
        pass

    def ended(self, request):
        return True

    def notices(self):
        return ()


class Job:
    def __init__(self):
        self.greenlet = pytest.importorskip("greenlet")
        self.mail, self.waiting, self.ready = {}, {}, deque()


def simulate(size, function):
    """What `function(group)` gives on each rank, and the most messages and bytes that one sends."""
    job, results = Job(), {}
    wires = [CoroutineWire(rank, size, job) for rank in range(size)]
    for wire in wires:
        work = job.greenlet.greenlet(lambda w=wire: results.update({w.rank: function(Group(w))}))
        job.ready.append(work)
    gc.disable()
    try:
        while job.ready:
            job.ready.popleft().switch()
    finally:
        gc.enable()
    assert not job.waiting
    assert not job.mail
    most = (max(wire.messages for wire in wires), max(wire.nbytes for wire in wires))
    return [results[rank] for rank in range(size)], *most
