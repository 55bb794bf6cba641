"""NCCL's part for the simulated GPU: untagged transfers in a stream's order, through files."""

from collections import Counter
from pathlib import Path

from dunnage.comm import open_wires
from dunnage.comm.transports import nccl
from dunnage.memory import parse_device
from dunnage.memory.devices.sim import SharedWork


def install(monkeypatch, folder):
    class Communicator:
        def __init__(self, group, gpu):
            self.gpu, self.stream, self.captured = gpu, gpu.new_stream(), False
            self._name, self._rank, self._aborted = group.number, group.rank, False
            self._counts = Counter()

        def _path(self, *ends):
            return Path(folder, f"{self._name} {ends} {self._counts[ends]}")

        def _send(self, peer, box):
            path = self._path(self._rank, peer)
            path.with_suffix(".part").write_bytes(box.as_numpy())
            path.with_suffix(".part").rename(path)
            self._counts[self._rank, peer] += 1

        def _receive(self, peer, box):
            if not (path := self._path(peer, self._rank)).exists():
                return self._aborted
            box.as_numpy().data[:] = path.read_bytes()
            self._counts[peer, self._rank] += 1
            return path.unlink()

        def transfer(self, pairs, stream):
            for side, work in enumerate((self._send, self._receive)):
                for peer, *boxes in pairs:
                    if boxes[side] is not None and boxes[side].shape[0]:
                        # NCCL has only the address, which keeps no memory alive.
                        (box := boxes[side].bare()).keep = None
                        self.gpu.enqueue(stream, SharedWork(work, peer, box))

        def abort(self):
            self._aborted = True

        def check(self):
            pass

        def close(self):
            pass

    for wire in open_wires():
        # An earlier test's has lost its folder.
        wire.nccl.clear()
    monkeypatch.setattr(nccl, "NcclCommunicator", Communicator)
    monkeypatch.setattr(nccl, "why_unusable", lambda gpu: None)
    monkeypatch.setattr(nccl, "current_gpu", lambda: parse_device("sim:0").gpu)
